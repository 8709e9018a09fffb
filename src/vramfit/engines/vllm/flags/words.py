"""Split a `vllm serve` line into flags. Mirrors utils.argparse_utils:FlexibleArgumentParser."""

import re
from collections.abc import Sequence
from functools import cache

from vramfit.discovery.text import is_flag
from vramfit.engines.vllm.flags.record import Argument
from vramfit.engines.vllm.flags.settings import absent
from vramfit.engines.vllm.releases import Release
from vramfit.engines.vllm.tables import table
from vramfit.errors import InputError, UnknownFlag
from vramfit.redaction.messages import format_flag_name

# vramfit's own short forms.
SHORTHANDS = {
    "--tp": "--tensor-parallel-size",
    "--pp": "--pipeline-parallel-size",
    "--dp": "--data-parallel-size",
    "--spec-config": "--speculative-config",
}
SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.grpc_server")
_Spelling = tuple[str, str, bool]  # long name, arity, negated


@cache
def _spellings(release: Release) -> dict[str, _Spelling]:
    spellings: dict[str, _Spelling] = {}
    for spelling, (name, arity, releases) in table("flags").items():
        if not release.is_in(releases):
            continue
        spellings[spelling] = name, arity, False
        if arity == "switch" and spelling.startswith("--"):
            spellings[f"--no-{spelling[2:]}"] = name, arity, True
            verb, _, rest = spelling[2:].partition("-")
            inverse = {"enable": "disable", "disable": "enable"}.get(verb)
            if inverse and release.inverse_flag_names:
                spellings.setdefault(f"--{inverse}-{rest}", (name, arity, True))
    return spellings


def look_up(spelling: str, release: Release) -> _Spelling:
    spellings = _spellings(release)
    if known := spellings.get(spelling):
        return known
    starting = {meaning for name, meaning in spellings.items() if name.startswith(spelling)}
    if len(starting) == 1 and spelling.startswith("--"):
        return starting.pop()
    if re.search(r"[^\w-]", spelling):  # the rest is left out: it may be a secret
        raise InputError(
            f"{format_flag_name(spelling.split()[0])} is joined to more text in one word.",
            "Give the flag and its value as two words, or join them with =.",
        )
    flags = table("flags")
    if row := flags.get(spelling) or flags.get(spelling.replace("--no-", "--", 1)):
        raise absent(f"flag {spelling}", row[2], release)
    if spelling in SHORTHANDS:
        raise InputError(f"vLLM has no flag {spelling}.", f"Did you mean {SHORTHANDS[spelling]}?")
    if starting:
        names = ", ".join(sorted({name for name, _, _ in starting})[:5])
        raise InputError(f"The flag {spelling} is ambiguous: it could be {names}.")
    raise UnknownFlag("vLLM", spelling, spellings)


def split_arguments(words: Sequence[str], release: Release) -> tuple[list[str], list[Argument]]:
    """The positional words, and the flags."""
    positional: list[str] = []
    arguments: list[Argument] = []
    index = 0
    while index < len(words):
        start, word = index, words[index]
        index += 1
        if not is_flag(word):
            if positional:
                after = arguments[-1].name if arguments else "the model"
                # The word itself is left out: it may be half of a secret.
                raise InputError(
                    f"Word {index} of the command, after {after}, belongs to no flag.",
                    "Quote JSON values, and give switches no value.",
                )
            positional.append(word)
            continue
        if word.startswith("-O"):
            word = f"--optimization-level={word[2:].lstrip('=')}".rstrip("=")
        key, equals, inline = word.partition("=")
        spelling, *keys = key.split(".")
        try:
            name, arity, negated = look_up(spelling.replace("_", "-"), release)
        except UnknownFlag:
            if not release.stands_in:
                raise
            # The newer release may have it.
            name, arity, negated = format_flag_name(spelling), "optional", False
        if equals and arity == "switch":
            raise InputError(f"{name} takes no value.", f"Use {name} or --no-{name[2:]}.")
        if not equals and arity != "switch":
            last = len(words) if arity == "many" else min(index + 1, len(words))
            while index < last and not is_flag(words[index]):
                index += 1
            if index == start + 1 and arity != "optional":
                raise InputError(f"{name} needs a value.")
        values = (inline,) if equals else tuple(words[start + 1 : index])
        arguments.append(Argument(name, values, tuple(words[start:index]), negated, tuple(keys)))
    return positional, arguments


def expand_shorthands(words: Sequence[str]) -> list[str]:
    expanded = []
    for word in words:
        name = re.split("[.=]", word, maxsplit=1)[0]
        long = SHORTHANDS.get(name.replace("_", "-"))
        expanded.append(long + word[len(name) :] if long else word)
    return expanded


def serve_position(words: Sequence[str]) -> int | None:
    """Where the server's own words begin in a command, or None if it starts no server."""
    for index, word in enumerate(words):
        if word in SERVER_MODULES and "-m" in words[:index]:
            return index + 1
        is_vllm = word.rpartition("/")[2] in ("vllm", "vllm.entrypoints.cli.main")
        if is_vllm and "serve" in words[index + 1 : index + 2]:
            return index + 2
    return None
