"""A vLLM log behind the seam."""

from collections.abc import Sequence
from itertools import chain
from typing import IO, Literal

from vramfit.engines.logs.filtering import read_filtered_blocks, remove_request_text
from vramfit.engines.logs.implied import apply_implied_settings, find_config_error
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.flags.words import expand_shorthands, split_arguments
from vramfit.engines.vllm.logs import anchor, builds, scan, wording
from vramfit.engines.vllm.logs.facts import Run
from vramfit.engines.vllm.logs.flags import (
    logged_words,
    model_and_flags,
    rank_words,
    shareable_words,
)
from vramfit.engines.vllm.logs.implied import list_candidates
from vramfit.engines.vllm.logs.paste import Paste, read_paste
from vramfit.engines.vllm.logs.signs import MATCHER
from vramfit.engines.vllm.logs.startup_log import comes_from_vllm, last_run, observe
from vramfit.engines.vllm.releases import release_of
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.result import Observed, Problem
from vramfit.units import GIB, MIB
from vramfit.version import Version

_LONGEST_PASTE_BYTES = MIB
_CLASSIC_FLAGS = {
    "--no-enable-extensible-kv-cache",
    "--kv-cache-memory-bytes",
    "--num-gpu-blocks-override",
}


def _count_findings(run: Run) -> int:
    return len(run.facts.stated()) + run.lifecycle.has_failed + run.lifecycle.is_gpu_oom


def _read(stream: IO[bytes]) -> tuple[Run, Paste]:
    """A log that is short enough for a person to have handled is read as a paste."""
    blocks = read_filtered_blocks(stream, MATCHER)
    head = b""
    for block in blocks:
        head += block
        if len(head) > _LONGEST_PASTE_BYTES:
            return last_run(scan.scan(chain([head], blocks))), Paste()
    paste = read_paste(head)
    # The text of a request that was wrapped is complete only now.
    readings = [remove_request_text(reading.encode()) for reading in paste.readings]
    run = max((last_run(scan.scan([reading])) for reading in readings), key=_count_findings)
    run.facts.has_frontend |= paste.has_frontend
    return run, paste


class Log:
    def __init__(self, stream: IO[bytes]) -> None:
        self._run, self._paste = _read(stream)
        self._facts = facts = self._run.facts
        paste = self._paste
        self.version = facts.version or facts.banner or facts.installed
        self.gpu_name = facts.gpu_name
        self.total_bytes = None if facts.total_gib is None else int(facts.total_gib * GIB)
        self.commands = paste.commands
        self.has_all_flags = facts.args is not None
        self.is_memory_failure = self._run.lifecycle.is_gpu_oom
        self.comes_from_engine = comes_from_vllm(facts) or (
            self.is_memory_failure and paste.names_vllm
        )
        self.other_platform = builds.other_platform(facts, self.version)

    @property
    def compile_cache(self) -> Literal["warm", "cold"] | None:
        if self._facts.warm_cache:
            return "warm"
        return "cold" if self._facts.cold_cache else None

    def release(self, version: str | None) -> tuple[Version, str | None]:
        return builds.modelled_release(version, self._facts)

    def usable_flags(self, version: str | None, case: Case) -> frozenset[str] | None:
        return builds.usable_flags(version, case.launch.gpu_memory_utilization is not None)

    def notes(self, flags: Sequence[str]) -> list[str]:
        return list(wording.notes(self._run, self._shown_ranks(), flags))

    def _shown_ranks(self) -> list[str]:
        if self._facts.args or self._facts.config:
            return []
        return rank_words(self._paste.ranks)

    def model_and_flags(
        self, release: Version, pasted: Sequence[str], given: Sequence[str]
    ) -> tuple[str | None, list[str]]:
        reads_as = release_of(release)
        words = logged_words(self._facts, reads_as)
        if not self.has_all_flags:
            typed = shareable_words(pasted, reads_as)
            words = [*self._shown_ranks(), *typed, *words]
        if self._facts.classic and release_of(release).extensible:
            words.append("--no-enable-extensible-kv-cache")
        positional, arguments = split_arguments(expand_shorthands(given), reads_as)
        if positional:
            words += ["--model", *positional]
        for argument in arguments:
            words += argument.words
        all_settings = " ".join([self._facts.args or "", *pasted, *given]).replace("_", "-")
        return model_and_flags(words, reads_as, "tool-parser-plugin" in all_settings)

    def figures(self, release: Version, flags: Sequence[str]) -> Observed:
        return observe(
            self._run, release_of(release).extensible and _CLASSIC_FLAGS.isdisjoint(flags)
        )

    def cause(self, observed: Observed, predicted: Problem | None) -> str:
        return wording.cause(observed, self._run, predicted)

    def corrections(self, observed: Observed, flags: Sequence[str]) -> list[str]:
        return list(wording.corrections(observed, self._facts, flags))

    def completed(self, case: Case, observed: Observed, has_all_flags: bool) -> Case:
        case = apply_implied_settings(case, observed, Startup, list_candidates(case.launch))
        if find_config_error(case, Startup):
            return case
        if case.usable_flags is not None:
            case = anchor.with_lowest_default(case, observed)
        case = anchor.with_other_processes(case, observed)
        case = anchor.calibrate_used_memory(case, observed)
        if has_all_flags:
            return case
        case = anchor.without_defaults(case)
        case = anchor.with_implied_kv_dtype(case, observed, self._facts)
        if case.usable_flags is not None:  # the gap may be the other release's own
            return case
        return anchor.with_implied_utilization(case, observed)

    def anchored(self, case: Case, observed: Observed) -> Case:
        return anchor.anchored(case, observed, self._facts, self.is_memory_failure)
