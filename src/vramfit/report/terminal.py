"""A verdict as the report that people paste into a bug thread."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from vramfit.memory.layout import Parallelism
from vramfit.redaction.placeholders import quote_redacted_word
from vramfit.report.bars import bar_lines
from vramfit.report.lines import (
    VERDICT_STYLES,
    labelled,
    number,
    phrases,
    plain,
    table,
    unbroken,
    wrapped,
)
from vramfit.result import (
    Capacity,
    Fix,
    KvCache,
    PhasePeak,
    Placements,
    Rank,
    Settings,
    SglangSettings,
    Verdict,
)
from vramfit.units import GIB, gib

_MOST_BARS = 4
_MOST_COMMAND_LINES = 4
_PEAK_SUBJECTS = {
    "free_memory": "the budget asks",
    "load": "loading needs",
    "draft_load": "the draft's load needs",
    "profile": "profiling needs",
    "kv_cache": "one request needs",
    "mamba_cache": "Mamba states need",
    "warmup": "warm-up needs",
}
_NOTABLE_GAIN = 1.1


def engine_text(result: Verdict | Placements) -> str:
    if result.sglang_version:
        return f"SGLang {result.sglang_version}"
    return f"vLLM {result.vllm_version}" if result.vllm_version else ""


def _sglang_summary(cache: KvCache, settings: SglangSettings) -> str:
    each = ", on each engine" if settings.dp_size * settings.attn_dp_size > 1 else ""
    start = (
        f"The server starts with {gib(cache.available_bytes)} of KV cache: {cache.tokens:,} tokens"
    )
    if cache.tokens < settings.context_length:
        return (
            f"{start}{each}. The longest request that it can serve is {cache.longest_context:,} "
            f"tokens, short of the context of {settings.context_length:,}."
        )
    return f"{start}, or {cache.max_concurrency:.2f} requests of {settings.context_length:,}{each}."


def summary(verdict: Verdict) -> str:
    """The cause, or what a launch that fits can hold."""
    cache, settings = verdict.kv_cache, verdict.settings
    if verdict.problem:
        return verdict.problem.message
    if not (cache and settings and cache.needed_bytes):
        return "The server starts."
    if isinstance(settings, SglangSettings):
        return _sglang_summary(cache, settings)
    each = ", on each engine" if settings.data_parallel_size > 1 else ""
    return (
        f"The server starts with {gib(cache.available_bytes)} of KV cache: {cache.tokens:,} "
        "tokens, "
        f"or {cache.max_concurrency:.2f} requests of {settings.max_model_len:,}{each}."
    )


def headline(verdict: Verdict, width: int) -> Iterator[Text]:
    label, text = verdict.verdict.upper(), summary(verdict)
    phase = verdict.problem.phase if verdict.problem else None
    if verdict.verdict == "tight" and verdict.starts:
        text = f"It will probably start, but there is little room. {text}"
    elif verdict.verdict == "tight":
        text = f"It may or may not start. By the best guess, {text[0].lower()}{text[1:]}"
    elif phase == "serving":
        label += " while serving"
    elif phase and not verdict.starts:
        label += f" at {phase}"
    yield from wrapped(f"{label}:", text, width, VERDICT_STYLES[verdict.verdict], indent=0)


def _launch(verdict: Verdict) -> str:
    parts = [verdict.model or "", engine_text(verdict)]
    counts: dict[str, int] = {}
    for rank in verdict.ranks:
        name = rank.gpu.name.removeprefix("NVIDIA ")
        counts[name] = counts.get(name, 0) + len(rank.ranks)
    parts += [f"{count} x {name}" for name, count in counts.items()]
    if isinstance(settings := verdict.settings, SglangSettings):
        parts += Parallelism(tp=settings.tp_size, pp=settings.pp_size, dp=settings.dp_size).words()
        sizes = {"attention DP": settings.attn_dp_size, "EP": settings.ep_size}
        parts += [f"{name} {size}" for name, size in sizes.items() if size > 1]
    elif settings:
        parts += Parallelism(
            tp=settings.tensor_parallel_size,
            pp=settings.pipeline_parallel_size,
            dp=settings.data_parallel_size,
            dcp=settings.decode_context_parallel_size,
            ep=settings.enable_expert_parallel,
        ).words()
    return phrases(filter(None, parts))


def _settings(settings: Settings | SglangSettings) -> str:
    if isinstance(settings, SglangSettings):
        shown = {
            "context_length": f"context {settings.context_length:,}",
            "chunked_prefill_size": f"chunk {settings.chunked_prefill_size:,} tokens",
            "max_running_requests": f"{settings.max_running_requests:,} requests",
            "mem_fraction_static": f"fraction {settings.mem_fraction_static:.3g}",
        }
    else:
        shown = {
            "max_model_len": f"context {settings.max_model_len:,}",
            "max_num_batched_tokens": f"batch {settings.max_num_batched_tokens:,} tokens",
            "max_num_seqs": f"{settings.max_num_seqs:,} sequences",
            "gpu_memory_utilization": f"utilization {settings.gpu_memory_utilization:g}",
        }
    kv_dtype = settings.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    shown["kv_cache_dtype"] = f"KV {kv_dtype}"
    return phrases(
        f"{text} (default)" if name in settings.defaults else text for name, text in shown.items()
    )


def _rank_numbers(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]}"
    if ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"Ranks {ranks[0]}-{ranks[-1]}"
    return f"Ranks {ranks[0]}, {ranks[1]}{', ...' if len(ranks) > 2 else ''}"


def _peak(peak: PhasePeak) -> str:
    size, limit = number(peak.peak_bytes), number(max(peak.limit_bytes, 0))
    subject = _PEAK_SUBJECTS[peak.name]
    if peak.peak_bytes > peak.limit_bytes:
        return f"{subject} {size} but has {limit}"
    return f"{subject} {size} of {limit}"


def _peaks(rank: Rank) -> str:
    return phrases(map(_peak, rank.phases))


def _weights(rank: Rank, verbose: bool) -> str:
    shown = [
        part
        for part in rank.weights
        if verbose or abs(part.bytes) > min(0.01 * rank.weights_bytes, GIB / 2)
    ]
    return phrases(
        " ".join(filter(None, (part.part, part.precision.upper(), number(part.bytes))))
        for part in shown
    )


def _items(rank: Rank, width: int) -> Iterator[Text]:
    rows = [
        (i.name, number(i.bytes), f"{number(i.low_bytes)} to {number(i.high_bytes)}", i.basis)
        for i in rank.items
    ]
    header, *lines = table(("Item", "GiB", "Range", "Basis"), rows, right=(1, 2))
    yield header
    for item, line in zip(rank.items, lines, strict=True):
        yield line
        yield from wrapped("", item.why, width, indent=4)


def _ranks(verdict: Verdict, width: int, verbose: bool, ascii_only: bool) -> Iterator[Text]:
    at_risk = verdict.problem.rank if verdict.problem else verdict.ranks[-1].ranks[0]
    is_mixed = len({rank.gpu.name for rank in verdict.ranks}) > 1
    for index, rank in enumerate(verdict.ranks):
        detailed = verbose or at_risk in rank.ranks
        if not detailed and index >= _MOST_BARS:
            continue
        yield Text()
        card = rank.gpu.name.removeprefix("NVIDIA ") if is_mixed else "card"
        text = f"{gib(rank.gpu.total_bytes)} on the {card}. Sizes are in GiB."
        yield from wrapped(f"{_rank_numbers(rank.ranks)}:", text, width, indent=0)
        yield from bar_lines(verdict, rank, width, ascii_only)
        yield from wrapped("Peaks", _peaks(rank), width)
        if detailed:
            yield from wrapped("Weights", _weights(rank, verbose), width)
        if verbose:
            yield from _items(rank, width)
    if len(verdict.ranks) > _MOST_BARS + 1 and not verbose:
        yield plain(f"-v shows all {len(verdict.ranks)} kinds of rank.")


def fix_flags(fix: Fix) -> str:
    assignments = [f"{name}={quote_redacted_word(value)}" for name, value in fix.env.items()]
    return " ".join((*assignments, *map(quote_redacted_word, fix.args)))


def _gains(fix: Fix) -> str:
    if not (fix.kv_tokens and fix.max_model_len):
        return ""
    return f"Gives {fix.kv_tokens:,} KV tokens and a context of {fix.max_model_len:,}. "


def fix_lines(fixes: list[Fix], width: int, verbose: bool) -> Iterator[Text]:
    """Long commands differ in little but the flags, so only the first is shown."""
    all_commands = (
        verbose or sum(len(fix.command) for fix in fixes[1:]) < _MOST_COMMAND_LINES * width
    )
    for position, fix in enumerate(fixes, 1):
        flags = " ".join(map(unbroken, re.split(r" (?=--)", fix_flags(fix))))
        yield from wrapped(f"Fix {position}", flags, width, style="green")
        yield from wrapped("", f"{_gains(fix)}Costs {fix.cost}.", width)
        if position == 1 or all_commands:
            yield labelled("", plain(fix.command))  # on one line, so that it can be pasted
    if not all_commands:
        yield from wrapped("", "-v prints the command of every fix.", width)


def _capacity(capacity: Capacity, settings: Settings | SglangSettings) -> str | None:
    """Only what the headline's count of requests does not say."""
    holds_more = capacity.decoding_requests > _NOTABLE_GAIN * capacity.requests
    if isinstance(settings, SglangSettings):
        context, limit = settings.context_length, "the limit on running requests"
    else:
        context, limit = settings.max_model_len, "--max-num-seqs"
    is_typical = capacity.request_len != context
    if not (holds_more or is_typical or capacity.engines > 1 or capacity.capped_by_max_num_seqs):
        return None
    text = f"{capacity.requests:,.1f} requests of {capacity.request_len:,} tokens at once"
    if capacity.engines > 1:
        text += f" over {capacity.engines} engines"
    if capacity.capped_by_max_num_seqs:
        text += f", which is all that {limit} allows"
    if holds_more:
        text += (
            f" by vLLM's worst case; about {capacity.decoding_requests:,.1f} really fit, as a "
            "request past its prompt keeps only its window or state in some layers"
        )
    return text


