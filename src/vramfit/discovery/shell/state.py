"""What a shell knows at one point of a script, and what is left of it where two paths join."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.command import Command, Recogniser, Site
from vramfit.discovery.shell.syntax import Function
from vramfit.discovery.text import Choice, Gap, Partial, Reason, Text, gaps_in, joined, shown

Key = int | str


class Array(Struct, frozen=True):
    items: Mapping[Key, Text]
    keyed: bool = False  # associative


Value = Text | Array


class Variable(Struct, frozen=True):
    """With no `value`, the script itself has left it unset."""

    value: Value | None
    attributes: frozenset[str] = frozenset()  # the letters of `declare`
    line: int = 0  # of its last assignment, and 0 for the environment's


class Doubt(Struct, frozen=True):
    """An exit status that cannot be worked out."""

    choice: Choice | None = None  # the earlier branch that it depends on
    likely: bool = True


Status = int | Doubt


class State(Struct, kw_only=True):
    """Only `variables` is changed in place."""

    context: Command  # the container, cards and folder of whatever is started here
    variables: dict[str, Variable]
    name: str = "bash"
    arguments: tuple[Text, ...] = ()
    has_all_arguments: bool = True  # false where the user may have left some out
    sources: tuple[str, ...] = ()  # BASH_SOURCE
    functions: Mapping[str, Function | Gap] = {}
    hidden: tuple[Mapping[str, Variable | None], ...] = ()  # by each running function's locals
    unread: Gap | None = None  # what may have set any variable
    exports_all: bool = False
    written: Mapping[str, Text] = {}  # files, by absolute path
    running: tuple[Site, ...] = ()  # servers in the background
    input: Text | None = None
    output: tuple[Text, ...] = ()
    status: Status = 0

    def copy(self) -> State:
        return replace(self, variables=self.variables.copy())


def items_of(value: Value | None) -> tuple[Text, ...]:
    if isinstance(value, Array):
        return tuple(value.items.values())
    return () if value is None else (value,)


def array_of(items: list[Text] | tuple[Text, ...]) -> Array:
    return Array(dict(enumerate(items)))


def open_length(*texts: Text) -> Gap | None:
    """The gap that leaves the number of these words unknown."""
    return next((gap for gap in gaps_in(*texts) if gap.splits), None)


def as_given(text: Text) -> Text:
    """With nothing in place of each variable that is not set."""
    if isinstance(text, str):
        return text
    return joined(
        one for one in text.pieces if isinstance(one, str) or one.reason is not Reason.UNSET
    )


def doubt_about(*texts: Text, likely: bool = True) -> Doubt:
    return Doubt(next((gap.choice for gap in gaps_in(*texts) if gap.choice), None), likely)


def negated(status: Status) -> Status:
    if isinstance(status, Doubt):
        return Doubt(status.choice, not status.likely)
    return 0 if status else 1


def _joined_maps[T](
    first: Mapping[str, T], second: Mapping[str, T], otherwise: T
) -> Mapping[str, T]:
    if first is second:
        return first
    both = {**first, **second}
    return {
        name: value if first.get(name) == second.get(name) else otherwise
        for name, value in both.items()
    }


def gap_over(gap: Gap, items: Sequence[Text], state: State, engine: Recogniser) -> Gap:
    """A gap that hides these words remembers whether they could start something."""
    text, inner = " ".join(map(shown, items)), gaps_in(*items)
    return replace(
        gap,
        may_launch=engine.is_mentioned(text) or any(one.may_launch for one in inner),
        may_call=not state.functions.keys().isdisjoint(text.split())
        or any(one.may_call for one in inner),
    )


def _joined_variable(name: str, sides: list[Variable], gap: Gap) -> Variable:
    line = max(side.line for side in sides) or gap.line
    gap = replace(gap, name=name, line=line)
    value: Value = Partial((gap,))
    if any(isinstance(side.value, Array) for side in sides):
        value = array_of([Partial((replace(gap, splits=True),))])
    return Variable(value, frozenset().union(*(side.attributes for side in sides)), line)


def join(first: State, second: State, gap: Gap, engine: Recogniser) -> list[str]:
    """Put `gap` in `first` wherever the two differ, and give the variables that did."""
    text = Partial((gap,))
    if first.hidden != second.hidden:
        pairs = zip(first.hidden, second.hidden, strict=False)
        first.hidden = tuple({**other, **own} for own, other in pairs)
    own, other = first.variables, second.variables
    changed = []
    for name in [name for name in own if own[name] is not other.get(name)] + list(
        other.keys() - own.keys()
    ):
        sides = [own.get(name, Variable(None)), other.get(name, Variable(None))]
        if (sides[0].value, sides[0].attributes) != (sides[1].value, sides[1].attributes):
            items = [item for side in sides for item in items_of(side.value)]
            own[name] = _joined_variable(name, sides, gap_over(gap, items, first, engine))
            changed.append(name)
    if first.arguments != second.arguments:
        words = gap_over(gap, first.arguments + second.arguments, first, engine)
        first.arguments = (Partial((replace(words, splits=True),)),)
    if first.output != second.output:
        first.output = (Partial((gap_over(gap, first.output + second.output, first, engine),)),)
    if first.input != second.input:
        first.input = text
    if first.status != second.status:
        first.status = Doubt(gap.choice)
    if (first.context, first.exports_all, first.unread) != (
        second.context,
        second.exports_all,
        second.unread,
    ):
        unread = first.unread or second.unread or replace(gap, reason=Reason.UNREAD)
        first.unread = replace(unread, choice=gap.choice, reason=Reason.UNREAD)
    first.functions = _joined_maps(first.functions, second.functions, gap)
    first.written = _joined_maps(first.written, second.written, text)
    first.running = max(first.running, second.running, key=len)
    return changed
