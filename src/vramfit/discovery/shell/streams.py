"""Subshells, pipes and redirections: what a command reads, and where its output goes."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from vramfit.discovery.command import Search
from vramfit.discovery.shell import syntax
from vramfit.discovery.shell.builtins import emit
from vramfit.discovery.shell.flow import Flow, Leave
from vramfit.discovery.shell.state import State
from vramfit.discovery.shell.syntax import Block, Node
from vramfit.discovery.text import Choice, Text, joined, shown


class Streams(Flow):
    def __init__(self, search: Search, state: State, forced: Mapping[Choice, bool]) -> None:
        super().__init__(search, state, forced)
        self.in_background = False
        self.substitutions = 0  # so far

    def in_child(self, work: Callable[[], None], child: State | None = None) -> None:
        """A child process leaves behind only its output, files, servers and status."""
        outer = self.state
        self.state = child or outer.copy()
        self.catching(work, *Leave)
        inner, self.state, self.is_live = self.state, outer, True
        outer.output, outer.written, outer.status = inner.output, inner.written, inner.status
        outer.running = inner.running

    def _captured(self, work: Callable[[], None]) -> Text:
        before, self.state.output = self.state.output, ()
        since, was_capturing = len(self._jumps), self.is_capturing
        self.is_capturing = True
        work()
        self.is_capturing = was_capturing
        text = joined(self.state.output)
        for state in (self.state, *(jump.state for jump in self._jumps[since:])):
            state.output = before
        return text

    def output_of(self, body: Node) -> Text:
        match body:
            case Block(
                (syntax.Redirected(syntax.Simple((), ()), (syntax.Redirect("", "<", name),)),)
            ):
                return self.file_text(self.text(name))
        line = self.line
        self.substitutions += 1
        text = self._captured(lambda: self.in_child(lambda: self.run(body)))
        self.line = line
        return text

    def _subshell(self, node: syntax.Subshell) -> None:
        outer = self.in_background
        self.in_background |= node.in_background
        self.in_child(lambda: self.run(node.body))
        self.in_background = outer
        if node.in_background:
            self.state.status = 0

    def _pipeline(self, node: syntax.Pipeline) -> None:
        text = outer = self.state.input
        for stage in node.stages:
            self.state.input = text
            text = self.output_of(stage)
        self.state.input = outer
        emit(self, text or "")

    def _redirected(self, node: syntax.Redirected) -> None:
        outer, file, appends = self.state.input, None, False
        reads = False
        for redirect in node.redirects:
            target, sign = self.text(redirect.target), redirect.operator
            if sign.startswith("<") and redirect.descriptor in ("", "0"):
                reads = True
                if sign == "<":
                    self.state.input = self.file_text(target)
                else:
                    self.state.input = joined([target, "\n" if sign == "<<<" else ""])
            elif ">" in sign and redirect.descriptor in ("", "1"):
                file, appends = "/dev/null" if sign == ">&" else target, ">>" in sign
        since = len(self._jumps)
        if file is None:
            self.run(node.body)
        else:
            text = self._captured(lambda: self.run(node.body))
            if not shown(file).startswith("/dev/"):
                self.write_file(file, joined([self.file_text(file), text]) if appends else text)
        if reads:
            for state in (self.state, *(jump.state for jump in self._jumps[since:])):
                state.input = outer

    _HANDLERS: ClassVar[dict[type[Node], Callable[[Any, Any], None]]] = {
        **Flow._HANDLERS,
        syntax.Subshell: _subshell,
        syntax.Pipeline: _pipeline,
        syntax.Redirected: _redirected,
    }
