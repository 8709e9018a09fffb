"""Settings that vLLM refuses together, one rule a row, each with the place of its check."""

from collections.abc import Callable
from typing import NamedTuple

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.architectures import support_of
from vramfit.engines.vllm.flags.record import Case, Launch
from vramfit.model.record import Model

_OVERLAPPING_ALL2ALL = ("deepep_low_latency", "deepep_high_throughput", "nixl_ep", "mooncake_ep")


class Rule(NamedTuple):
    source: str
    applies: Callable[[Launch, Model], object]
    message: str  # formatted with `launch` and `model`
    topic: Topic = Topic.OTHER


def _expert_ranks(launch: Launch) -> int:
    return launch.parallelism.gpus // launch.pipeline_parallel_size


def redundant_experts(launch: Launch, model: Model) -> int:
    named = launch.eplb_config.num_redundant_experts
    if named is None and launch.enable_eplb and model.experts and launch.release.evens_out_experts:
        return -model.experts.count % _expert_ranks(launch)
    return named or 0


def _has_unequal_experts(launch: Launch, model: Model) -> bool:
    if not (launch.enable_eplb and model.experts):
        return False
    return (model.experts.count + redundant_experts(launch, model)) % _expert_ranks(launch) != 0


def _is_external_replica(launch: Launch) -> bool:
    return launch.data_parallel_external_lb or launch.data_parallel_rank is not None


def _has_stray_largest_graph(launch: Launch) -> bool:
    sizes = launch.cudagraph_capture_sizes or launch.compilation_config.cudagraph_capture_sizes
    named = (
        launch.max_cudagraph_capture_size or launch.compilation_config.max_cudagraph_capture_size
    )
    return bool(sizes and named and named != max(sizes) and not launch.enforce_eager)


