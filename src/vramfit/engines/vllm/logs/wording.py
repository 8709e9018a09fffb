"""What a log says by itself, and the usual advice that does not apply to it."""

from collections.abc import Iterator, Sequence

from vramfit.engines.vllm.logs.facts import Facts, Run
from vramfit.result import Observed, Problem
from vramfit.units import GIB, gib

_OUT_OF_MEMORY = {
    "load": "while loading the weights",
    "draft_load": "while loading the draft beside the target",
    "profile": "in the profile run, before any KV cache existed",
    "warmup": "in warm-up, beside the full KV cache",
    "fails": "in a phase that this part of the log does not show",
}


def _kv_cause(observed: Observed, run: Facts) -> str:
    pool, most = observed.kv_available_gib, ""
    if pool is None:
        pool, most = observed.provisional_kv_gib, "at most "
    if observed.kv_needed_gib is not None:
        return (
            f"One request of {run.length:,} tokens needs {observed.kv_needed_gib:.2f} GiB of KV "
            f"cache, and {most}{pool:.2f} GiB was left."
        )
    left = "" if pool is None else f" ({pool:.2f} GiB)"
    if run.length:
        return f"The KV cache{left} cannot hold one request of {run.length:,} tokens."
    return f"The weights and the profile run's peak left no memory for the KV cache{left}."


def _allocation(run: Facts) -> str:
    if not run.tried_bytes:
        return ""
    if run.left_bytes is None:
        return f": it asked for {gib(run.tried_bytes)} more"
    return f": it asked for {gib(run.tried_bytes)} more, with {gib(run.left_bytes)} free"


def _oom_cause(outcome: str, run: Facts) -> str:
    text = f"The GPU ran out of memory {_OUT_OF_MEMORY[outcome]}"
    if run.loader and outcome in ("load", "draft_load"):
        text += f", in the {run.loader} loader"
    text += f"{_allocation(run)}."
    if outcome == "warmup" and run.cudagraph_estimate_gib:
        text += f" vLLM had estimated {run.cudagraph_estimate_gib:.2f} GiB for CUDA graphs."
    return text


def _serving_cause(run: Facts) -> str:
    text = f"The server started, and ran out of memory under load{_allocation(run)}."
    if not run.tried_bytes:
        return f"{text} The log does not say by how much."
    # An allocation may fail beside more free memory than it asks for, if that is in pieces.
    headroom_bytes = run.tried_bytes
    if (run.left_bytes or 0) < run.tried_bytes:
        headroom_bytes -= run.left_bytes or 0
    return (
        f"{text} At least {gib(max(headroom_bytes, GIB / 100))} more headroom would have saved it."
    )


def _figures(observed: Observed) -> list[str]:
    """What a sentence on this failure must quote."""
    figures = {
        "kv_cache": (observed.kv_needed_gib, observed.kv_available_gib),
        "free_memory": (observed.free_at_start_gib,),
    }
    quoted = [
        f"{abs(size):.2f} GiB" for size in figures.get(observed.outcome, ()) if size is not None
    ]
    if observed.mamba_blocks is not None:
        quoted.append(f"has {observed.mamba_blocks:,}.")
    return quoted


def _format_other_error(run: Run) -> str:
    if run.facts.engine_failed and run.facts.config is None and not run.lifecycle.has_root_cause:
        return "The engine failed, and its own error is further up than this part of the log."
    return run.lifecycle.format_failure("vLLM", run.has_started)


def cause(observed: Observed, run: Run, predicted: Problem | None) -> str:
    if observed.outcome == "other_error":
        return _format_other_error(run)
    logged = _logged_cause(observed, run.facts)
    if predicted is None:
        return logged
    if observed.outcome == "fails":
        return f"{logged} By the prediction, it is {predicted.phase}. {predicted.message}"
    if observed.outcome in _OUT_OF_MEMORY:
        return f"{logged} {predicted.message}"
    if all(figure in predicted.message for figure in _figures(observed)):
        return predicted.message
    return logged


def notes(run: Run, rank_words: Sequence[str], flags: Sequence[str]) -> Iterator[str]:
    if run.is_restarted:
        yield "The log ends in the middle of a restart, so the run before that is explained."
    if rank_words and " ".join(rank_words) in " ".join(flags):
        yield f"The workers' prefixes show at least {' '.join(rank_words)}."


def _logged_cause(observed: Observed, run: Facts) -> str:
    outcome = observed.outcome
    if outcome == "serving":
        return _serving_cause(run)
    if outcome in _OUT_OF_MEMORY:
        return _oom_cause(outcome, run)
    if outcome == "kv_cache":
        return _kv_cause(observed, run)
    if outcome == "free_memory":
        return (
            f"Only {observed.free_at_start_gib:.2f} GiB of {run.total_gib:.2f} was free, less than "
            f"a utilization of {run.utilization:g} asks for."
        )
    if outcome == "mamba_cache":
        return (
            f"Each of {run.seqs} sequences needs a Mamba cache block, and the pool had "
            f"{observed.mamba_blocks}."
        )
    if outcome == "config":
        return f"vLLM refused its settings: {run.refused}."
    if run.engine_ready:
        return "The engine is initialized, but the log ends before the API server is ready."
    return "The log ends before the server either starts or fails."


def corrections(observed: Observed, run: Facts, flags: Sequence[str]) -> Iterator[str]:
    outcome = observed.outcome
    if (
        outcome in ("fails", "profile", "warmup", "serving")
        and "--no-enable-chunked-prefill" in flags
    ):
        yield (
            "Chunked prefill is off, so a whole prompt runs as one batch. "
            "--enable-chunked-prefill lowers that peak."
        )
    if outcome in ("load", "draft_load", "profile"):
        yield (
            "Lowering --gpu-memory-utilization does not help, whatever the error suggests: it "
            "limits only the KV cache, which comes later."
        )
    if outcome == "warmup":
        yield (
            "The KV cache took the room that warm-up needed, so raising --gpu-memory-utilization "
            "makes this worse."
        )
    if outcome == "kv_cache":
        yield (
            "Lowering --gpu-memory-utilization makes this worse, and fewer sequences do not "
            "change what one request needs."
        )
    if outcome == "free_memory":
        yield (
            "A smaller model or context does not help: this check comes before either is looked at."
        )
    if outcome == "mamba_cache":
        yield (
            "A shorter --max-model-len does not help: each sequence takes a block, whatever its "
            "length."
        )
    if (
        outcome not in ("starts", "serving")
        and observed.kv_available_gib is None
        and observed.provisional_kv_gib is not None
    ):
        yield (
            f"The {observed.provisional_kv_gib} GiB of KV cache in the log, and any limit drawn "
            "from it, is provisional and too high: graphs and warm-up come out of it."
        )
    if outcome == "serving":
        yield (
            "Startup does not measure the peak of real traffic, such as prompt logprobs or large "
            "images. A smaller KV cache leaves it room, and a larger one makes this worse."
        )
    if run.loader == "instanttensor" and outcome in ("load", "draft_load"):
        yield (
            "InstantTensor's staging buffer has a floor that INSTANTTENSOR_MAX_FREE_MEM_USAGE does "
            "not lower. If it fails on a draft, after the target has loaded, set "
            '"draft_load_config": {"load_format": "safetensors"} in --speculative-config.'
        )
