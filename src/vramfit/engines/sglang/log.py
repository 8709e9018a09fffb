"""What an SGLang log shows of its last startup."""

import re
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import IO

from msgspec.structs import replace

from vramfit.engines.case import Anchor
from vramfit.engines.logs.filtering import read_filtered_blocks
from vramfit.engines.logs.implied import apply_implied_settings
from vramfit.engines.logs.signs import PhraseIndex
from vramfit.engines.outcome import Refusal
from vramfit.engines.sglang.flags import RENAMED, extend_launch, split_arguments
from vramfit.engines.sglang.launch import FLAG_FIELDS, Case
from vramfit.engines.sglang.log_outcome import MATCHER, OutcomeTracker
from vramfit.engines.sglang.releases import KNOWN, NEWEST, OLDEST, release_of
from vramfit.engines.sglang.startup import Startup
from vramfit.memory.ranges import BEST, Scenario
from vramfit.result import Observed, Problem
from vramfit.units import GIB, MIB
from vramfit.version import Version, parse_version

_MOST_LINE_BYTES = 200_000
_KEYWORDS = (
    b"mem", b"Mem", b"server_args", b"sglang", b"Error", b"tokens", b"Fail", b"NVIDIA",
)  # fmt: skip
_WORTH_READING = re.compile(b"|".join(_KEYWORDS))
_NUMBER = r"(-?\d{1,12}(?:\.\d+)?)"
_FIGURES = {
    "before": rf"Load weight begin\. avail mem={_NUMBER}",
    "after": rf"Load weight end\..*avail mem={_NUMBER}",
    "tokens": rf"(?:max_total_num_tokens=|full_layer_tokens=|#tokens: ){_NUMBER}",
    "slots": rf"max_mamba_cache_size: {_NUMBER}",
    "left": rf"available_gpu_mem={_NUMBER}",
    "total": rf"total capacity of {_NUMBER} GiB",
    "asked": rf"Tried to allocate {_NUMBER} GiB",
    "least_fraction": rf"Raise --mem-fraction-static above {_NUMBER}",
    "used_fraction": rf"under --mem-fraction-static={_NUMBER}",
}
# Sentences that tell a log's release, where it does not name one.
_SIGNS = (
    ("server_args={", "0.5.19"),
    ("Init parallel begin", "0.5.21"),
    ("leave no GPU memory", "0.5.14"),
    ("Capture target", "0.5.14"),
)
_OLD_SIGNS = (
    ("Capture cuda graph", "0.5.13"),
    ("server_args=ServerArgs", "0.5.18"),
    ("Init torch distributed", "0.5.20"),
)
# Its own hints show a command too, with a <placeholder>.
_COMMAND = re.compile(r"sglang(\.launch_server| serve) (?!.*<\w+>)")
_SETTING = re.compile(r"""[(, {]'?(\w+)(?:=|': )('[^']*'|[\w.+-]+)""")
# These are logged as they were resolved, and flags cannot always say that.
_NOT_FLAGS = (
    "kv_cache_dtype=auto",
    "disaggregation_mode=null",
    "json_model_override_args={}",
    "mamba_radix_cache_strategy=auto",
    "mamba_scheduler_strategy=auto",
)
_CAUSES = {
    "config": "SGLang refused its settings.",
    "free_memory": "One rank has under 90% of another's free memory.",
    "load": "The weights do not fit on the card.",
    "draft_load": "The draft does not fit beside the target.",
    "kv_cache": "The weights leave no KV pool within the fraction.",
    "mamba_cache": "The fraction leaves too few recurrent states for one request.",
    "warmup": "The pool was built, and what the fraction leaves could not hold the graphs.",
    "serving": "The server started, then ran out of the memory that its fraction leaves.",
    "fails": "SGLang ran out of GPU memory, in a phase that the log does not show.",
    "incomplete": "The log ends before the server starts or fails.",
}
_LONG_CONTEXT_VARIABLE = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
_IMPLIED_SETTINGS = (
    (
        f"{_LONG_CONTEXT_VARIABLE}=1",
        partial(extend_launch, words=(), env={_LONG_CONTEXT_VARIABLE: "1"}),
    ),
)
_WARMUP_REQUEST_CAUSE = (
    "The pool and the graphs were built, and the GPU ran out of memory in the warm-up request."
)


