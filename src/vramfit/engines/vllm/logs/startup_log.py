"""What the last startup in a log shows: its outcome and its figures."""

from collections.abc import Iterable

from vramfit.engines.logs.signs import Event
from vramfit.engines.vllm.logs.facts import Facts, Run
from vramfit.result import Observed

_PROGRESS = {
    "weights_gib", "first_pool_gib", "final_pool_gib", "max_concurrency", "engine_ready", "serving",
}  # fmt: skip
_ENDINGS = {"refused", "free_memory", "kv_cache", "mamba_cache"}
_NOT_ONLY_VLLM = {
    "tried_bytes", "left_bytes", "total_gib", "serving", "in_load", "batch_tokens", "gpu_name",
    "platform", "loader",
}  # fmt: skip
_OF_THE_MACHINE = ("installed", "gpu_name", "platform")
_OF_A_LATER_CRASH = ("tried_bytes", "left_bytes", "total_gib")
# Ranks log these one each, and the worst rank decides. Of other facts, the first counts.
_LEAST = ("first_pool_gib", "final_pool_gib", "free_at_start_gib")
_MOST = ("weights_gib", "activation_gib", "cudagraph_gib")
_LAST = ("args", "config", "max_concurrency", "kv_tokens")


def _begins_another_run(run: Run, sentence: Facts) -> bool:
    facts, lifecycle = run.facts, run.lifecycle
    opens_server = sentence.banner is not None or sentence.args is not None
    opens_engine = sentence.version is not None and not sentence.dump
    if not (opens_server or opens_engine):
        return False
    if facts.stated() & (_PROGRESS | _ENDINGS) or lifecycle.is_gpu_oom or lifecycle.is_fatal:
        return True
    if facts.version is not None:
        return opens_server or lifecycle.has_failed
    return opens_server and lifecycle.has_failed and facts.args is not None


def _record_progress(run: Run, sentence: Facts) -> None:
    """Discard the errors that the startup survived."""
    facts = run.facts
    if not (sentence.stated() - facts.stated()) & _PROGRESS:
        return
    if sentence.engine_ready or sentence.serving:
        run.lifecycle.record_ready()
    elif not run.lifecycle.is_ready:
        run.lifecycle.record_progress()
    if not run.lifecycle.has_failed:
        facts.tried_bytes = facts.left_bytes = facts.loader = None
        facts.in_load = facts.in_profile = facts.in_warmup = facts.in_sampler = False


def _add(run: Facts, sentence: Facts) -> None:
    known, stated = run.stated(), sentence.stated()
    if "first_pool_gib" in stated - known:  # a capture before the cache is sized is only a trial
        run.cudagraph_gib = None
    if sentence.dump and run.config:
        stated.discard("config")
    if sentence.platform and run.platform == "cuda":  # which ROCm's device is called too
        run.platform = sentence.platform
    for name in stated:
        value = getattr(sentence, name)
        if name not in known or name in _LAST:
            setattr(run, name, value)
        elif name in _LEAST:
            setattr(run, name, min(getattr(run, name), value))
        elif name in _MOST:
            setattr(run, name, max(getattr(run, name), value))


def _add_after_start(run: Facts, sentence: Facts) -> None:
    """What follows a start is not part of it, but for the sizes of a failed allocation."""
    if sentence.tried_bytes is None:
        return
    for name in _OF_A_LATER_CRASH:
        if getattr(run, name) is None:
            setattr(run, name, getattr(sentence, name))


def _flags(run: Facts) -> str:
    """Their start, as the text runs on past their end."""
    return (run.args or "").partition("}")[0]


def last_run(entries: Iterable[Facts | Event]) -> Run:
    """Or the one before it, if a crash loop's log ends in the middle of the next try."""
    run = earlier = Run()
    for entry in entries:
        if isinstance(entry, Event):
            run.lifecycle.record_event(entry)
            continue
        if _begins_another_run(run, entry):
            earlier = run
            run = Run(Facts(**{name: getattr(earlier.facts, name) for name in _OF_THE_MACHINE}))
        if run.facts.serving:
            _add_after_start(run.facts, entry)
        else:
            _record_progress(run, entry)
            _add(run.facts, entry)
    is_retry = run.facts.args is None or _flags(run.facts) == _flags(earlier.facts)
    if (
        is_retry
        and _outcome(run) == "incomplete"
        and _outcome(earlier) not in ("incomplete", "starts")
    ):
        earlier.is_restarted = True
        return earlier
    return run


def comes_from_vllm(run: Facts) -> bool:
    return not run.stated() <= _NOT_ONLY_VLLM


def _oom_phase(run: Facts) -> str:
    has_cache = run.first_pool_gib is not None or run.in_warmup or run.engine_ready
    # One rank may finish loading while another one fails in it.
    has_loaded = run.weights_gib is not None and not run.in_load
    if run.in_profile or (has_loaded and not has_cache):
        return "profile"
    if has_cache or run.in_sampler:
        return "warmup"
    if run.in_load or run.loader or run.version is not None:
        return "draft_load" if run.drafting else "load"
    return "fails"


def _outcome(run: Run) -> str:
    facts, lifecycle = run.facts, run.lifecycle
    if run.has_started and lifecycle.is_gpu_oom:
        return "serving"
    if run.is_ready and not lifecycle.has_failed:
        return "starts"
    if facts.free_memory:
        return "free_memory"
    if facts.mamba_cache:
        return "mamba_cache"
    if facts.kv_cache:
        return "kv_cache"
    if lifecycle.is_gpu_oom:
        return _oom_phase(facts)
    if facts.refused and not facts.engine_ready:
        return "config"
    return "other_error" if lifecycle.has_failed else "incomplete"


def observe(run: Run, could_be_extensible: bool) -> Observed:
    facts = run.facts
    early_gib = facts.error_pool_gib if facts.first_pool_gib is None else facts.first_pool_gib
    available_gib, provisional_gib = early_gib, None
    says_extensible = facts.extensible or facts.final_pool_gib is not None
    if says_extensible or (could_be_extensible and not facts.classic):
        available_gib, provisional_gib = facts.final_pool_gib, early_gib
        if available_gib is None and facts.after_warmup:
            available_gib = facts.error_pool_gib
    return Observed(
        outcome=_outcome(run),
        weights_gib=facts.weights_gib,
        kv_available_gib=available_gib,
        provisional_kv_gib=provisional_gib,
        kv_needed_gib=facts.kv_needed_gib,
        kv_tokens=facts.kv_tokens,
        max_concurrency=facts.max_concurrency,
        estimated_max_model_len=facts.estimated_max_model_len,
        activation_gib=facts.activation_gib,
        cudagraph_gib=facts.cudagraph_gib,
        cudagraph_estimate_gib=facts.cudagraph_estimate_gib,
        free_at_start_gib=facts.free_at_start_gib,
        attention_block_size=facts.attention_block_size,
        mamba_blocks=facts.mamba_blocks,
    )
