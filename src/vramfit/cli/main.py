"""The entry point, and the one boundary that turns errors into a message and exit code 2."""

import gc
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from vramfit import __version__
from vramfit.errors import InputError, OutputError, UnknownFlag, VramfitError
from vramfit.redaction.messages import format_flag_name, format_internal_error, format_value
from vramfit.wording import nearest_tip

# Each command, and the module of this package that holds it.
_COMMANDS = {
    "check": "check", "fit": "check", "run": "check", "gate": "gate", "snapshot": "gate",
    "explain": "explain", "gpus": "info", "schema": "info",
}  # fmt: skip
_EXAMPLES = {
    "check": (
        "Qwen/Qwen3-32B --gpu 2xl40s --tp 2 --max-model-len 32k",
        "Qwen/Qwen3-32B-AWQ --gpu 3060-12gb --gpu 3090 --pp 2",
        "--gpu h100 -- vllm serve Qwen/Qwen3-8B --max-num-seqs 64",
        "Qwen/Qwen3-32B --sglang 1.0.1 --gpu h100 --tp 2",
    ),
    "fit": (
        "Qwen/Qwen3-32B --max-model-len 32k",
        "Qwen/Qwen3-8B --min-concurrency 500 --request-len 4k",
    ),
    "run": ("-- vllm serve Qwen/Qwen3-8B --max-model-len 32k",),
    "gate": ("serve.sh compose.yaml --gpu h100", "vramfit.yaml --json"),
    "snapshot": ("Qwen/Qwen3-8B",),
    "explain": ("server.log", "error.txt --model Qwen/Qwen3-8B --gpu l4 --vllm 0.30.0"),
    "gpus": ("--json",),
    "schema": ("check", "gate-report"),
}
_TAKES_VLLM_FLAGS = ("check", "fit", "run", "explain")
_SETTINGS = {"help_option_names": ["-h", "--help"]}
_ERROR_EXIT, _INTERRUPTED_EXIT = 2, 130


def _options_of(command: Any) -> dict[str, bool]:
    """Each of a typer command's options, and whether it takes a value."""
    takes_value = dict.fromkeys(_SETTINGS["help_option_names"], False)
    for parameter in command.params:
        if parameter.param_type_name == "option":
            takes_value |= dict.fromkeys(parameter.opts, not parameter.is_flag)
    return takes_value


def split_words(
    words: list[str], takes_value: dict[str, bool], ends_at_program: bool
) -> tuple[list[str], list[str]]:
    """Our options, and the engine's words. typer would take `-cc.level=3` for short options."""
    ours: list[str] = []
    theirs: list[str] = []
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        if word == "--":
            return ours, [*theirs, *rest]
        if ends_at_program and not word.startswith("-"):
            return ours, [word, *rest]
        if takes_value.get(name) and not equals:
            ours.append(f"{name}={next(rest, '')}")
        elif name in takes_value or ends_at_program:
            ours.append(name + equals + value)
        else:
            theirs.append(word)
    return ours, theirs


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"vramfit {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Will vLLM or SGLang start on these GPUs, with how much KV cache, and if not, what helps."""


def _epilog(examples: Iterable[str]) -> str:
    """`\\b` keeps the lines from being joined."""
    return "\n".join(("\b", "Examples:", *(f"  vramfit {example}" for example in examples)))


def _hide_python_types(command: Any) -> None:
    """typer shows them for an option without a metavar, and for any argument."""
    for parameter in command.params:
        name = parameter.metavar or parameter.name.upper()
        if parameter.param_type_name == "argument" and parameter.help:
            command.help += f"\n\n{name}: {parameter.help}"
            parameter.hidden = True
        elif parameter.param_type_name == "option" and not parameter.is_flag:
            parameter.metavar = name


def _build(names: Sequence[str]) -> Any:
    """Only the commands that may run are imported and built, to start quickly."""
    app = typer.Typer(
        add_completion=len(names) > 1, context_settings=_SETTINGS, rich_markup_mode=None
    )
    for name in names:
        function = getattr(import_module(f"vramfit.cli.{_COMMANDS[name]}"), name)
        epilog = _epilog(f"{name} {example}" for example in _EXAMPLES[name])
        app.command(name, context_settings=_SETTINGS, epilog=epilog)(function)
    if len(names) > 1:
        firsts = (f"{name} {_EXAMPLES[name][0]}" for name in ("check", "fit", "gate", "explain"))
        app.callback(epilog=_epilog(firsts))(_root)
    built: Any = typer.main.get_command(app)
    for command in getattr(built, "commands", {"": built}).values():
        _hide_python_types(command)
    return built


def _dispatch(argv: list[str]) -> int:
    theirs: list[str] = []
    if argv and argv[0] in _COMMANDS:
        name, *ours = argv
        command, program = _build([name]), f"vramfit {name}"
        if name in _TAKES_VLLM_FLAGS:
            ours, theirs = split_words(ours, _options_of(command), ends_at_program=name == "run")
    else:
        command, program, ours = _build(list(_COMMANDS)), "vramfit", argv or ["--help"]
    try:
        code = command.main(ours, prog_name=program, obj=theirs, standalone_mode=False)
    except UnknownFlag as error:  # it may be a typo of one of ours
        tip = nearest_tip(error.flag, [*error.known, *_options_of(command)])
        raise InputError(error.message, tip) from None
    return code if isinstance(code, int) else 0


def _report(error: VramfitError, argv: list[str]) -> int:
    from vramfit.cli.output import emit, show_error
    from vramfit.report.documents import failure_of, json_text
    from vramfit.result import ErrorDocument

    ours = argv[: argv.index("--")] if "--" in argv else argv
    as_json = {"--json", "json", "jsonl", "--format=json", "--format=jsonl"} & set(ours)
    try:
        if as_json and not isinstance(error, OutputError):
            emit(json_text(ErrorDocument(failure_of(error))))
        else:
            show_error(error)
    except OutputError as unwritten:
        if as_json and not isinstance(error, OutputError):
            _report(unwritten, argv)
    return _ERROR_EXIT


def _redact_usage_error(message: str, argv: list[str]) -> str:
    """Shorten each argument in typer's `message` that has further arguments joined to it."""
    for argument in argv:
        if argument.startswith("-"):
            argument, _, value = argument.partition("=")
            message = message.replace(argument, format_flag_name(argument))
        else:
            value = argument
        if value:
            message = message.replace(value, format_value(value))
    return message


def run(argv: list[str]) -> int:
    try:
        return _dispatch(argv)
    except VramfitError as error:
        return _report(error, argv)
    except KeyboardInterrupt, typer.Abort:
        return _INTERRUPTED_EXIT
    except Exception as error:
        if usage := getattr(error, "format_message", None):  # from click, or typer's copy of it
            return _report(InputError(_redact_usage_error(usage(), argv), "See --help."), argv)
        if os.environ.get("VRAMFIT_DEBUG"):
            raise
        tip = "Please report it. VRAMFIT_DEBUG=1 shows the traceback."
        return _report(VramfitError(format_internal_error(error), tip), argv)


def main() -> NoReturn:
    # Nearly all that a run allocates lives to its end, so collecting it is wasted time.
    gc.set_threshold(100_000)
    if sys.argv[1:2] == ["snapshot"]:  # a cancelled job then removes its temporary file
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = run(sys.argv[1:])
    gc.freeze()
    if code == _INTERRUPTED_EXIT:
        os._exit(code)  # without waiting for requests that are still on their way
    sys.exit(code)
