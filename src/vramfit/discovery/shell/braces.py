"""Brace expansion: `{a,b}` and `{1..4}`."""

import re
from itertools import groupby

from vramfit.discovery.shell.syntax import Literal, Part
from vramfit.errors import InputError

MAX_WORDS = 10_000
_RANGE = re.compile(r"(-?\d{1,18}|[a-zA-Z])\.\.(-?\d{1,18}|[a-zA-Z])(?:\.\.-?(\d{1,18}))?")
_Atoms = list[str | Part]  # unquoted text by the character, and every other part whole


def _check_count(count: int) -> None:
    if count > MAX_WORDS:
        raise InputError(f"Braces expand past the limit of {MAX_WORDS:,} words.")


def _range(atoms: _Atoms) -> list[_Atoms]:
    match = _RANGE.fullmatch("".join(atom if isinstance(atom, str) else " " for atom in atoms))
    if not match or match[1].isalpha() != match[2].isalpha():
        return []
    ends, step = match.group(1, 2), int(match[3] or 1) or 1
    first, last = (ord(end) if end.isalpha() else int(end) for end in ends)
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    _check_count(len(numbers))
    if match[1].isalpha():
        return [[chr(number)] for number in numbers]
    width = 0
    if any(re.match(r"-?0\d", end) for end in ends):
        width = max(map(len, ends))
    return [[str(number).zfill(width)] for number in numbers]


def _choices(atoms: _Atoms, start: int) -> tuple[list[_Atoms], int]:
    """What the brace at `start` offers, and where it closes."""
    depth = 0
    choices: list[_Atoms] = [[]]
    for index in range(start + 1, len(atoms)):
        atom = atoms[index]
        if atom == "}" and not depth:
            if len(choices) == 1:
                return _range(choices[0]), index
            return choices, index
        if atom == "{":
            depth += 1
        elif atom == "}":
            depth -= 1
        if atom == "," and not depth:
            choices.append([])
        else:
            choices[-1].append(atom)
    return [], start


def _expanded(atoms: _Atoms) -> list[_Atoms]:
    for start in (index for index, atom in enumerate(atoms) if atom == "{"):
        choices, end = _choices(atoms, start)
        words: list[_Atoms] = []
        for choice in choices:
            words += [atoms[:start] + rest for rest in _expanded(choice + atoms[end + 1 :])]
            _check_count(len(words))
        if words:
            return words
    return [atoms]


def _parts(atoms: _Atoms) -> list[Part]:
    parts: list[Part] = []
    for is_text, run in groupby(atoms, lambda atom: isinstance(atom, str)):
        if is_text:
            parts.append(Literal("".join(map(str, run)), quoted=False))
        else:
            parts += [atom for atom in run if not isinstance(atom, str)]
    return parts


def expand_braces(parts: list[Part]) -> list[list[Part]]:
    atoms: _Atoms = []
    for part in parts:
        if isinstance(part, Literal) and not part.quoted and isinstance(part.text, str):
            atoms += part.text
        else:
            atoms.append(part)
    if "{" not in atoms:
        return [parts]
    return [_parts(word) for word in _expanded(atoms) if word]
