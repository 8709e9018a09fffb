"""What changed between SGLang's releases. Nothing else compares versions."""

import json
from functools import cache
from typing import Any

from vramfit.engines.behaviour import Behaviour, before, since
from vramfit.engines.installation import find_installed_version
from vramfit.errors import InputError
from vramfit.files import package_data
from vramfit.version import Version, parse_version

KNOWN = (*(f"0.5.{patch}" for patch in range(9, 24)), "1.0.1")
OLDEST, NEWEST = parse_version(KNOWN[0]), parse_version(KNOWN[-1])
_MEMORY = "arg_groups.memory_hook"
_GRAPHS = "arg_groups.cuda_graph_hook"
_POOLS = "model_executor.pool_configurator"
_SIZING = "mem_cache.kv_cache_configurator"


@cache
def _rows(name: str) -> dict[str, list[list[Any]]]:
    rows: dict[str, list[list[Any]]] = json.loads(package_data(f"{name}.json", __package__))
    return rows


class Release:
    def __init__(self, version: Version) -> None:
        self.stands_in = version > NEWEST  # for a release that we have not read
        self.version = NEWEST if version.major else version

    def row(self, table: str, key: str) -> Any:
        """None if this release lacks it."""
        for first, last, value in _rows(table).get(key, ()):
            if parse_version(first) <= self.version <= parse_version(last):
                return value
        return None

    def keys(self, table: str, prefix: str = "") -> list[str]:
        named = (key for key in _rows(table) if key.startswith(prefix))
        return [key for key in named if self.row(table, key) is not None]

    def spans(self, table: str, key: str) -> str:
        """The releases that have it, in words."""
        runs = _rows(table).get(key)
        return f"{runs[0][0]} to {runs[-1][1]}" if runs else ""

    # Defaults
    small_card_chunk = Behaviour(2048, {"0.5.20": 4096}, _MEMORY, "The chunk from 20 to 35 GiB.")
    small_card_batches = Behaviour(
        (24, 80),
        {"0.5.20": (48, 160), "1.0": (128, 160)},
        _MEMORY,
        "The largest decode graph from 20 to 35 GiB, below TP 4 and from it.",
    )
    medium_card_batch = Behaviour(32, {"1.0": 128}, _MEMORY, "That from 35 to 60 GiB, below TP 4.")
    graphs_follow_requests = since("1.0", _MEMORY, "--max-running-requests sets the decode graphs.")
    prefill_graphs = Behaviour(
        "", {"0.5.10": "piecewise", "0.5.15": "breakable"}, _GRAPHS, "The default kind, if any."
    )
    latent_graph_tokens = Behaviour(2048, {"0.5.23": 8192}, _MEMORY, "MLA's largest prefill graph.")
    graphs_within_context = Behaviour(
        False, {"0.5.14": True, "0.5.17": False}, _MEMORY, "A given context caps prefill graphs."
    )
    breakable_takes_more = since(
        "0.5.17", _GRAPHS, "Prefill graphs work with DSA, DP attention, LoRA and DeepEP."
    )
    breakable_takes_latent = since("0.5.18", _GRAPHS, "They work with MLA and Mamba 2.")
    breakable_skips_kda = since("0.5.20", _GRAPHS, "They are off for KDA.")
    fraction_comes_last = since("1.0", _MEMORY, "The fraction follows the model's adjustments.")
    reserves_by_role = since(
        "0.5.15", _MEMORY, "Only the graphs in use are reserved for, and DeepEP's buffer is."
    )
    draft_reserve_mib = Behaviour(
        2048, {"0.5.10": 4096, "0.5.14": 0}, _MEMORY, "Kept back for an EAGLE or MTP draft."
    )

    odd_heads_on_fa4 = since(
        "1.0",
        "arg_groups.model_override_base",
        "On sm_10x, FA4 takes the heads that trtllm_mha lacks.",
    )

    reads_any_kv_scheme = since(
        "0.5.19",
        "layers.quantization.compressed_tensors",
        "Its FP8 KV scheme sets the KV dtype too.",
    )

    # Weights
    pads_fp8_experts = since(
        "1.0", "layers.quantization.fp8", "To whole blocks, in place of refusing."
    )
    budgets_draft = since("0.5.14", _POOLS, "The draft loads before sizing, and its KV is priced.")
    marlin_keeps_byte_scales = since(
        "0.5.16", "layers.quantization.mxfp4_marlin_moe", "Marlin builds FP4 scales as bytes."
    )
    mxfp4_width_on_sm10x = Behaviour(
        256, {"0.5.17": 128}, "layers.quantization.mxfp4", "What an expert's width is padded to."
    )
    mxfp4_runner_on_sm12x = Behaviour(
        "triton_kernel",
        {"0.5.14": "marlin", "0.5.17": "flashinfer_mxfp4"},
        "arg_groups.model_overrides.gpt_oss",
        "The default runner of MXFP4 experts there.",
    )
    builds_swizzled_scales = before(
        "0.5.13", "layers.quantization.modelopt_quant", "NVFP4 experts build their scales twice."
    )
    mxfp4_on_marlin = since(
        "1.0", "arg_groups.model_overrides.gpt_oss", "MXFP4 experts run on Marlin on Hopper."
    )

    # Pools
    media_reserve = since("0.5.18", _SIZING, "The encoder's cache comes out of the budget.")
    vision_reserve_on_hopper = since(
        "1.0", "arg_groups.model_overrides.qwen3_vl", "Qwen3-VL reserves 1 GiB on a large Hopper."
    )
    refuses_unbalanced = since(
        "0.5.18", "distributed.bootstrap", "A rank with a tenth less free memory aborts."
    )
    any_window_has_pool = since(
        "1.0", "configs.model_config:is_hybrid_swa_model", "Any mix of sliding and full layers."
    )
    caps_window_pool = since("0.5.14", _POOLS, "Without a radix cache, requests size that pool.")
    checks_window_pool = since("0.5.16", _POOLS, "That pool must exceed one window.")
    prices_packed_latent = since("0.5.17", _POOLS, "An FP8 DSA entry is priced as it is stored.")
    skips_shared_indexers = since("0.5.18", _POOLS, "A layer that reuses a top-k has no indexer.")
    compressed_states_by_request = since("0.5.15", _POOLS, "Ratio-128 states are per request.")
    compressed_ring_page = Behaviour(
        128, {"0.5.21": 256}, _POOLS, "The sliding tokens that share one ring of states."
    )
    pads_compressed_pages = since("0.5.23", _POOLS, "A compressed page is priced with its padding.")
    solves_draft_states = since("0.5.13", _SIZING, "State slots and draft states share a budget.")
    state_extra_buffer = since("0.5.14", _SIZING, "`extra_buffer` is the default strategy.")
    charges_spare_slot = since("0.5.17", _SIZING, "The spare state slot is charged, by stage.")
    records_draft_tokens = since("1.0", _SIZING, "GDN verifies from records, not whole states.")
    draft_needs_extra_buffer = before(
        "0.5.14", "server_args (0.5.12)", "With a radix cache, speculation needs that strategy."
    )


@cache
def release_of(version: Version) -> Release:
    return Release(version)


def supported_version(text: str | None) -> Version:
    """The release named, else the installed one, else the newest."""
    if text is None:
        text = find_installed_version("sglang") or str(NEWEST)
    try:
        version = parse_version(text)
    except ValueError:
        raise InputError(f"{text!r} is no SGLang release.", f"Write it as {NEWEST}.") from None
    if version < OLDEST:
        raise InputError(
            f"SGLang {version} is older than {OLDEST}, the oldest that vramfit models."
        )
    if not version.major and version > parse_version(KNOWN[-2]):
        raise InputError(f"SGLang has no release {version}.", f"{KNOWN[-2]} is followed by 1.0.")
    return version
