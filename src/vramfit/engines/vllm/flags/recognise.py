"""Find vLLM's server in a command."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from vramfit.discovery.command import Command
from vramfit.discovery.text import (
    Gap,
    Text,
    assignments_in,
    first_gap,
    flag_groups,
    gaps_in,
    is_flag,
    partition,
    shown,
)
from vramfit.engines.case import Invocation
from vramfit.engines.vllm.flags import dynamo
from vramfit.engines.vllm.flags.environment import variable_matters
from vramfit.engines.vllm.flags.parse import flag_matters
from vramfit.engines.vllm.flags.words import expand_shorthands, look_up, serve_position
from vramfit.engines.vllm.releases import Release

NAME = re.compile(r"vllm(?![\w-]*(router|proxy|bench|exporter|stack|ui\b))", re.IGNORECASE)
_IMAGE_RELEASE = re.compile(
    r"(?:^|[/+#])vllm-openai[\w-]*?[:_+-]v?(0\.\d+\.\d+(?:\.post\d+|rc\d+)?)(?:[-@+_]|\.s|$)"
)
_NAMING_FLAGS = ("--model", "--revision", "--config")
_OPTIONAL_NAMING_FLAGS = ("--speculative-config", "-sc", "--spec-model", "--hf-token")


def image_release(image: str) -> str | None:
    match = _IMAGE_RELEASE.search(image)
    return match[1] if match else None


def image_entrypoint(image: str, arguments: Sequence[str]) -> tuple[str, ...]:
    """Another image is taken for a copy of vLLM's if it is given flags and no program."""
    names = [word.partition("=")[0] for word in arguments]
    has_flags = bool(names) and is_flag(names[0])
    if "vllm-openai" in image or (has_flags and (NAME.search(image) or "--model" in names)):
        return "vllm", "serve"
    return ()


def server_position(words: Sequence[str]) -> int | None:
    for index, word in enumerate(words[1:], 1):
        if word == dynamo.MODULE and words[index - 1] == "-m":
            return index + 1
    return serve_position(words)


def server_of(command: Command, position: int) -> Command | None:
    words = command.words[position:]
    if any(re.match(r"(-h|--help|--version)(=|$)", shown(word)) for word in words):
        return None
    launch = replace(command, words=words)
    if command.words[position - 1] == dynamo.MODULE:
        launch = dynamo.engine_launch(launch)
    return launch


def invocation_of(words: Sequence[str], env: Mapping[str, str]) -> Invocation:
    start = serve_position(words)
    if not start:
        return Invocation(tuple(expand_shorthands(words)), env)
    # In a whole command, every flag must be vLLM's own. Flags before it are vramfit's short
    # forms, and apply on top of it.
    if words[0].startswith("-"):
        return Invocation((*words[start:], *expand_shorthands(words[: start - 2])), env)
    assigned = {name: shown(value) for name, value in assignments_in(words[:start]).items()}
    return Invocation(tuple(words[start:]), {**env, **assigned}, own_env=assigned)


def naming_words(words: Sequence[Text]) -> tuple[Text, ...]:
    """Those that say which checkpoints load. A draft that is not known is left out."""
    model, *flags = flag_groups(words)
    kept = model[:1]
    for flag, *values in flags:
        name = re.split("[.=]", shown(flag))[0].replace("_", "-")
        is_known = not gaps_in(flag, *values[:1])
        if name in _NAMING_FLAGS or (name in _OPTIONAL_NAMING_FLAGS and is_known):
            kept += [flag] if "=" in shown(flag) else [flag, *values[:1]]
    return tuple(kept)


def _value_matters(flag: str, release: Release) -> bool:
    """With no flag before it that takes a value, a gap could be any flag."""
    if not flag:
        return True
    name, arity, _ = look_up(flag, release)
    return arity == "switch" or flag_matters(name)


def _deciding_words(words: Sequence[Text], release: Release) -> list[Text]:
    deciding: list[Text] = []
    if not gaps_in(*words):
        return deciding
    flag = ""
    for word in words:
        name, has_value, _ = partition(word, "=")
        starts_flag = is_flag(shown(word))
        if starts_flag:
            flag = name.partition(".")[0].replace("_", "-") if isinstance(name, str) else ""
        if not isinstance(word, str) and _value_matters(flag, release):
            deciding.append(word)
        if has_value or not starts_flag:
            flag = ""
    return deciding


def deciding_gap(command: Command, release: Release) -> Gap | None:
    texts: list[Text] = [
        text
        for name, text in command.env.items()
        if not isinstance(text, str) and variable_matters(name, release)
    ]
    texts += [text for name, text in command.place.written if name in command.words]
    gap = first_gap(*texts, *_deciding_words(command.words, release))
    if not gap and command.open_env and command.open_env.may_export:
        return command.open_env
    return gap
