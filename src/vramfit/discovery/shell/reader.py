"""The launches of a script, each with what it would be on the other side of undecided branches."""

import re
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from vramfit.discovery.claims import sbatch_options, with_slurm
from vramfit.discovery.command import Command, Search, Site
from vramfit.discovery.shell.flow import Leave
from vramfit.discovery.shell.parser import parse
from vramfit.discovery.shell.programs import Programs, state_for
from vramfit.discovery.shell.reach import may_launch
from vramfit.discovery.shell.state import State
from vramfit.discovery.text import Choice, Text, gaps_in, is_flag
from vramfit.errors import InputError

MAX_SIDES = 32
_NOT_A_COMMAND = re.compile(r"\s*(#|(echo|printf|pkill|pgrep|grep)\b)")


class _Explorer:
    """Follows the script again for each side of a branch, but only of those that a launch needs."""

    def __init__(self, search: Search, state: State, start: Callable[[Programs], None]) -> None:
        self._search, self._state, self._start = search, state, start
        self._runs: dict[frozenset[tuple[Choice, bool]], Programs] = {}
        self.is_fallback = False

    def run(self, forced: Mapping[Choice, bool]) -> Programs:
        key = frozenset(forced.items())
        if key not in self._runs:
            shell = self._runs[key] = Programs(self._search, self._state.copy(), forced)
            shell.ignores_exit = self.is_fallback
            try:
                shell.catching(lambda: self._start(shell), *Leave)
                while self.is_fallback and shell.uncalled:
                    function = shell.uncalled.pop(next(iter(shell.uncalled)))
                    shell.path = (function.at,)
                    shell.in_child(lambda: shell.call(function, (), is_guess=True))  # noqa: B023
            except RecursionError:
                raise InputError("The script is nested too deeply.") from None
        return self._runs[key]

    def fall_back(self) -> None:
        """Go on past each `exit`, and call the functions that nothing calls."""
        self.is_fallback, self._runs = True, {}

    def _open_choice(self, launch: Command, forced: Mapping[Choice, bool]) -> Choice | None:
        texts: list[Text] = [*launch.words, *(text for _, text in launch.place.written)]
        for name, value in launch.env.items():
            if not isinstance(value, str) and self._search.engine.variable_matters(name):
                texts.append(value)
        gaps = [launch.open_env, launch.claim.count_gap, *gaps_in(*texts, launch.image or "")]
        return next((g.choice for g in gaps if g and g.choice and g.choice not in forced), None)

    def _sides(
        self, launch: Command, site: Site, forced: Mapping[Choice, bool]
    ) -> Iterator[Command]:
        choice = self._open_choice(launch, forced)
        if choice is None or 2 ** len(forced) >= MAX_SIDES:
            yield launch
            return
        line, likely = self.run(forced).branches[choice]
        for side in (likely, not likely):
            deeper = {**forced, choice: side}
            for found in self.run(deeper).found:
                if found.site[: len(site)] == site:
                    for one in self._sides(found, found.site, deeper):
                        yield replace(one, fork_line=line)

    def launches(self) -> list[Command]:
        first = self.run({})
        distinct: list[Command] = []
        for launch in first.found:
            by_site: dict[Site, list[Command]] = {}
            for side in self._sides(launch, launch.site, {}):
                by_site.setdefault(side.site, []).append(side)
            for sides in by_site.values():
                whole = replace(sides[0], sides=tuple(sides[1:]))
                if not any(replace(one, site=whole.site) == whole for one in distinct[-8:]):
                    distinct.append(whole)
        return distinct


def read_script(text: str, search: Search, context: Command, name: str = "bash") -> list[Command]:
    """`context` has the script's first line, and its folder."""
    block = parse(text, context.line)
    claim = with_slurm(context.claim, sbatch_options(text)) if "#SBATCH" in text else context.claim
    state = state_for(
        replace(context, env={**context.env, **search.supplied}, claim=claim),
        name,
        search.arguments or (),
    )
    state.has_all_arguments = search.arguments is not None

    def start(shell: Programs) -> None:
        for statement, offset in zip(block.statements, block.starts, strict=True):
            rest = text[offset:]
            is_stray_flag = is_flag(rest)  # which the launch before it has lost
            if shell.found and not (is_stray_flag or may_launch(rest, shell.state, search.engine)):
                break
            shell.run(statement)
            if not shell.is_live:
                break

    explorer = _Explorer(search, state, start)
    if found := explorer.launches():
        return found
    explorer.fall_back()
    if found := explorer.launches():
        exit_line = explorer.run({}).exit_line
        return [replace(one, stops_at=exit_line, beside=()) for one in found]
    reason = "The script does not reach this launch with these variables and arguments."
    return [
        replace(context, line=number, unread=reason)
        for number, line in enumerate(text.splitlines(), context.line)
        if search.engine.is_mentioned(line) and not _NOT_A_COMMAND.match(line)
    ]


def launches_in(command: Command, search: Search) -> list[Command]:
    """The launches that one command starts: itself, in a container, or through a shell."""

    def start(shell: Programs) -> None:
        shell.path = command.site
        shell.start(command)

    return _Explorer(search, state_for(command), start).launches()
