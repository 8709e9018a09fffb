"""Print a launch's flags, with placeholders for the values that are not safe to print."""

from collections.abc import Sequence

from vramfit.engines.vllm.flags.classification import PLACEHOLDER_NAMES, classify_flag
from vramfit.engines.vllm.flags.record import Argument, Launch
from vramfit.engines.vllm.flags.values import expanded_numbers
from vramfit.engines.vllm.flags.words import split_arguments
from vramfit.engines.vllm.releases import Release
from vramfit.redaction.placeholders import quote_redacted_word
from vramfit.redaction.redactor import Redactor


def _redact_argument(argument: Argument, release: Release, redactor: Redactor) -> list[str]:
    flag, equals, _ = argument.words[0].partition("=")
    if len(argument.words) == 1 and not equals:  # a switch, or `-O1`
        return [flag]
    values = []
    for value in argument.values:
        if release.json_takes_suffixes and value.lstrip().startswith("{"):
            value = expanded_numbers(value)
        placeholder_name = PLACEHOLDER_NAMES.get(argument.name)
        values.append(redactor.redact_flag(argument.path, value, classify_flag, placeholder_name))
    if equals:
        return [f"{flag}={values[0]}"]
    return [flag, *values]


def redact_args(args: Sequence[str], release: Release, redactor: Redactor) -> list[str]:
    """Return the flags in `args`, with their values redacted."""
    _, arguments = split_arguments(args, release)
    return [
        word for argument in arguments for word in _redact_argument(argument, release, redactor)
    ]


def format_command(launch: Launch, first_new_index: int) -> str:
    """Return the shell command. Arguments from `first_new_index` on replace earlier repeats."""
    new_arguments = launch.arguments[first_new_index:]
    replaced_paths = {argument.path for argument in new_arguments}
    old_arguments = [
        argument
        for argument in launch.arguments[:first_new_index]
        if argument.path not in replaced_paths
        and not argument.from_file
        and argument.name != "--model"
    ]
    if not any(argument.from_file for argument in launch.arguments):
        new_arguments = tuple(
            argument for argument in new_arguments if argument.values != ("None",)
        )
    redactor = launch.redactor
    assignments = redactor.format_assignments({**launch.variables, **launch.own_env})
    words = ["vllm", "serve", redactor.redact_flag("--model", launch.model, classify_flag)]
    for argument in (*old_arguments, *new_arguments):
        words += _redact_argument(argument, launch.release, redactor)
    return " ".join([*assignments, *map(quote_redacted_word, words)])