class Log:
    gpu_name = None
    compile_cache = None

    def __init__(self, stream: IO[bytes]) -> None:
        self.version: str | None = None
        self.commands: list[str] = []
        self.other_platform: str | None = None
        self.comes_from_engine = False
        self._oldest, self._newest = OLDEST, NEWEST
        self._restart()
        self._command = ""  # one that continues on the next line
        for block in read_filtered_blocks(stream, MATCHER):
            self._read_block(block)

    def _read_block(self, block: bytes) -> None:
        index = PhraseIndex(block)
        events = deque(MATCHER.find_events(block, index=index))
        if self._command or any(map(index.may_contain, _KEYWORDS)):
            line_start = 0
            for raw_line in block.splitlines(keepends=True):
                while events and events[0].position < line_start:
                    self._tracker.record_event(events.popleft())
                if self._command or _WORTH_READING.search(raw_line):
                    self._read_line(raw_line[:_MOST_LINE_BYTES].decode(errors="replace").strip())
                line_start += len(raw_line)
        for event in events:
            self._tracker.record_event(event)

    def _read_line(self, line: str) -> None:
        if self._command or _COMMAND.search(line):
            self._command = self._add_to_command(self._command, line)
        else:
            self._read(line)

    def _add_to_command(self, command: str, line: str) -> str:
        command += " " + line.removesuffix("\\").lstrip("$ ")
        if line.endswith("\\") and len(command) < _MOST_LINE_BYTES:
            return command
        self.commands = [command, *self.commands[:7]]
        return ""

    def _restart(self) -> None:
        self._settings: dict[str, str] = {}
        self._seen: dict[str, float] = {}
        self._loads: dict[str, float] = {}  # by the model's class, so that ranks count once
        self._graphs: dict[str, float] = {}
        self._tracker = OutcomeTracker()
        self.has_all_flags = False

    def _read(self, line: str) -> None:
        if "server_args=" in line:
            total = self._seen.get("total")  # it is logged before the settings
            self._restart()
            self._seen = {"total": total} if total else {}
            self._settings = {name: text.strip("'") for name, text in _SETTING.findall(line)}
            self.has_all_flags = "..." not in line and "tp_size" in self._settings
        elif "Load weight begin" in line and self._tracker.lifecycle.is_ready:
            self._restart()
        if match := re.search(
            r"(?i)sglang(?:==|:v| v| version:? |-)([01]\.\d+\.\d+(?:\.post\d+)?)", line
        ):
            self.version = match[1]
        self._oldest = max(
            [self._oldest, *(parse_version(x) for sign, x in _SIGNS if sign in line)]
        )
        self._newest = min(
            [self._newest, *(parse_version(x) for sign, x in _OLD_SIGNS if sign in line)]
        )
        if "HIP out of memory" in line or self._settings.get("attention_backend") == "aiter":
            self.other_platform = "AMD's ROCm"
        for name, pattern in _FIGURES.items():
            if match := re.search(pattern, line):
                self._seen.setdefault(name, float(match[1]))
        if match := re.search(r"total GPU memory per device \(MiB\): \[(\d{1,9})", line):
            self._seen["total"] = int(match[1]) / 1024
        if match := re.search(rf"Load weight end\..*type=(\w+).*mem usage={_NUMBER}", line):
            self._loads[match[1]] = max(float(match[2]), self._loads.get(match[1], 0))
        if match := re.search(rf"Capture (.*)graph end.*mem usage={_NUMBER}", line):
            self._graphs[match[1]] = float(match[2])
        self._tracker.read_line(line, has_loaded_target=bool(self._loads))
        self.comes_from_engine |= bool(
            self._seen.keys() - {"total", "asked"}
            or self._settings
            or "sglang/srt" in line
            or self._tracker.startup_failure
        )

    @property
    def total_bytes(self) -> int | None:
        return int(self._seen["total"] * GIB) if "total" in self._seen else None

    @property
    def is_memory_failure(self) -> bool:
        return self._tracker.outcome not in ("starts", "incomplete", "other_error", "config")

    def release(self, version: str | None) -> tuple[Version, str | None]:
        if version is None:
            guess = max(self._newest, self._oldest)
            return (
                guess,
                f"The log names no release, so it is taken to be {guess}. --sglang names another.",
            )
        try:
            named = parse_version(version)
        except ValueError:
            named = NEWEST
        if named < OLDEST:
            return (
                OLDEST,
                f"SGLang {version} is checked as {KNOWN[0]}, the oldest that is modelled.",
            )
        return named, None

    def usable_flags(self, version: str | None, case: Case) -> frozenset[str] | None:
        return None

    def notes(self, flags: Sequence[str]) -> list[str]:
        return []

    def _logged_flags(self, version: Version) -> list[str]:
        release, words = release_of(version), []
        groups = (
            int(self._settings.get("dp_size", "1"))
            if self._settings.get("enable_dp_attention") == "True"
            else 1
        )
        for name, text in self._settings.items():
            flag = f"--{name.replace('_', '-')}"
            row = release.row("flags", flag)
            if RENAMED.get(name, name) not in FLAG_FIELDS or text in ("None", "False") or not row:
                continue
            if (
                f"{name}={text}" in _NOT_FLAGS
                or row[1] in ("many", "removed")
                or (isinstance(row[2], list) and text not in row[2])
            ):
                continue
            if name == "chunked_prefill_size" and text.isdecimal():  # it is logged for one group
                text = str(int(text) * groups)
            words += [flag] if text == "True" else [flag, text]
        if "used_fraction" in self._seen:
            words += ["--mem-fraction-static", str(self._seen["used_fraction"])]
        return words

    def model_and_flags(
        self, release: Version, pasted: Sequence[str], given: Sequence[str]
    ) -> tuple[str | None, list[str]]:
        groups = (pasted, self._logged_flags(release), given)
        last = {
            one.name: one for words in groups for one in split_arguments(words, release_of(release))
        }
        model = last.pop("model_path", None)
        words = [word for one in last.values() if one.kind != "harmless" for word in one.words]
        return str(model.value) if model else None, words

    def figures(self, release: Version, flags: Sequence[str]) -> Observed:
        seen = self._seen
        return Observed(
            outcome=self._tracker.outcome,
            weights_gib=round(sum(self._loads.values()), 2) or None,
            kv_tokens=int(seen["tokens"]) if "tokens" in seen else None,
            cudagraph_gib=round(sum(self._graphs.values()), 2) or None,
            free_at_start_gib=seen.get("before"),
            mamba_blocks=int(seen["slots"]) if "slots" in seen else None,
        )

    def cause(self, observed: Observed, predicted: Problem | None) -> str:
        tracker = self._tracker
        if observed.outcome == "other_error":
            return tracker.lifecycle.format_failure("SGLang", tracker.has_started)
        sentences = [_CAUSES.get(observed.outcome, "")]
        if observed.outcome == "warmup" and tracker.has_captured_graphs:
            sentences = [_WARMUP_REQUEST_CAUSE]
        elif self._seen.get("after") == 0:
            sentences = ["The weights fill the whole card, so no fraction leaves a KV pool."]
        elif least := self._seen.get("least_fraction"):
            sentences.append(f"SGLang asks for a fraction above {least:g}.")
        if asked := self._seen.get("asked"):
            sentences.append(f"The allocation that failed was {asked:.2f} GiB.")
        return " ".join([*sentences, predicted.message] if predicted else sentences)

    def corrections(self, observed: Observed, flags: Sequence[str]) -> list[str]:
        if observed.outcome in ("load", "draft_load"):
            return ["No --mem-fraction-static helps, as it acts after loading."]
        if observed.outcome == "kv_cache":
            return [
                "A shorter --context-length does not help: SGLang's pool does not depend on it."
            ]
        return []

    def completed(self, case: Case, observed: Observed, has_all_flags: bool) -> Case:
        """With whatever else held memory when SGLang first read it."""
        case = apply_implied_settings(case, observed, Startup, _IMPLIED_SETTINGS)
        before_gib = observed.free_at_start_gib
        if before_gib is None and observed.weights_gib and "after" in self._seen:
            before_gib = self._seen["after"] + next(iter(self._loads.values()))
        if before_gib is None:
            return case
        try:
            loadings = [Startup(case).run(scenario).loadings[0] for scenario in Scenario]
        except Refusal:
            return case
        offsets = tuple(int(one.before_bytes - before_gib * GIB) for one in loadings)
        return replace(case, anchor=Anchor(resident_bytes=offsets))

    def anchored(self, case: Case, observed: Observed) -> Case:
        run, anchor = Startup(case).run(BEST), case.anchor
        # A card that is full shows what it held, and not what the weights need.
        if self._loads and self._seen.get("after") != 0:
            logged_bytes = next(iter(self._loads.values())) * GIB
            anchor = replace(
                anchor, weights_bytes=int(logged_bytes - run.loadings[run.unit].target_bytes) or 1
            )
        if observed.outcome in ("warmup", "serving"):
            startup = Startup(replace(case, anchor=anchor))
            asked_bytes = max(self._seen.get("asked", 0) * GIB, 512 * MIB)
            lefts = (min(startup.run(scenario).left_bytes) for scenario in Scenario)
            peak_bytes = tuple(int(left_bytes + asked_bytes) for left_bytes in lefts)
            if observed.outcome == "warmup":  # only a passed warm-up limits the predicted peak
                peak_bytes = tuple(max(size, 0) for size in peak_bytes)
            anchor = replace(anchor, phase="warmup", peak_bytes=peak_bytes)
        return replace(case, anchor=anchor)
