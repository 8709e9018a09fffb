"""vLLM behind the seam."""

from collections.abc import Mapping, Sequence
from typing import IO

from vramfit.discovery.command import Command
from vramfit.discovery.text import Gap
from vramfit.engines.case import Invocation
from vramfit.engines.change import Changes, args_of, env_of
from vramfit.engines.installation import find_installed_version
from vramfit.engines.outcome import Refusal, Unmodelled
from vramfit.engines.seam import Levers, Observation
from vramfit.engines.vllm import levers, releases, unmodelled
from vramfit.engines.vllm.calibration import Calibration
from vramfit.engines.vllm.config.plan import check_platform
from vramfit.engines.vllm.flags import recognise
from vramfit.engines.vllm.flags.command import format_command, redact_args
from vramfit.engines.vllm.flags.parse import extend_launch, parse_launch, remove_flag
from vramfit.engines.vllm.flags.record import Case, Launch
from vramfit.engines.vllm.formats.recognition import Recognition
from vramfit.engines.vllm.startup import items, notes
from vramfit.engines.vllm.startup.causes import cause_of
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.ranges import Scenario
from vramfit.redaction.redactor import Redactor
from vramfit.result import Rank, Settings
from vramfit.version import Version


class Vllm(Recognition):
    def __init__(self, calibration: Calibration | None = None) -> None:
        self._calibration = calibration
        self.levers: Levers[Launch, Startup] = levers

    def release(self, text: str | None) -> Version:
        if text is None:
            text = find_installed_version("vllm") or str(releases.NEWEST)
        return releases.supported_version(text)

    def image_release(self, image: str) -> str | None:
        return recognise.image_release(image)

    def invocation(self, words: Sequence[str], env: Mapping[str, str]) -> Invocation:
        return recognise.invocation_of(words, env)

    def deciding_gap(self, command: Command, release: Version) -> Gap | None:
        return recognise.deciding_gap(command, releases.release_of(release))

    def parse(self, invocation: Invocation, release: Version) -> Launch:
        return parse_launch(invocation, release)

    def extend(self, launch: Launch, changes: Changes) -> Launch:
        return extend_launch(launch, args_of(changes), env_of(changes))

    def without_offload(self, launch: Launch) -> Launch:
        return remove_flag(launch, "--cpu-offload-gb")

    def command(self, launch: Launch, changes: Changes) -> str:
        return format_command(self.extend(launch, changes), len(launch.arguments))

    def redact_args(self, args: Sequence[str], release: Version, redactor: Redactor) -> list[str]:
        return redact_args(args, releases.release_of(release), redactor)

    def unmodelled(self, case: Case) -> list[str]:
        return unmodelled.unmodelled(case)

    def start(self, case: Case) -> Startup | Refusal | Unmodelled:
        unknown = Unmodelled(tuple(self.unmodelled(case)))
        try:
            check_platform(case)
            if not case.model.layers or (case.draft and not case.draft.layers):
                return unknown
            startup = Startup(case, self._calibration)
        except Refusal as refusal:
            return refusal if unmodelled.refusal_stands(case, refusal) else unknown
        if unknown.parts and not unmodelled.fails_regardless(startup):
            return unknown
        return startup

    def cause(self, startup: Startup, scenario: Scenario) -> str:
        return cause_of(startup, startup.run(scenario))

    def settings(self, startup: Startup) -> Settings:
        return items.settings_of(startup)

    def ranks(self, startup: Startup) -> list[Rank]:
        return [items.rank_of(startup, index) for index in range(len(startup.units))]

    def notes(self, case: Case, startup: Startup | None) -> list[str]:
        found = list(notes.launch_notes(case))
        if startup:
            found += notes.startup_notes(startup)
        return found

    def observe(self, log: IO[bytes]) -> Observation[Launch]:
        from vramfit.engines.vllm.logs.observation import Log

        return Log(log)
