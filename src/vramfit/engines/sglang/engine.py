"""SGLang behind the seam."""

from collections.abc import Mapping, Sequence
from typing import IO

from vramfit.discovery.command import Command
from vramfit.discovery.text import Gap, assignments_in, shown
from vramfit.engines.case import Invocation
from vramfit.engines.change import Changes, args_of, env_of
from vramfit.engines.outcome import Refusal, Unmodelled
from vramfit.engines.seam import Levers, Observation
from vramfit.engines.sglang import flags, levers, refusals, releases, wording
from vramfit.engines.sglang.command import format_command, redact_args
from vramfit.engines.sglang.launch import Case, Launch
from vramfit.engines.sglang.recognition import Recognition
from vramfit.engines.sglang.startup import Startup
from vramfit.errors import InputError
from vramfit.memory.ranges import Scenario
from vramfit.redaction.redactor import Redactor
from vramfit.result import Rank, SglangSettings
from vramfit.version import Version


class Sglang(Recognition):
    levers: Levers[Launch, Startup] = levers

    def release(self, text: str | None) -> Version:
        return releases.supported_version(text)

    def known_releases(self) -> Sequence[str]:
        return releases.KNOWN

    def invocation(self, words: Sequence[str], env: Mapping[str, str]) -> Invocation:
        if not (start := self.server_position(words)):
            return Invocation(tuple(words), env)
        launch = self.server_of(Command(line=1, words=tuple(words)), start)
        if launch is None or launch.unread:
            raise InputError(
                launch.unread if launch and launch.unread else "The command starts no server."
            )
        assigned = {name: shown(value) for name, value in assignments_in(words[:start]).items()}
        own = tuple(map(shown, launch.words))
        if words[0].startswith("-"):  # flags given to vramfit apply on top of the command
            own += tuple(
                words[
                    : next(
                        i
                        for i, x in enumerate(words)
                        if x.endswith(("python", "python3", "sglang"))
                    )
                ]
            )
        return Invocation(own, {**env, **assigned}, own_env=assigned)

    def deciding_gap(self, command: Command, release: Version) -> Gap | None:
        return flags.deciding_gap(command, releases.release_of(release))

    def parse(self, invocation: Invocation, release: Version) -> Launch:
        return flags.parse_launch(invocation, release)

    def extend(self, launch: Launch, changes: Changes) -> Launch:
        return flags.extend_launch(launch, args_of(changes), env_of(changes))

    def without_offload(self, launch: Launch) -> Launch:
        return launch

    def command(self, launch: Launch, changes: Changes) -> str:
        return format_command(self.extend(launch, changes))

    def redact_args(self, args: Sequence[str], release: Version, redactor: Redactor) -> list[str]:
        return redact_args(args, releases.release_of(release), redactor)

    def unmodelled(self, case: Case) -> list[str]:
        return refusals.unmodelled(case)

    def start(self, case: Case) -> Startup | Refusal | Unmodelled:
        if parts := self.unmodelled(case):
            return Unmodelled(tuple(parts))
        try:
            return Startup(case)
        except Refusal as refusal:
            return refusal

    def cause(self, startup: Startup, scenario: Scenario) -> str:
        return wording.cause_of(startup, startup.run(scenario))

    def settings(self, startup: Startup) -> SglangSettings:
        return wording.settings_of(startup)

    def ranks(self, startup: Startup) -> list[Rank]:
        return [wording.rank_of(startup, index) for index in range(len(startup.units))]

    def notes(self, case: Case, startup: Startup | None) -> list[str]:
        return list(wording.notes_of(startup)) if startup else []

    def observe(self, log: IO[bytes]) -> Observation[Launch]:
        from vramfit.engines.sglang.log import Log

        return Log(log)