def note_lines(notes: Iterable[str], width: int) -> Iterator[Text]:
    for note in notes:
        yield from wrapped("Note", note, width)


def verdict_lines(
    verdict: Verdict,
    width: int = 80,
    verbose: bool = False,
    ascii_only: bool = False,
    evidence: Sequence[Text] = (),
) -> Iterator[Text]:
    yield from headline(verdict, width)
    yield Text()
    yield from wrapped("Launch", _launch(verdict), width)
    if verdict.settings:
        yield from wrapped("Settings", _settings(verdict.settings), width)
    yield from evidence
    if verdict.ranks:
        yield from _ranks(verdict, width, verbose, ascii_only)
    cache = verdict.kv_cache
    if cache and cache.needed_bytes and cache.available_high_bytes > 0:
        text = (
            f"{gib(cache.available_bytes)} ({number(cache.available_low_bytes)} to "
            f"{number(cache.available_high_bytes)}); one request needs {gib(cache.needed_bytes)}; "
            f"the longest context is {cache.longest_context:,} tokens"
        )
        if verdict.least_utilization and not verdict.sglang_version:
            text += f"; the least utilization that fits is {verdict.least_utilization:g}"
        yield from wrapped("KV cache", text, width)
        if (
            verdict.starts
            and verdict.capacity
            and verdict.settings
            and (held := _capacity(verdict.capacity, verdict.settings))
        ):
            yield from wrapped("Serves", held, width)
    if window := verdict.fraction_window:
        text = f"--mem-fraction-static fits from {window[0]:g} to {window[1]:g}"
        yield from wrapped("Window", text, width)
    if verdict.fixes or verdict.advice or verdict.notes:
        yield Text()
    yield from fix_lines(verdict.fixes, width, verbose)
    for advice in verdict.advice:
        yield from wrapped("Advice", advice, width)
    yield from note_lines(verdict.notes, width)
