"""Follow simple commands: functions, builtins, `source` and `eval`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from vramfit.discovery.command import Search
from vramfit.discovery.shell import syntax
from vramfit.discovery.shell.builtins import BUILTINS, declare
from vramfit.discovery.shell.flow import Leave
from vramfit.discovery.shell.parser import DECLARATIONS, parse
from vramfit.discovery.shell.state import Doubt, State, Variable, doubt_about
from vramfit.discovery.shell.streams import Streams
from vramfit.discovery.shell.syntax import Assignment, Element, Function, Literal
from vramfit.discovery.shell.tools import TOOLS, which
from vramfit.discovery.text import (
    Choice,
    Gap,
    Partial,
    Reason,
    Text,
    gaps_in,
    is_flag,
    joined,
    pieces_of,
    shown,
)
from vramfit.errors import InputError

MAX_DEPTH = 16
# These set up the login or a Python environment, which a script without them has too.
_SETUP_FILE = re.compile(
    r"(^|/)(activate|(conda|mamba|micromamba|modules|lmod)\.sh|\.(bashrc|bash_profile|profile))$"
    r"|^/etc/profile|/\.(cargo|local/bin)/env$|/init/(ba)?sh$"
)
_PRINTS = re.compile(r"(echo|printf|pkill|kill) ")
_SETUP_COMMAND = re.compile(r"(^|/)(conda|mamba|micromamba|pyenv|pixi|modulecmd|ssh-agent)$")


class Interpreter(Streams):
    def __init__(self, search: Search, state: State, forced: Mapping[Choice, bool]) -> None:
        super().__init__(search, state, forced)
        self.uncalled: dict[str, Function] = {}  # those that mention a launch
        self.ignores_exit = False
        self.exit_line: int | None = None
        self.depth = 0
        self.last_program = ""

    @abstractmethod
    def program(self, words: Sequence[Text]) -> None:
        """Anything that is no function and no builtin."""

    @abstractmethod
    def suspect(self, reason: str, *texts: Text) -> None:
        """Report a launch that cannot be read, if these texts may hold one."""

    @abstractmethod
    def report_outside_script(self, name: Text) -> bool:
        """Report a script outside the repository that may hold a launch. Return whether it did."""

    def define(self, node: Function) -> None:
        self.state.functions = {**self.state.functions, node.name: node}
        if node.line and self.search.engine.is_mentioned(node.source):
            self.uncalled[node.name] = node
        self.state.status = 0

    def _with_values(self, assignment: Assignment) -> Assignment:
        """`export A=2 B=$A` expands all its words before it assigns any."""
        if not isinstance(assignment.value, list):
            return replace(assignment, value=(Literal(self.text(assignment.value), quoted=True),))
        elements = []
        for element in assignment.value:
            texts = (
                self.words([element.value]) if element.key is None else [self.text(element.value)]
            )
            elements += [Element(element.key, (Literal(text, quoted=True),)) for text in texts]
        return replace(assignment, value=elements)

    def simple(self, node: syntax.Simple) -> None:
        outer, self.path = self.path, (*self.path, node.at)
        if node.words and node.words[0] in DECLARATIONS:
            given: list[Text | Assignment] = []
            for word in node.words[1:]:
                given += (
                    [self._with_values(word)]
                    if isinstance(word, Assignment)
                    else self.words([word])
                )
            self.state.status = declare(self, str(node.words[0]), given)
        elif words := self.words(word for word in node.words if not isinstance(word, Assignment)):
            if node.assignments:
                self._with_prefix(node.assignments, words)
            else:
                self.command(words)
        else:
            substitutions = self.substitutions
            for assignment in node.assignments:
                self.assign(assignment)
            if self.substitutions == substitutions:
                self.state.status = 0
        self.path = outer

    def _with_prefix(self, assignments: Sequence[Assignment], words: list[Text]) -> None:
        before = {one.name: self.state.variables.get(one.name) for one in assignments}
        for assignment in assignments:
            self.assign(assignment)
            self.mark(assignment.name, "x")
        self.command(words)
        self._restore(before)

    def _restore(self, variables: Mapping[str, Variable | None]) -> None:
        for name, variable in variables.items():
            if variable:
                self.state.variables[name] = variable
            else:
                self.state.variables.pop(name, None)

    def command(self, words: list[Text], skips_functions: bool = False) -> None:
        name, arguments = words[0], words[1:]
        if not isinstance(name, str):
            self._unknown_command(name, words)
        elif name in self.state.functions and not skips_functions:
            self.call(self.state.functions[name], arguments)
        elif builtin := BUILTINS.get(name) or TOOLS.get(name):
            if name in ("xargs", "trap") and arguments and not _PRINTS.match(shown(arguments[0])):
                self.suspect(f"vramfit does not follow {name}.", *arguments)
            self.state.status = builtin(self, arguments)
        elif control := _CONTROLS.get(name):
            control(self, arguments)
        elif name in DECLARATIONS:
            self.state.status = declare(self, name, arguments)
        elif is_flag(name):
            raise InputError(
                f"Line {self.line} begins with a flag, so the backslash before it does not "
                "continue the command.",
                "Remove the space or comment after that backslash.",
                line=self.line,
            )
        else:
            self.last_program = name
            self.program(words)

    def _unknown_command(self, name: Partial, words: list[Text]) -> None:
        self.program(words)
        if self.state.functions and len(name.pieces) == 1 and gaps_in(name)[0].may_call:
            self.lose_track(doubt_about(name).choice)

    def nested(self, work: Callable[[], None]) -> None:
        line = self.line
        if self.depth >= MAX_DEPTH:
            raise InputError(
                f"Line {line} nests functions and scripts past the limit of {MAX_DEPTH}.", line=line
            )
        self.depth += 1
        work()
        self.line, self.depth = line, self.depth - 1

    def call(
        self, function: Function | Gap, arguments: Sequence[Text], is_guess: bool = False
    ) -> None:
        if isinstance(function, Gap):
            if self.uncalled:
                self.suspect("", Partial((replace(function, may_launch=True),)))
            self.lose_track(function.choice)
            return
        self.uncalled.pop(function.name, None)
        state = self.state
        outer = state.arguments, state.has_all_arguments
        state.arguments, state.has_all_arguments = tuple(arguments), not is_guess
        state.hidden = (*state.hidden, {})
        self.nested(lambda: self.catching(lambda: self.run(function.body), Leave.RETURN))
        if self.is_live:
            state = self.state
            self._restore(state.hidden[-1])
            state.hidden = state.hidden[:-1]
            state.arguments, state.has_all_arguments = outer

    def script_text(self, name: Text) -> tuple[Text, str]:
        """A script that is sourced or run, and its path."""
        if name in ("/dev/stdin", "-"):
            return self.unknown() if self.state.input is None else self.state.input, "bash"
        if str(self.host_path(name)) == "/dev/null":
            return "", shown(name)
        path = self.own_path(name)
        if self.was_written(shown(name)) or not (path and path.is_file()):
            return self.file_text(name), shown(name)
        return self.cached_text(path), str(path.absolute())

    def parsed(self, text: Text) -> syntax.Block | None:
        """None, after a report of any launch in it, for text that cannot be followed."""
        pieces = pieces_of(text)
        starts = [
            piece
            for before, piece in zip(("\n", *pieces), pieces, strict=False)
            if isinstance(piece, Gap)
            and isinstance(before, str)
            and re.search(r"[\n;][ \t]*$", before)
        ]
        if not starts or self.search.engine.is_mentioned(shown(text)):
            try:
                return parse(text)
            except InputError:
                pass
        self.suspect("It is in text that is not valid shell syntax.", text)
        return None

    def _follow(self, text: Text) -> None:
        if block := self.parsed(text):
            self.state.status = 0
            self.nested(lambda: self.run(block))
        else:
            self.lose_track(doubt_about(text).choice)

    def _source(self, words: list[Text]) -> None:
        if not words:
            return
        if _SETUP_FILE.search(shown(words[0])) and not (
            shown(words[0]).endswith("rc") and self.own_path(words[0])
        ):
            self.state.status = 0
            return
        if self.is_missing_script(words[0]):
            self.lose_track(reason=Reason.MISSING)
            return
        self.report_outside_script(words[0])
        text, path = self.script_text(words[0])
        sources, arguments = self.state.sources, self.state.arguments
        self.state.sources, self.state.arguments = (path, *sources), tuple(words[1:]) or arguments
        self.catching(lambda: self._follow(text), Leave.RETURN)
        self.state.sources = sources
        if words[1:]:
            self.state.arguments = arguments

    def _eval(self, words: list[Text]) -> None:
        text = joined(words, " ")
        if isinstance(text, Partial) and _SETUP_COMMAND.search(self.last_program):
            self.last_program, self.state.status = "", 0
        else:
            self._follow(text)

    def _command(self, words: list[Text]) -> None:
        if words and is_flag(shown(words[0])):
            self.state.status = which(self, words)
        elif words:
            self.command(words, skips_functions=True)

    def _exec(self, words: list[Text]) -> None:
        if words:
            self.program(["exec", *words])
            self.leave(Leave.EXIT)

    def _end_with(self, kind: Leave, words: list[Text]) -> None:
        if words:
            number = shown(words[0])
            is_known = re.fullmatch(r"\d{1,9}", number)
            self.state.status = int(number) % 256 if is_known else Doubt(doubt_about(*words).choice)
        self.leave(kind)

    def _exit(self, words: list[Text]) -> None:
        if self.ignores_exit:
            self.exit_line = self.exit_line or self.line
        else:
            self._end_with(Leave.EXIT, words)

    def _leave_loop(self, kind: Leave, words: list[Text]) -> None:
        self.state.status = 0
        if self.loops:
            count = shown(words[0]) if words else "1"
            self.leave(kind, min(int(count), self.loops) if re.fullmatch("[1-9]", count) else 1)


_CONTROLS: dict[str, Callable[[Interpreter, list[Text]], None]] = {
    "source": Interpreter._source,
    ".": Interpreter._source,
    "eval": Interpreter._eval,
    "command": Interpreter._command,
    "builtin": Interpreter._command,
    "exec": Interpreter._exec,
    "exit": Interpreter._exit,
    "return": lambda shell, words: shell._end_with(Leave.RETURN, words),
    "break": lambda shell, words: shell._leave_loop(Leave.BREAK, words),
    "continue": lambda shell, words: shell._leave_loop(Leave.CONTINUE, words),
}
