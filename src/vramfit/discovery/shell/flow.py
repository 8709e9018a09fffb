"""Follow a script's branches and loops. One that cannot be decided is followed both ways."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.command import Search
from vramfit.discovery.shell import syntax
from vramfit.discovery.shell.arithmetic import calculate
from vramfit.discovery.shell.builtins import number_status
from vramfit.discovery.shell.conditions import double_brackets, matches
from vramfit.discovery.shell.disk import Disk
from vramfit.discovery.shell.state import Doubt, State, Status, join, negated, open_length
from vramfit.discovery.shell.syntax import Block, Node
from vramfit.discovery.text import Choice, Gap, Reason, Text
from vramfit.errors import InputError

MAX_STEPS = 100_000
MAX_UNDECIDED_ROUNDS = 3  # of a loop, before its variables are given up
MAX_SETTLING_ROUNDS = 32


class Leave(Enum):
    BREAK = auto()
    CONTINUE = auto()
    RETURN = auto()
    EXIT = auto()


class Jump(Struct):
    """A path that has left, and waits to be joined to the others where it lands."""

    kind: Leave
    loops: int
    state: State
    cause: Gap


class Flow(Disk):
    """`forced` says which side to take at some of the branches that cannot be decided."""

    def __init__(self, search: Search, state: State, forced: Mapping[Choice, bool]) -> None:
        super().__init__(search, state)
        self.path: Choice = ()  # the calls and rounds that led here
        self.is_live = True  # false once this path has left
        self.loops = 0  # that this statement is in
        self.branches: dict[Choice, tuple[int, bool]] = {}  # each one's line and likely side
        self._forced = forced
        self._cause = Gap("", Reason.COMMAND, self.line)  # the innermost undecided branch
        self._jumps: list[Jump] = []
        self._steps = 0

    @abstractmethod
    def simple(self, node: syntax.Simple) -> None: ...

    @abstractmethod
    def define(self, node: syntax.Function) -> None: ...

    def run(self, node: Node) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise InputError(
                f"Following the script takes more than the limit of {MAX_STEPS:,} steps."
            )
        self.line = node.line or self.line
        self._HANDLERS[type(node)](self, node)

    def _block(self, node: Block) -> None:
        for statement in node.statements:
            self.run(statement)
            if not self.is_live:
                break

    # Paths that part and join

    def leave(self, kind: Leave, loops: int = 1) -> None:
        self._jumps.append(Jump(kind, loops, self.state.copy(), self._cause))
        self.is_live = False

    def _join(self, other: State, cause: Gap) -> None:
        if not self.is_live:
            self.state, self.is_live = other, True
            return
        variables = self.state.variables
        inherited = {
            name
            for name in self.search.supplied
            for side in (variables, other.variables)
            if name in side and not side[name].line
        }
        for name in join(self.state, other, cause, self.search.engine):
            value = variables[name].value
            if name in self.search.supplied and name not in inherited and value is not None:
                variables[name] = replace(variables[name], value=self.stand_in(name, value))

    def land(self, since: int, *kinds: Leave) -> None:
        """Join the paths that have left for this point, the latest first."""
        landing, onward = [], []
        for jump in self._jumps[since:]:
            if jump.kind in kinds and (jump.loops == 1 or Leave.EXIT in kinds):
                landing.append(jump)
            else:
                onward.append(jump)
        self._jumps[since:] = onward
        for jump in reversed(landing):
            self._join(jump.state, jump.cause)

    def catching(self, work: Callable[[], None], *kinds: Leave) -> None:
        since = len(self._jumps)
        work()
        if len(self._jumps) > since:
            self.land(since, *kinds)

    def _decided(self, status: Status, at: int) -> bool | Gap:
        if isinstance(status, int):
            return status == 0
        choice = (*self.path, at)
        if choice in self._forced:
            return self._forced[choice]
        self.branches[choice] = self.line, status.likely
        blamed = choice if not status.choice or status.choice in self._forced else status.choice
        return Gap("", Reason.BRANCH, self.line, blamed)

    def _branch(
        self, side: bool | Gap, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        if isinstance(side, bool):
            (then if side else otherwise)()
            return
        outer, self._cause = self._cause, side
        before = self.state.copy()
        then()
        first, first_is_live = self.state, self.is_live
        self.state, self.is_live = before, True
        otherwise()
        if first_is_live:
            self._join(first, side)
        self._cause = outer

    def _if(self, node: syntax.If) -> None:
        self.run(node.condition)
        if not self.is_live:
            return
        status = self.state.status

        def take(block: Block | None, skipped: Block | None, own_status: Status) -> None:
            self.state.status = own_status
            if skipped:
                self.leave_unset(skipped.assigns)
            if block:
                self.state.status = own_status if block.statements else 0
                self._block(block)

        self._branch(
            self._decided(status, -node.at - 1),
            lambda: take(node.then, node.otherwise, 0),
            lambda: take(
                node.otherwise, node.then, status if isinstance(status, int) and status else 1
            ),
        )

    def _case(self, node: syntax.Case) -> None:
        subject = self.text(node.subject)
        for clause in node.clauses:
            self.leave_unset(clause.body.assigns)
        self.state.status = 0
        self._clauses(subject, node.clauses)

    def _clauses(self, subject: Text, clauses: tuple[syntax.Clause, ...]) -> None:
        if not clauses:
            return
        statuses = [matches(subject, self.pattern(word)) for word in clauses[0].patterns]
        doubts = [status for status in statuses if isinstance(status, Doubt)]
        status = 0 if 0 in statuses else max(doubts, key=lambda doubt: doubt.likely, default=1)

        def take() -> None:
            for index, clause in enumerate(clauses):
                self._block(clause.body)
                if clause.ending == ";;&" and self.is_live:
                    self._clauses(subject, clauses[index + 1 :])
                if clause.ending != ";&" or not self.is_live:
                    break

        side = self._decided(status, -clauses[0].at - 1)
        self._branch(side, take, lambda: self._clauses(subject, clauses[1:]))

    # Loops

    def _round(self, node: syntax.For | syntax.While, number: int, value: Text = "") -> None:
        outer, self.path = self.path, (*self.path, node.at, number)
        self.loops += 1

        def body() -> None:
            self.catching(lambda: self._block(node.body), Leave.CONTINUE)
            if self.is_live and isinstance(node, syntax.While) and node.step:
                self.run(node.step)

        if isinstance(node, syntax.For):
            self.store(node.name, value)
            body()
        else:
            self.run(node.condition)
            if self.is_live:
                side = self._decided(self.state.status, -node.at - 1)
                self.state.status = 0
                self._branch(side, body, lambda: self.leave(Leave.BREAK))
        self.path, self.loops = outer, self.loops - 1

    def _any_number_of_rounds(self, node: syntax.For | syntax.While, value: Text = "") -> None:
        """Go round until whatever the loop changes is a gap."""
        cause = Gap("", Reason.COMMAND, node.line or self.line)
        since = len(self._jumps)
        for _ in range(MAX_SETTLING_ROUNDS):
            before = self.state.copy()
            self._round(node, -1, value)
            self._join(before.copy(), cause)
            if self.state == before:
                break
        else:
            self.lose_track()
        for jump in self._jumps[since:]:
            jump.cause = cause

    def _end_loop(self, since: int) -> None:
        self.land(since, Leave.BREAK)
        for jump in self._jumps[since:]:
            if jump.kind in (Leave.BREAK, Leave.CONTINUE):
                jump.loops -= 1

    def _for(self, node: syntax.For) -> None:
        values, since = self.words(node.words), len(self._jumps)
        for number, value in enumerate(values):
            is_long = len(values) - number > MAX_SETTLING_ROUNDS
            if open_length(value) or (is_long and len(self._jumps) > since):
                self._any_number_of_rounds(node, self.unknown(*values[number:]))
                break
            self._round(node, number, value)
            if not self.is_live:
                break
        self._end_loop(since)

    def _while(self, node: syntax.While) -> None:
        since, undecided, number = len(self._jumps), 0, 0
        while self.is_live:
            before, jumps = self.state.copy(), len(self._jumps)
            self._round(node, number)
            number += 1
            if len(self._jumps) > jumps:
                undecided += 1
            is_stuck = self.state == before or number > MAX_STEPS // 100
            if self.is_live and (is_stuck or undecided >= MAX_UNDECIDED_ROUNDS):
                self._any_number_of_rounds(node)
                break
        self._end_loop(since)

    # Conditions

    def _not(self, node: syntax.Not) -> None:
        self.run(node.body)
        self.state.status = negated(self.state.status)

    def _calculation(self, node: syntax.Calculation) -> None:
        self.state.status = number_status(calculate(self.text(node.expression), self))

    def _test(self, node: syntax.Test) -> None:
        self.state.status = double_brackets(self, node)

    _HANDLERS: ClassVar[dict[type[Node], Callable[[Any, Any], None]]] = {
        syntax.Simple: lambda shell, node: shell.simple(node),
        syntax.Function: lambda shell, node: shell.define(node),
        Block: _block,
        syntax.If: _if,
        syntax.Case: _case,
        syntax.For: _for,
        syntax.While: _while,
        syntax.Not: _not,
        syntax.Calculation: _calculation,
        syntax.Test: _test,
    }
