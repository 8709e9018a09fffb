"""What changed between vLLM's releases. Nothing else compares versions.

Each row gives its values by first release, its place in vLLM's source, and its meaning.
scripts/vllm_tables checks that each place exists.
"""

from enum import Enum, StrEnum, auto
from functools import cache

from vramfit.engines.behaviour import Behaviour, before, since
from vramfit.errors import InputError
from vramfit.version import Version, is_in, parse_version

OLDEST = parse_version("0.19.0")
NEWEST = parse_version("0.36.0")
Names = tuple[str, ...]
_QWEN3 = ("Qwen3ForCausalLM",)
_LLAMAS = (*_QWEN3, "LlamaForCausalLM", "MistralForCausalLM")
_SMALL_MOES = (*_LLAMAS, "DeepseekV2ForCausalLM", "Qwen2MoeForCausalLM", "GraniteMoeForCausalLM")


class Sizing(StrEnum):
    SUMMED = auto()  # the weights, the profile's peak, and growth outside torch
    MEASURED = auto()  # the drop in free memory, and the profile's peak
    EXTENSIBLE = auto()  # what is left after warm-up


class Packing(Enum):
    TUPLES = auto()  # each size of page as often as the commonest
    SLOTS = auto()  # each size of page as often as any group needs it
    TIGHT = auto()  # the bytes of the widest group


class Ring(Enum):
    WHOLE = auto()  # every row that the ranks could route to one of them
    BUDGETED = auto()  # no more than DeepGEMM's Python allows
    COMPILED = auto()  # a part of that, chosen in compiled code


