"""Whether the rest of a script can still start a server. What follows the last one is skipped."""

import re
from collections.abc import Callable
from functools import lru_cache

from vramfit.discovery.command import Recogniser
from vramfit.discovery.shell.state import State, items_of
from vramfit.discovery.text import Gap, gaps_in, shown

_COMMENT = re.compile(r"(?m)^\s*#.*")
_NAME = re.compile(r"[\w:.+@-]+")
# These lead to text that is not here to see.
_LEADS_ELSEWHERE = re.compile(
    r"\.(sh|sbatch|slurm)\b|\bserve\b"
    r"|(^|[;&|(]|\b(then|do|else|exec|nohup|sudo|timeout \S+)\b)\s*(\w+=\S* +)*"
    r"(source |\.[ /.]|(ba|z|da)?sh |docker |podman |nerdctl |apptainer |singularity |sbatch )",
    re.MULTILINE,
)


@lru_cache(maxsize=4096)
def _names_in(text: str, is_mentioned: Callable[[str], bool]) -> frozenset[str] | None:
    """The functions and variables that it may use. None if it may launch by itself."""
    code = _COMMENT.sub("", text)
    if is_mentioned(code) or _LEADS_ELSEWHERE.search(code):
        return None
    return frozenset(_NAME.findall(code) + re.findall(r"\w+", code))


def may_launch(text: str, state: State, engine: Recogniser) -> bool:
    texts, seen = [text, *map(shown, state.arguments)], set[str]()
    while texts:
        if (names := _names_in(texts.pop(), engine.is_mentioned)) is None:
            return True
        functions = names.intersection(state.functions) - seen
        variables = names.intersection(state.variables) - seen
        seen |= functions | variables
        for name in functions:
            if isinstance(function := state.functions[name], Gap):
                return True
            texts.append(function.source)
        for name in variables:
            items = items_of(state.variables[name].value)
            if any(gap.may_launch or gap.may_call for gap in gaps_in(*items)):
                return True
            texts.append(" ".join(map(shown, items)))
    return False