# fmt: off
RULES = (
    Rule("entrypoints:validate_parsed_serve_args",
        lambda launch, _: launch.enable_auto_tool_choice and not launch.tool_call_parser,
        "--enable-auto-tool-choice needs --tool-call-parser."),
    Rule("envs:validate_environ",
        lambda launch, _: launch.fail_on_environ_validation and launch.env.unknown_names,
        "With --fail-on-environ-validation, vLLM refuses {launch.env.unknown_names[0]}, which it "
        "does not read."),
    Rule("engine.arg_utils:create_engine_config",
        lambda launch, _: launch.parallelism.gpus % launch.nnodes,
        "--nnodes {launch.nnodes} does not divide the {launch.parallelism.gpus} ranks."),
    Rule("engine.arg_utils:create_engine_config",
        lambda launch, model: launch.release.external_dp_needs_experts and not model.experts
        and launch.data_parallel_size > 1 and _is_external_replica(launch),
        "A model without experts takes no external data parallelism: launch separate servers."),
    Rule("engine.arg_utils:create_engine_config",
        lambda launch, _: launch.attention_backend and launch.attention_config.backend,
        "The attention backend is named both by its flag and in --attention-config."),
    Rule("engine.arg_utils:create_engine_config",
        lambda launch, _: launch.cudagraph_capture_sizes
        and launch.compilation_config.cudagraph_capture_sizes,
        "The graph sizes are named both by their flag and in --compilation-config."),
    Rule("engine.arg_utils:create_engine_config",
        lambda launch, _: launch.max_cudagraph_capture_size
        and launch.compilation_config.max_cudagraph_capture_size,
        "The largest graph is named both by its flag and in --compilation-config."),
    Rule("config.vllm:_set_cudagraph_sizes",
        lambda launch, _: _has_stray_largest_graph(launch),
        "The largest graph that is named is not the largest of the named sizes."),
    Rule("config.parallel:_validate_parallel_config",
        lambda launch, _: (launch.data_parallel_size_local or 0) > launch.data_parallel_size,
        "--data-parallel-size-local is more than --data-parallel-size."),
    Rule("config.parallel:_validate_parallel_config",
        lambda launch, _: launch.enable_eplb and not launch.enable_expert_parallel,
        "--enable-eplb needs --enable-expert-parallel."),
    Rule("config.parallel:_validate_parallel_config",
        lambda launch, _: launch.enable_eplb and _expert_ranks(launch) == 1,
        "--enable-eplb needs more than one rank.", Topic.PARALLEL),
    Rule("config.parallel:_validate_parallel_config",
        lambda launch, _: launch.eplb_config.num_redundant_experts and not launch.enable_eplb,
        "Redundant experts need --enable-eplb."),
    Rule("config.model:verify_eplb_config", _has_unequal_experts,
        "With EPLB, the ranks must divide the {model.experts.count} experts and the redundant "
        "ones.", Topic.PARALLEL),
    Rule("config.model:verify_with_parallel_config",
        lambda launch, model: launch.enable_expert_parallel and not model.experts,
        "--enable-expert-parallel needs a model with experts.", Topic.EXPERTS),
    Rule("config.model:verify_with_parallel_config",
        lambda launch, model: launch.pipeline_parallel_size > 1
        and support_of(model.architecture, launch.release).lacks_pipeline,
        "This release has no pipeline parallelism for a {model.architecture}.", Topic.PARALLEL),
    Rule("config.vllm:__post_init__",
        lambda launch, _: launch.enable_dbo and launch.all2all_backend not in _OVERLAPPING_ALL2ALL,
        "--enable-dbo needs a DeepEP, NIXL or Mooncake --all2all-backend."),
    Rule("config.vllm:_get_dbo_unsupported_features",
        lambda launch, model: launch.enable_dbo and not launch.release.v1_exists
        and (launch.enable_lora or launch.pipeline_parallel_size > 1 or model.states),
        "--enable-dbo does not run with LoRA, pipeline stages or recurrent layers."),
    Rule("config.vllm:_validate_batch_sharded_sampling",
        lambda launch, _: launch.enable_batch_sharded_sampling
        and (launch.tensor_parallel_size == 1 or launch.max_logprobs < 0),
        "--enable-batch-sharded-sampling needs TP above 1, and a limit on logprobs."),
    Rule("config.lora:verify_with_model_config",
        lambda launch, model: launch.enable_lora
        and support_of(model.architecture, launch.release).lacks_lora,
        "This release has no LoRA for a {model.architecture}."),
    Rule("config.lora:_validate_lora_config",
        lambda launch, _: launch.enable_lora
        and (launch.max_cpu_loras or launch.max_loras) < launch.max_loras,
        "--max-cpu-loras is less than --max-loras."),
    Rule("config.lora:_validate_lora_config",
        lambda launch, _: launch.enable_lora
        and (launch.max_expert_lora_rank or 0) > launch.max_lora_rank,
        "--max-expert-lora-rank is more than --max-lora-rank."),
    Rule("config.offload:validate_offload_config",
        lambda launch, _: 0 < launch.offload_group_size < launch.offload_num_in_group,
        "--offload-num-in-group is more than --offload-group-size."),
    Rule("config.offload:validate_offload_config",
        lambda launch, _: launch.offload_group_size and not launch.offload_prefetch_step,
        "--offload-prefetch-step must be at least 1."),
    Rule("config.vllm:validate_mamba_block_size",
        lambda launch, _: launch.mamba_block_size and launch.enable_prefix_caching is False,
        "--mamba-block-size needs prefix caching."),
    Rule("config.vllm:validate_mamba_ssm_cache_dtype",
        lambda launch, _: launch.mamba_ssm_cache_dtype in ("fp8", "int8"),
        "A recurrent state of {launch.mamba_ssm_cache_dtype} needs --use-replayssm."),
)
# fmt: on


def check_rules(case: Case) -> None:
    launch, model = case.launch, case.model
    for rule in RULES:
        if rule.applies(launch, model):
            raise Refusal(rule.topic, rule.message.format(launch=launch, model=model))