class Release:
    def __init__(self, version: Version, stands_in: bool = False) -> None:
        self.version = version
        self.stands_in = stands_in  # for a release that is newer than any that was read

    def is_in(self, spans: str) -> bool:
        return is_in(self.version, spans)

    # fmt: off
    # Flags
    inverse_flag_names = since("0.33", "utils.argparse_utils:FlexibleArgumentParser",
        "`--disable-x` stands for `--no-enable-x`, and the reverse.")
    config_false_means_no = since("0.28", "utils.argparse_utils:load_config_file",
        "`false` in a config file gives `--no-flag`. Earlier it is dropped.")

    json_takes_suffixes = since("0.20", "engine.arg_utils:_expand_json_human_readable_numbers",
        "A number in a JSON flag may be written as `1k`.")

    # Refusals
    float_kv_must_match = since("0.33", "config.vllm:_reject_mismatched_float_kv_cache",
        "A 16-bit KV dtype must be the model's.")
    connector_refuses_segments = since("0.21", "config.vllm:_verify_kv_transfer_compat",
        "A KV connector does not run with torch's expandable segments.")
    sleep_mode_uses_cumem = since("0.22", "config.model:enable_cumem_allocator",
        "The cumem allocator, which sleep mode turns on, lifts that refusal.")
    external_dp_needs_experts = since("0.21", "engine.arg_utils:data_parallel_external_lb",
        "A dense model takes no `--data-parallel-rank`.")
    evens_out_experts = since("0.35", "config.model:get_min_num_redundant_experts",
        "By default, EPLB adds the redundant experts that make the ranks equal.")
    act_order = before("0.30", "model_executor.layers.quantization.utils.gptq_utils:desc_act",
        "Groups may be ordered by activation.")
    plain_gptq = before("0.22", "model_executor.layers.quantization.gptq:GPTQConfig",
        "There is a kernel for GPTQ of 2 or 3 bits or with zero points.")
    weight_only_nvfp4 = since("0.21", "model_executor.layers.quantization.modelopt:W4A16_NVFP4",
        "ModelOpt's NVFP4 with 16-bit activations is known. Earlier, such layers are built plain.")
    sparse_2_of_4 = before("0.22",
        "model_executor.layers.quantization.compressed_tensors.schemes:CompressedTensors24",
        "2:4 sparsity loads.")
    draft_limits_length = since("0.33", "config.vllm:_limit_max_model_len_to_draft",
        "The context is cut to the draft's.")

    # Sizing
    classic_sizing = Behaviour(Sizing.SUMMED, {"0.27": Sizing.MEASURED},
        "utils.mem_utils:memory_profiling",
        "How the pool is sized without the extensible cache.")
    extensible = since("0.34", "config.vllm:_resolve_extensible_kv_cache",
        "The cache grows into what is left after warm-up.")
    utilization = Behaviour(0.90, {"0.20": 0.92}, "config.cache:gpu_memory_utilization",
        "The default, without the extensible cache.")
    subtracts_graphs = since("0.20", "envs:VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS",
        "An estimate of the graphs comes off the pool.")
    v2_estimates_graphs = since("0.29", "v1.worker.gpu.cudagraph_utils:profile_cudagraph_memory",
        "The V2 runner makes that estimate too.")
    graph_profile_follows_seqs = since("0.26",
        "v1.worker.gpu_model_runner:_init_minimal_kv_cache_for_profiling",
        "The estimate's temporary cache has no more blocks than sequences.")
    reserves_null_block = since("0.29", "v1.core.kv_cache_utils:get_kv_cache_configs",
        "The one-request check leaves block 0 out.")
    override_precedes_check = since("0.20.1", "v1.core.kv_cache_utils:get_kv_cache_configs",
        "The one-request check sees `--num-gpu-blocks-override`, and not the profiled pool.")
    checks_mamba_blocks = since("0.20", "config.compilation:resolve_cudagraph_mode_and_sizes",
        "Full graphs need a state block for each sequence.")

    # Defaults
    large_gpu_batch = since("0.28", "engine.arg_utils:get_batch_defaults",
        "From 160 GiB, a batch has 16,384 tokens.")
    small_batch_on_unified = since("0.33", "engine.arg_utils:get_batch_defaults",
        "A card with unified memory gets the small batch.")
    batched_dp_tokens = Behaviour(0, {"0.20": 256},
        "config.scheduler:DEFAULT_MAX_NUM_BATCHED_TOKENS_FOR_BATCHED_DP",
        "The batch under a batched all-to-all, or 0 for the usual one.")
    batch_holds_one_item = since("0.22",
        "engine.arg_utils:_set_default_max_num_seqs_and_batched_tokens_args",
        "The default batch grows to hold an image that is attended as a whole.")
    yarn_scales_length = before("0.30", "config.model:_get_and_verify_max_len",
        "YaRN's factor multiplies the longest context.")
    block_size = Behaviour(16, {"0.34": 64}, "config.cache:DEFAULT_BLOCK_SIZE",
        "Tokens in a block, by default.")
    block_suits_every_backend = since("0.31", "platforms.interface:_find_non_ssm_backends",
        "The default block suits every layer's backend, and not only the first layer's.")
    one_sided_by_default = since("0.35", "config.parallel:_prefers_one_sided_all2all",
        "On data-centre Blackwell, expert parallelism prefers FlashInfer's one-sided all-to-all.")
    family_dcp_defaults = since("0.29", "config.parallel:set_dcp_defaults",
        "Under DCP, some families replicate the queries and combine by all-to-all.")
    hybrid_prefix_caching = since("0.28",
        "engine.arg_utils:_set_default_chunked_prefill_and_prefix_caching_args",
        "Recurrent models cache prefixes by default.")
    mamba_mode_all = before("0.28", "model_executor.models.config:MambaModelConfig",
        "Prefix caching keeps a Mamba-2 state for every block.")
    async_with_any_draft = since("0.34", "config.vllm:async_scheduling",
        "No speculative method turns asynchronous scheduling off.")
    draft_must_support_pipeline = before("0.30", "config.model:verify_with_parallel_config",
        "Under PP, an MTP draft's own class must support it.")

    # Runner
    v2_architectures = Behaviour[Names]((), {"0.22": _QWEN3, "0.23": _LLAMAS, "0.24": _SMALL_MOES},
        "config.vllm:DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES",
        "These get the V2 runner by default.")
    v2_quantized = since("0.24", "config.vllm:_is_default_v2_model_runner_model",
        "They get it when quantized too.")
    v2_dense = since("0.25", "config.vllm:_is_default_v2_model_runner_model",
        "So does every dense generator without recurrent layers.")
    v2_everything = since("0.29", "config.vllm:use_v2_model_runner",
        "So does every model.")
    v1_exists = before("0.34", "config.vllm:use_v2_model_runner",
        "There is a V1 runner to fall back on.")
    v2_offloads = since("0.28", "v1.worker.gpu.model_runner:set_offloader",
        "The V2 runner honours the offload flags.")
    v2_honours_draft_loader = since("0.30",
        "v1.worker.gpu.spec_decode.eagle.utils:draft_load_config",
        "It honours `draft_load_config`.")
    v2_profiles_full_sampler = since("0.33", "v1.worker.gpu.model_runner:_dummy_sampler_run",
        "Its profile samples at random, and not greedily.")

    # KV cache
    windows_hold_batches_in_flight = since("0.26", "config.vllm:max_in_flight_tokens",
        "A sliding window reserves every batch in flight, and not one.")
    hybrid_mla_alignment = Behaviour(64, {"0.20": 1, "0.27": 128},
        "platforms.interface:_align_hybrid_block_size",
        "What an MLA block beside recurrent layers is a multiple of.")
    pads_odd_pages = since("0.24", "v1.core.kv_cache_utils:unify_kv_cache_spec_page_size",
        "A page that does not divide the largest is padded, and not refused.")
    groups_by_block_table = since("0.29",
        "v1.core.kv_cache_utils:_get_kv_cache_groups_uniform_page_size",
        "Layers of unequal shape may share a group.")
    lone_window_draft_sizes_groups = before("0.35",
        "v1.core.kv_cache_planning:_get_kv_cache_groups_uniform_page_size",
        "A draft's few windowed layers can set the size of all groups.")
    compressed_packing = Behaviour(Packing.TUPLES, {"0.23": Packing.SLOTS, "0.27": Packing.TIGHT},
        "v1.core.kv_cache_utils:_get_kv_cache_config_deepseek_v4",
        "How compressed attention's unequal pages share a block.")
    concurrency_by_bytes = before("0.27",
        "v1.core.kv_cache_utils:get_max_concurrency_for_kv_cache_config",
        "The logged concurrency weighs such groups by their bytes.")
    checkpointed_states = Behaviour[Names](
        (), {
            "0.29": ("kda",),
            "0.32": ("kda", "mamba2"),
            "0.33": ("kda", "mamba2", "gdn"),
            "0.35": ("kda", "mamba2", "gdn", "conv"),
        },
        "v1.core.single_type_kv_cache_manager:num_prefill_checkpoint_blocks",
        "These keep one more block, for a prefill's checkpoint.")
    gdn_checkpoints_need_flashinfer = before("0.35",
        "v1.core.single_type_kv_cache_manager:num_prefill_checkpoint_blocks",
        "GDN keeps it only with FlashInfer's prefill.")
    kda_conv_grows = since("0.27", "model_executor.layers.mamba.mamba_utils:kda_state_shape",
        "KDA's convolution state has room for the draft's tokens.")
    sparse_layers_share_indexer = since("0.21", "model_executor.models.deepseek_v2:index_topk_freq",
        "A layer that reuses another's top-k has no indexer cache.")
    fp8_kv_family_default = since("0.32", "model_executor.models.config:GlmMoeDsaForCausalLM",
        "Some families default to an FP8 cache on sm_10x.")
    compressed_needs_fp8_flag = before("0.30", "models.deepseek_v4.attention:fp8_ds_mla",
        "Compressed attention refuses the KV dtype `auto`.")
    plain_fp8_sparse_on_hopper = since("0.30", "platforms.cuda:_get_backend_priorities",
        "On sm_90, a sparse backend takes `fp8_e4m3`.")
    wide_fp8_heads_use_fa4 = since("0.31",
        "v1.attention.backends.flash_attn:get_supported_kernel_block_sizes",
        "On sm_90, FP8 heads of 512 need blocks of 64.")
    nvfp4_kv_generations = Behaviour[tuple[int, ...]]((), {"0.20": (10,), "0.32": (8, 9, 10, 12)},
        "v1.attention.backends.flashinfer:supports_kv_cache_dtype",
        "The major capabilities that have an NVFP4 cache.")
    flashinfer_capability = Behaviour(75, {"0.24": 80},
        "v1.attention.backends.flashinfer:supports_compute_capability",
        "The oldest card that FlashInfer attention runs on.")
    flashinfer_head_dims = Behaviour[tuple[int, ...]]((64, 128, 256), {"0.22": (64, 128, 256, 512)},
        "v1.attention.backends.flashinfer:get_supported_head_sizes",
        "The heads that it takes.")
    flashinfer_sink_generations = Behaviour[tuple[int, ...]]((10,), {"0.30": (9, 10, 12)},
        "v1.attention.backends.flashinfer:supports_sink",
        "The major capabilities on which it takes attention sinks.")
    mla_dcp_with_fp8 = since("0.25", "model_executor.layers.attention.mla_attention:fp8_attention",
        "Decode context parallelism takes an FP8 MLA cache.")
    dcp_spans_kv_heads = since("0.36", "config.model:verify_with_parallel_config",
        "For gated attention, it may exceed the copies of a KV head.")
    chunked_draft_disables_hybrid = before("0.34",
        "config.vllm:need_disable_hybrid_kv_cache_manager",
        "Chunked attention with EAGLE or MTP turns the hybrid manager off.")
    connector_disables_hybrid = before("0.22", "config.vllm:need_disable_hybrid_kv_cache_manager",
        "So does any KV connector, and not only one that lacks support for it.")
    kv_events_disable_hybrid = before("0.20", "config.vllm:need_disable_hybrid_kv_cache_manager",
        "So does `--kv-events-config`.")
    aligned_block_must_fit_batch = before("0.27", "config.vllm:validate_block_size",
        "With prefix caching, a batch must hold one recurrent block.")

    # Weights
    splits_large_blocks = before("0.21", "v1.worker.gpu_worker:_scoped_allocator_max_split",
        "Torch reuses the rest of a large tensor's segment during the load.")
    marlin_pads = since("0.24",
        "model_executor.layers.quantization.utils.marlin_utils:marlin_padded_nk",
        "Marlin pads an expert's width to 64.")
    trtllm_mxfp4_multiple = Behaviour(256, {"0.27": 128},
        "model_executor.layers.fused_moe.oracle.mxfp4:"
        "mxfp4_round_up_hidden_size_and_intermediate_size",
        "What TRT-LLM pads an MXFP4 expert's width to.")
    triton_mxfp4_hidden_multiple = Behaviour(256, {"0.33": 1},
        "model_executor.layers.fused_moe.oracle.mxfp4:"
        "mxfp4_round_up_hidden_size_and_intermediate_size",
        "What Triton pads its input to.")
    refines_expert_blocks = since("0.29",
        "model_executor.layers.fused_moe.oracle.fp8:refine_fp8_moe_block_shape",
        "An FP8 expert's share need not be in whole blocks.")
    splits_engram_projection = since("0.31", "models.deepseek_v41.common.engram:Engram",
        "TP divides the projection of an engram's rows.")
    towers_on_every_stage = before("0.33", "model_executor.models.interfaces:_mark_tower_model",
        "Every pipeline stage builds the towers.")
    spare_embeddings = before("0.35", "model_executor.models.qwen3_moe:Qwen3MoeModel",
        "Some families build the embedding or the head on every stage.")
    always_adapts_vocabulary = before("0.35", "config.lora:enable_embedding_modules",
        "LoRA has slots on the embedding and the head without being asked.")
    towers_offload = since("0.29", "model_executor.offloader.uva:supports_tower_offload",
        "Towers can be offloaded.")
    interleaved_mrope_factor = Behaviour(4, {"0.32": 1},
        "model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding",
        "How much longer an interleaved multimodal rope table is.")
    always_keeps_mtp_streams = before("0.27", "models.deepseek_v4.nvidia.model:_mtp_hidden_buffer",
        "The residual streams are buffered for MTP even without a draft.")
    modelopt_fp8_capability = Behaviour(89, {"0.27": 80},
        "model_executor.layers.quantization.modelopt:ModelOptFp8Config",
        "The oldest card for ModelOpt's FP8.")
    modelopt_mixed_capability = Behaviour(89, {"0.24": 75},
        "model_executor.layers.quantization.modelopt:ModelOptMixedPrecisionConfig",
        "The same for its mixed precision.")
    mxfp8_capability = Behaviour(100, {"0.20": 80},
        "model_executor.layers.quantization.modelopt:ModelOptMxFp8Config",
        "The same for MXFP8.")
    bitsandbytes = before("0.28", "model_executor.layers.quantization:QuantizationMethods",
        "bitsandbytes is built in.")

    # Loading
    empties_cache_between_loads = since("0.32",
        "model_executor.model_loader.base_loader:load_model",
        "Torch's cache is emptied before the draft loads.")
    sleep_pool_strands_repacks = Behaviour(False, {"0.21": True, "0.22": False},
        "v1.worker.gpu_worker:_maybe_get_memory_pool_context",
        "Sleep mode's pool keeps the experts' old copies after repacking.")
    pipelined_fastsafetensors = since("0.24",
        "model_executor.model_loader.weight_utils:fastsafetensors_weights_iterator",
        "fastsafetensors holds a queue of shards, and not one.")
    runai_stages_alone = since("0.36",
        "model_executor.model_loader.runai_streamer_loader:RunaiModelStreamerLoader",
        "runai_streamer stages on the GPU at TP 1 too.")

    # Profile and graphs
    libraries_before_snapshot = since("0.33", "v1.worker.gpu_worker:init_device",
        "cuBLAS is set up before the snapshot, so it is not charged.")
    compile_copies_embedding = before("0.36", "config.compilation:benchmark_combo_kernel",
        "A cold compile benchmarks on a copy of the embedding.")
    profile_pins_segments = Behaviour(False, {"0.27": True, "0.31": False},
        "utils.mem_utils:memory_profiling",
        "A freed segment that a small tensor pins is charged twice: as consumed, and in the peak.")
    reserves_decode_logits = since("0.34",
        "model_executor.layers.sparse_attn_indexer:max_decode_tokens",
        "The sparse indexer's profile reserves logits for every decoding token.")
    verifies_in_chunks = since("0.27",
        "v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler",
        "The V2 runner casts a draft's logits to float32 1 GiB at a time.")
    transient_marlin_methods = Behaviour[Names](
        ("gptq", "awq", "compressed-tensors"), {
            "0.20": ("awq", "compressed-tensors"),
            "0.22": ("compressed-tensors",),
            "0.23": (),
        },
        "model_executor.layers.quantization.awq_marlin:fused_marlin_moe",
        "Their Marlin experts allocate for each call, and keep no workspace.")
    quantized_only_backends = Behaviour[Names](
        (), {"0.25": ("humming",), "0.33": ("humming", "marlin")},
        "model_executor.layers.fused_moe.oracle.unquantized:runner_backend",
        "Named for 16-bit experts, these MoE backends are passed over, and not refused.")
    flashinfer_moe_on_hopper = since("0.35",
        "model_executor.layers.fused_moe.oracle.unquantized:_get_priority_backends",
        "On sm_90, 16-bit experts prefer FlashInfer to Triton.")
    mla_workspace_floor = before("0.28",
        "model_executor.layers.attention.mla_attention:determine_chunked_prefill_workspace_size",
        "MLA's context workspace holds a block for each sequence.")
    indexer_workspace_shrinks = since("0.36",
        "v1.attention.backends.mla.indexer:get_max_prefill_buffer_size",
        "Past 262,144 tokens, the indexer's workspace grows more slowly.")
    keeps_block_scores = since("0.25", "models.minimax_m3.nvidia.indexer_msa:unified_scores_buffer",
        "On sm_10x, block-sparse attention keeps a batch's scores of every block.")
    flashinfer_workspace_scales = since("0.26",
        "v1.attention.backends.flashinfer:_get_workspace_buffer",
        "FlashInfer's attention workspace follows the batch.")
    blackwell_capture_tokens = Behaviour(512, {"0.28": 1024}, "config.vllm:_set_cudagraph_sizes",
        "The largest graph on sm_10x.")
    family_capture_tokens = before("0.34", "model_executor.models.config:GptOssForCausalLMConfig",
        "Some families capture up to 1,024 tokens on any card.")
    split_graph_grids = since("0.35", "config.compilation:prefill_cudagraph_capture_grid",
        "On sm_10x, prefill and decode have a grid of sizes each.")
    large_graphs = before("0.20", "v1.worker.gpu_model_runner:capture_model",
        "Each graph is larger. Logs show this, and the source does not say why.")

    # Links
    trtllm_all_reduce = before("0.25",
        "distributed.device_communicators.flashinfer_all_reduce:_resolve_fi_ar_backend",
        "FlashInfer's all-reduce is TRT-LLM's, which has three more buffers than MNNVL's.")
    flashinfer_all_reduce = since("0.29", "envs:VLLM_ALLREDUCE_USE_FLASHINFER",
        "FlashInfer's all-reduce is on by default, even where no norm is fused into it.")
    fuses_under_dp_or_pp = since("0.21", "config.vllm:enable_allreduce_rms_fusion",
        "The all-reduce is fused under DP and PP too.")
    batched_experts_in_chunks = before("0.20", "envs:VLLM_MOE_DP_CHUNK_SIZE",
        "Under a batched all-to-all, the experts take a batch in chunks.")
    mega_moe_ring = Behaviour(Ring.WHOLE, {"0.27": Ring.BUDGETED, "0.28": Ring.COMPILED},
        "models.deepseek_v4.nvidia.model:deep_gemm_mega_moe",
        "How many routed rows mega-MoE's buffer holds.")
    direct_dcp_buffers = since("0.29", "v1.attention.ops.dcp:get_dcp_workspace_max_num_tokens",
        "Under DCP, MLA keeps symmetric buffers for its queries, context and outputs.")
    pipeline_copy_engine = since("0.35", "distributed.pp_transport.copy_engine:CopyEngineTransport",
        "Over NVLink, each stage keeps a buffer to send a batch and one to receive it.")
    # fmt: on


@cache
def release_of(version: Version) -> Release:
    if (version.major, version.minor) > (NEWEST.major, NEWEST.minor):
        return Release(NEWEST, stands_in=True)
    return Release(version)


def supported_version(text: str) -> Version:
    try:
        version = parse_version(text)
    except ValueError:
        raise InputError(f"{text!r} is not a vLLM release.", f"Write it like {NEWEST}.") from None
    if version < OLDEST:
        raise InputError(
            f"vLLM {version} is older than {OLDEST.series}, the oldest release that vramfit "
            "models.",
            f"Pass --vllm with a release from {OLDEST.series} to {NEWEST.series}.",
        )
    return version
