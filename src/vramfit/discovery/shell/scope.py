"""Read and set a shell's variables."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from vramfit.discovery.command import Search
from vramfit.discovery.shell.state import (
    Array,
    Doubt,
    State,
    Value,
    Variable,
    array_of,
    gap_over,
    items_of,
    open_length,
)
from vramfit.discovery.text import (
    Choice,
    Gap,
    Partial,
    Reason,
    Text,
    gaps_in,
    joined,
    pieces_of,
    shown,
)
from vramfit.errors import InputError

MAX_VALUE_CHARACTERS = 1_000_000
EXPORTED = frozenset("x")
# Bash and the login set these, so they are never simply missing.
_OF_THE_MACHINE = frozenset(
    [
        "$",
        "!",
        "-",
        "_",
        "BASHPID",
        "BASH_VERSION",
        "BASH_VERSINFO",
        "EPOCHSECONDS",
        "EUID",
        "FUNCNAME",
        "HOME",
        "HOSTNAME",
        "LINENO",
        "OSTYPE",
        "PATH",
        "PIPESTATUS",
        "PPID",
        "RANDOM",
        "SECONDS",
        "SHELL",
        "UID",
        "USER",
    ]
)


def _named(text: Text, name: str) -> Text:
    """With each nameless gap named after the variable that the user can supply."""
    pieces = list(pieces_of(text))
    for index, piece in enumerate(pieces):
        if isinstance(piece, Gap) and not piece.name:
            pieces[index] = replace(piece, name=name, is_derived=len(pieces) > 1)
    return joined(pieces)


class Scope:
    def __init__(self, search: Search, state: State) -> None:
        self.search, self.state = search, state
        self.line = state.context.line
        self.is_capturing = False  # its output goes to a file, a pipe or a substitution
        self._read_from_environment: set[str] = set()

    def unknown(self, *causes: Text, splits: bool = False) -> Partial:
        """A value worked out from these, or else by a command."""
        gaps = gaps_in(*causes) or [Gap("", Reason.COMMAND, self.line)]
        gap = next((gap for gap in gaps if gap.choice), gaps[0])
        gap = gap_over(gap, causes, self.state, self.search.engine)
        return Partial((replace(gap, splits=splits, is_derived=True),))

    def target(self, name: str) -> str:
        """The variable that a `declare -n` name leads to."""
        variable = self.state.variables.get(name)
        if variable and "n" in variable.attributes and isinstance(variable.value, str):
            return variable.value
        return name

    def value(self, name: str) -> Value | None:
        """None if it is known to be unset. One that nothing has set is a gap."""
        state = self.state
        if variable := state.variables.get(name):
            if not variable.line:
                self._read_from_environment.add(name)
            if "n" in variable.attributes:
                variable = state.variables.get(self.target(name), Variable(None))
            return variable.value
        if name.isdecimal():
            return self._argument(int(name))
        match name:
            case "@" | "*":
                return array_of(state.arguments)
            case "#" if open_length(*state.arguments):
                return self.unknown(*state.arguments)
            case "#":
                return str(len(state.arguments))
            case "?" if isinstance(state.status, Doubt):
                return Partial((Gap("", Reason.COMMAND, self.line, state.status.choice),))
            case "?":
                return str(state.status)
            case "BASH_SOURCE":
                return array_of(state.sources)
            case "PWD" if os.path.isdir(folder := state.context.place.folders[-1]):
                return os.path.abspath(folder)
            case "IFS":
                return " \t\n"
        if name in _OF_THE_MACHINE or name == "PWD":
            return Partial((Gap(name, Reason.COMMAND, self.line),))
        if state.unread:
            return Partial((replace(state.unread, name=name),))
        return Partial((Gap(name, Reason.UNSET, self.line),))

    def _argument(self, number: int) -> Text | None:
        arguments = self.state.arguments
        if not number:
            return self.state.name
        if gap := open_length(*arguments[:number]):
            return self.unknown(Partial((gap,)))
        if number <= len(arguments):
            return arguments[number - 1]
        if self.state.has_all_arguments:
            return None
        return Partial((Gap(str(number), Reason.UNSET, self.line),))

    def scalar(self, name: str) -> Text | None:
        value = self.value(name)
        if not isinstance(value, Array):
            return value
        first = value.items.get("0" if value.keyed else 0)
        return self.unknown(first) if first and open_length(first) else first

    def stand_in(self, name: str, value: Value) -> Value:
        """What the user gave for a value that cannot be worked out."""
        given = self.search.supplied.get(name)
        if given is not None and name not in self._read_from_environment:
            return array_of(list(given.split())) if isinstance(value, Array) else given
        if isinstance(value, Array):
            return replace(value, items={k: _named(item, name) for k, item in value.items.items()})
        return _named(value, name)

    def store(self, name: str, value: Value | None) -> None:
        name = self.target(name)
        old = self.state.variables.get(name)
        attributes = old.attributes if old else frozenset()
        if "r" in attributes:
            return
        if isinstance(value, str):
            self._check_size(name, len(value))
            if "l" in attributes:
                value = value.lower()
            elif "u" in attributes:
                value = value.upper()
        elif value is not None and (gaps := gaps_in(*items_of(value))):
            self._check_size(name, sum(len(shown(item)) for item in items_of(value)))
            self._read_from_environment.discard(name)  # this assignment has replaced that value
            if not all(gap.choice for gap in gaps):
                value = self.stand_in(name, value)
        elif value is not None:
            self._check_size(name, len(items_of(value)) * 8)
        if self.state.exports_all:
            attributes |= EXPORTED
        self.state.variables[name] = Variable(value, attributes, self.line)

    def _check_size(self, name: str, characters: int) -> None:
        if characters > MAX_VALUE_CHARACTERS:
            raise InputError(
                f"{name} grows past the limit of {MAX_VALUE_CHARACTERS:,} characters on line "
                f"{self.line}.",
                line=self.line,
            )

    def mark(self, name: str, added: Iterable[str], removed: Iterable[str] = ()) -> None:
        old = self.state.variables.get(name)
        if old is None:
            old = Variable(None if "x" not in added else self.value(name), line=self.line)
        attributes = old.attributes.union(added).difference(removed)
        self.state.variables[name] = replace(old, attributes=attributes)

    def make_local(self, name: str) -> None:
        state = self.state
        if state.hidden and name not in state.hidden[-1]:
            old = state.variables.get(name)
            state.hidden = (*state.hidden[:-1], {**state.hidden[-1], name: old})
            attributes = old.attributes & EXPORTED if old else frozenset()
            state.variables[name] = Variable(None, attributes, self.line)

    def leave_unset(self, names: frozenset[str]) -> None:
        """The script would have set these in a branch that it skips, so they are its own."""
        if not self.state.unread:
            for name in names.difference(self.state.variables):
                self.state.variables[name] = Variable(None, line=self.line)

    def lose_track(self, choice: Choice | None = None, reason: Reason = Reason.UNREAD) -> None:
        """After a statement that could have set anything."""
        gap = Gap("", reason, self.line, choice)
        if gap.may_export or not self.state.unread:
            self.state.unread = gap
        self.state.status = Doubt()
        for name, variable in list(self.state.variables.items()):
            if name in self.search.supplied and variable.value == self.search.supplied[name]:
                continue
            items = items_of(variable.value)
            lost = gap_over(replace(gap, name=name), items, self.state, self.search.engine)
            if isinstance(variable.value, Array):
                self.store(name, array_of([Partial((replace(lost, splits=True),))]))
            else:
                self.store(name, Partial((lost,)))

    def environment(self) -> dict[str, Text]:
        return {
            name: variable.value
            for name, variable in self.state.variables.items()
            if "x" in variable.attributes and isinstance(variable.value, str | Partial)
        }
