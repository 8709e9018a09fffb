"""Print a launch's flags, with placeholders for the values that are not safe to print."""

from collections.abc import Sequence
from functools import partial

from vramfit.engines.sglang.classification import classify_flag
from vramfit.engines.sglang.flags import split_arguments
from vramfit.engines.sglang.launch import Argument, Launch
from vramfit.engines.sglang.releases import Release
from vramfit.redaction.placeholders import quote_redacted_word
from vramfit.redaction.redactor import Redactor


def _redact_argument(argument: Argument, release: Release, redactor: Redactor) -> list[str]:
    classify = partial(classify_flag, release)
    spelling, equals, _ = argument.words[0].partition("=")
    values = [redactor.redact_flag(argument.flag, text, classify) for text in argument.texts]
    if equals:
        return [f"{spelling}={values[0]}", *values[1:]]
    return [spelling, *values]


def redact_args(args: Sequence[str], release: Release, redactor: Redactor) -> list[str]:
    """Return the flags in `args`, with their values redacted."""
    arguments = split_arguments(args, release)
    return [
        word for argument in arguments for word in _redact_argument(argument, release, redactor)
    ]


def format_command(launch: Launch) -> str:
    """Return the shell command, with each flag once and its last value."""
    assignments = launch.redactor.format_assignments({**launch.variables, **launch.own_env})
    last_arguments = {
        argument.name or argument.flag: argument
        for argument in launch.arguments
        if not argument.from_file
    }
    words = ["python", "-m", "sglang.launch_server"]
    for argument in last_arguments.values():
        words += _redact_argument(argument, launch.release, launch.redactor)
    return " ".join([*assignments, *map(quote_redacted_word, words)])
