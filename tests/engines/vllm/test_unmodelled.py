"""Each cause of `unknown` is named."""

import pytest
from support import COMPRESSED, HYBRID, MOE, QWEN, SPARSE, check, connector, draft, overrides

NGRAM = "-sc.method ngram -sc.num_speculative_tokens 2"
UNKNOWN = [
    (QWEN, "--worker-cls my.Worker", {}, "--worker-cls"),
    (QWEN, "--linear-backend emulation", {}, "--linear-backend"),
    (QWEN, "-cc.max_prefill_cudagraph_capture_tokens 9", {}, "max_prefill_cudagraph"),
    (QWEN, "--model-loader-extra-config.novel 1", {}, "the key novel"),
    (HYBRID, "--media-io-kwargs.video.backend nvdec", {}, "the key backend"),
    (HYBRID, "--mm-processor-device cuda", {}, "--mm-processor-device"),
    (QWEN, "", {"env": {"VLLM_TEST_FORCE_LOAD_FORMAT": "x"}}, "VLLM_TEST_FORCE_LOAD_FORMAT"),
    (QWEN, "-tp 2", {"env": {"NCCL_BUFFSIZE": "99999999"}}, "NCCL_BUFFSIZE"),
    (QWEN, "", {"env": {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.5"}}, "fraction"),
    (QWEN, "", {"vllm": "0.40.0"}, "newer than 0.36"),
    (QWEN, "-tp 3 --from-the-future 1", {"vllm": "0.40.0"}, "--from-the-future"),
    (QWEN, overrides(architectures=["FooForCausalLM"]), {}, "does not register"),
    (QWEN, overrides(architectures=["LagunaForCausalLM"]), {"vllm": "0.19"}, "register before 0.2"),
    (
        QWEN,
        overrides(architectures=["FooForCausalLM"], model_type="foo"),
        {},
        "without its safetensors",
    ),
    (QWEN, "-q torchao", {}, "--quantization torchao"),
    ("Qwen/Qwen3-8B-FP8", "-q humming", {}, "--quantization humming"),
    ("nvidia/Qwen3.6-35B-A3B-NVFP4", "", {"vllm": "0.20"}, "W4A16_NVFP4"),
    (QWEN, "-pcp 2", {}, "--prefill-context-parallel-size"),
    (QWEN, "--cpu-offload-gb 1 --cpu-offload-params mlp", {}, "--cpu-offload-params"),
    (QWEN, "--model-impl terratorch", {}, "--model-impl"),
    (QWEN, "--load-format novel", {}, "--load-format novel"),
    (QWEN, "--kv-cache-dtype turboquant_k8v4", {}, "turboquant_k8v4"),
    (QWEN, "--attention-backend CUSTOM", {}, "attention backend CUSTOM"),
    (MOE, "--moe-backend emulation", {}, "MoE backend emulation"),
    (MOE, "-dp 2 -ep --all2all-backend deepep_v2", {}, "deepep_v2"),
    (COMPRESSED, "-tp 4 --block-size 128", {}, "other than 256"),
    (SPARSE, "-tp 8 -ac.indexer_kv_dtype bf16", {"gpu": "h200"}, "indexer cache of bf16"),
    (HYBRID, "--mamba-block-size 1024", {}, "--mamba-block-size"),
    (QWEN, connector("Mine", kv_connector_module_path="my"), {}, "KV connector Mine"),
    (
        QWEN,
        connector("LMCacheConnectorV1"),
        {"env": {"LMCACHE_CONFIG_FILE": "x"}},
        "LMCACHE_CONFIG",
    ),
    (QWEN, "-sc.method medusa -sc.num_speculative_tokens 1", {}, "method medusa"),
    (QWEN, f"{NGRAM} -sc.draft_load_config.load_format novel", {}, "draft's load format"),
    (QWEN, f"{NGRAM} -sc.kv_cache_dtype octave_k3v3", {}, "draft's KV dtype"),
    (QWEN, "-tp 2 " + draft("Qwen/Qwen3-0.6B", draft_tensor_parallel_size=1), {}, "fewer ranks"),
    # Parts of the model
    (QWEN, overrides(cross_attention_layers=[3]), {}, "cross-attention layers"),
    (QWEN, overrides(total_ut_steps=4), {}, "run more than once"),
    (QWEN, overrides(mamba_dt_rank=4), {}, "Mamba-1"),
    (QWEN, overrides(attn_type_list=[0]), {}, "lightning attention"),
    (QWEN, overrides(num_experts=8), {}, "experts whose width"),
    (QWEN, overrides(layer_types=["mamba"] * 36), {}, "kind of state"),
    (
        QWEN,
        overrides(block_configs=[{"ffn": {"replace_with_linear": True}}] * 36),
        {},
        "linear layers",
    ),
    (QWEN, overrides(model_type="zamba2"), {}, "shared between layers"),
    (QWEN, overrides(vision_config={"novel": 1}), {}, "image encoder"),
    (QWEN, overrides(quantization_config={"quant_method": "hqq"}), {}, "hqq"),
]


@pytest.mark.parametrize(("model", "args", "options", "name"), UNKNOWN, ids=[r[3] for r in UNKNOWN])
def test_unknown(model, args, options, name):
    verdict = check(model, args, **options)
    assert (verdict.verdict, verdict.kv_cache) == ("unknown", None)
    assert name in verdict.problem.message


@pytest.mark.parametrize(
    ("args", "env"),
    [
        ("--worker-cls auto --no-enable-elastic-ep --linear-backend marlin", {}),
        ("--mm-processor-device cuda --moe-backend emulation", {"NCCL_BUFFSIZE": "9"}),
        ("", {"VLLM_USE_HW_AGNOSTIC": "0", "VLLM_NOT_READ": "1", "VLLM_LOGGING_LEVEL": "DEBUG"}),
        (
            "--kv-events-config.endpoint tcp://*:1 --eplb-config.num_redundant_experts null",
            {},
        ),
    ],
)
def test_a_default_or_a_setting_without_effect_is_harmless(args, env):
    assert check(QWEN, args, env=env).kv_cache == check(QWEN).kv_cache


def test_a_launch_fails_only_if_the_unread_part_could_not_save_it():
    assert check(QWEN, "--logits-processors my.P", "t4").verdict == "fails"
    assert check(QWEN, "--logits-processors my.P -tp 3").verdict == "fails"
    assert check(QWEN, "--hf-config-path other", "t4").verdict == "unknown"
    assert check(QWEN, "--hf-config-path other -tp 3").verdict == "unknown"
