"""Each refusal, with the nearest launch that vLLM accepts where a release or a flag lifts it."""

import re

import pytest
from support import (
    COMPRESSED,
    GEMMA,
    GPT_OSS,
    HYBRID,
    MAMBA,
    MLA,
    MOE,
    MTP,
    QWEN,
    SPARSE,
    check,
    connector,
    draft,
    overrides,
)

from vramfit.engines.vllm.config.refusals import RULES

SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
NIXL = connector("NixlConnector")


def quantized(method, **fields):
    return overrides(quantization_config={"quant_method": method, **fields})


def tensors(weights, activations=None, **fields):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return quantized("compressed-tensors", config_groups={"a": group}, **fields)


INT4 = {"num_bits": 4, "type": "int", "group_size": 128}
REFUSED = [
    (QWEN, "--enable-auto-tool-choice", {}, "needs --tool-call-parser"),
    (QWEN, "--fail-on-environ-validation", {"env": {"VLLM_USE_V1": "1"}}, "refuses VLLM_USE_V1"),
    (QWEN, "-tp 2 --nnodes 3", {}, "--nnodes 3 does not divide"),
    (QWEN, "-dp 2 --data-parallel-rank 0", {}, "no external data parallelism"),
    (QWEN, "--attention-backend FLASHINFER -ac.backend FLASHINFER", {}, "backend is named both"),
    (
        QWEN,
        "--cudagraph-capture-sizes 1 -cc.cudagraph_capture_sizes [1]",
        {},
        "sizes are named both",
    ),
    (
        QWEN,
        "--max-cudagraph-capture-size 8 -cc.max_cudagraph_capture_size 8",
        {},
        "graph is named both",
    ),
    (QWEN, "--max-cudagraph-capture-size 8 --cudagraph-capture-sizes 1 2", {}, "not the largest"),
    (MOE, "-dp 2 --data-parallel-size-local 4", {}, "is more than --data-parallel-size"),
    (MOE, "-tp 2 --enable-eplb", {}, "needs --enable-expert-parallel"),
    (MOE, "-ep --enable-eplb", {}, "more than one rank"),
    (MOE, "-tp 4 -ep --eplb-config.num_redundant_experts 4", {}, "need --enable-eplb"),
    (MOE, "-tp 4 -ep --enable-eplb --eplb-config.num_redundant_experts 1", {}, "divide the 128"),
    (QWEN, "-ep", {}, "needs a model with experts"),
    (COMPRESSED, "-tp 4 -pp 2", {"vllm": "0.20.2"}, "no pipeline parallelism"),
    (MOE, "-dp 2 -ep --enable-dbo", {}, "needs a DeepEP"),
    (MOE, "-dp 2 -ep -pp 2 --enable-dbo --all2all-backend nixl_ep", {}, "does not run with LoRA"),
    (QWEN, "--enable-batch-sharded-sampling", {}, "needs TP above 1"),
    ("moonshotai/Kimi-Linear-48B-A3B-Instruct", "-tp 2 --enable-lora", {}, "no LoRA"),
    (QWEN, "--enable-lora --max-loras 4 --max-cpu-loras 2", {}, "--max-cpu-loras is less"),
    (MOE, "--enable-lora --max-expert-lora-rank 32", {}, "--max-expert-lora-rank is more"),
    (QWEN, "--offload-group-size 2 --offload-num-in-group 3", {}, "--offload-num-in-group is"),
    (QWEN, "--offload-group-size 2 --offload-prefetch-step 0", {}, "at least 1"),
    (HYBRID, "--no-enable-prefix-caching --mamba-block-size 64", {}, "needs prefix caching"),
    (HYBRID, "--mamba-ssm-cache-dtype fp8", {}, "needs --use-replayssm"),
    # Connectors
    (QWEN, "--kv-transfer-config.kv_connector NixlConnector", {}, "needs a kv_role"),
    (QWEN, connector("P2pNcclConnector"), {}, "no KV connector P2pNcclConnector"),
    (QWEN, NIXL, {"env": SEGMENTS}, "expandable_segments"),
    (QWEN, "--kv-offloading-size 8", {"env": SEGMENTS}, "expandable_segments"),
    (
        QWEN,
        f"{connector('LMCacheConnectorV1')} --no-disable-hybrid-kv-cache-manager",
        {},
        "does not work with the hybrid",
    ),
    (HYBRID, connector("LMCacheConnectorV1"), {}, "needs the hybrid KV cache manager"),
    (QWEN, "--enable-extensible-kv-cache --kv-cache-memory-bytes 9G", {}, "cannot be combined"),
    # Attention
    (QWEN, "--attention-backend TORCH_SDPA", {}, "serves no decoder"),
    (QWEN, "--attention-backend FLASHMLA", {}, "FLASHMLA is for MLA"),
    (MLA, "--attention-backend FLASH_ATTN", {}, "this model has MLA"),
    (MLA, "--attention-backend FLASHINFER_MLA", {}, "does not run here"),
    (QWEN, "--attention-backend FLASH_ATTN", {"gpu": "t4"}, "does not run here"),
    (QWEN, "--attention-backend FLASHINFER", {"gpu": "t4"}, "needs sm_80"),
    (QWEN, "--attention-backend FLASH_ATTN --dtype float32", {}, "does not take the dtype"),
    (QWEN, "--attention-backend FLEX_ATTENTION --kv-cache-dtype fp8", {}, "KV cache of fp8"),
    (QWEN, "--attention-backend FLASH_ATTN --kv-cache-dtype fp8", {"gpu": "l4"}, "needs sm_90"),
    (QWEN, "--attention-backend TRITON_ATTN --kv-cache-dtype fp8", {"gpu": "a10"}, "needs sm_89"),
    (QWEN, f"--attention-backend FLASH_ATTN {overrides(head_dim=100)}", {}, "no head of 100"),
    (QWEN, f"--attention-backend FLASHINFER {overrides(head_dim=96)}", {}, "no head of 96"),
    (GPT_OSS, "--attention-backend FLASH_ATTN", {"gpu": "l40s"}, "Sinks with FLASH_ATTN"),
    (GPT_OSS, "--attention-backend FLASHINFER", {"gpu": "l40s"}, "no sinks"),
    (GPT_OSS, "--kv-cache-dtype nvfp4", {}, "neither sinks"),
    (QWEN, "--kv-cache-dtype nvfp4", {"vllm": "0.31"}, "no NVFP4 KV cache for sm_90"),
    (QWEN, "--block-size 24", {}, "multiple of 16"),
    (MLA, "--kv-cache-dtype fp8_e5m2", {}, "No attention backend suits"),
    (SPARSE, "-tp 8", {"gpu": "a100-80gb"}, "Sparse attention needs sm_90"),
    (SPARSE, "-tp 8 --kv-cache-dtype fp8_e5m2", {}, "No sparse attention backend"),
    (SPARSE, "-tp 8 -dcp 2", {"gpu": "rtx-pro-6000"}, "no DCP on sm_120"),
    (MLA, "-tp 2 -dcp 2 --kv-cache-dtype fp8", {"vllm": "0.24"}, "for an FP8 MLA cache"),
    (MOE, "-tp 8 -dcp 2 --attention-backend TRITON_ATTN", {}, "no decode context parallelism"),
    (MLA, "-tp 2 -dcp 2 --cp-kv-cache-interleave-size 48", {}, "must divide the block"),
    (COMPRESSED, "-tp 4", {"vllm": "0.29"}, "needs --kv-cache-dtype fp8"),
    # Types
    (QWEN, "--dtype bfloat16", {"gpu": "t4"}, "BF16 needs sm_80"),
    (GEMMA, "--dtype half", {}, "refuses FP16"),
    (QWEN, "--kv-cache-dtype float16", {}, "does not go with the dtype"),
    (GPT_OSS, "", {"gpu": "t4"}, "MXFP4 weights need sm_80"),
    (GPT_OSS, "--dtype half", {}, "cannot run with the dtype"),
    (QWEN, "-q awq", {}, "needs a checkpoint that is stored that way"),
    (QWEN, "-q fp8_per_tensor", {"vllm": "0.19"}, "has no --quantization fp8_per_tensor"),
    ("Qwen/Qwen3-8B-FP8", "-q mxfp4", {}, "does not match"),
    (QWEN, quantized("gptq", bits=4, group_size=128, desc_act=True), {}, "activation order"),
    (QWEN, tensors(INT4 | {"actorder": "group"}), {}, "activation order"),
    (QWEN, tensors(INT4, sparsity_config={"sparsity_structure": "2:4"}), {}, "2:4 sparsity"),
    (QWEN, tensors(INT4, {"type": "float"}), {"gpu": "rtx-5090"}, "FP8 activations"),
    (QWEN, quantized("modelopt", quant_algo="W4A8_NVFP4_FP8"), {}, "FP8 activations"),
    (QWEN, quantized("gptq", bits=3, group_size=128), {}, "2 or 3 bits"),
    (QWEN, quantized("gptq", bits=4, group_size=128, sym=False), {}, "zero points"),
    (QWEN, quantized("awq", bits=8, group_size=128), {}, "AWQ of 8 bits"),
    (QWEN, quantized("bitsandbytes", load_in_8bit=True), {}, "bitsandbytes"),
    (QWEN, quantized("fbgemm_fp8"), {}, "--allow-deprecated-quantization"),
    (MOE, "--moe-backend deep_gemm", {}, "takes no 16-bit experts"),
    (MOE, "--moe-backend flashinfer_trtllm", {}, "cannot run"),
    # Shapes
    (QWEN, "-tp 3", {}, "32 attention heads"),
    (QWEN, f"-tp 4 {overrides(num_attention_heads=24, num_key_value_heads=6)}", {}, "6 KV heads"),
    (QWEN, f"-tp 8 {overrides(intermediate_size=12290)}", {}, "MLP width"),
    ("Qwen/Qwen3-30B-A3B-GPTQ-Int4", "-tp 4 -dp 4", {}, "no INT4 group"),
    (MOE, "-dp 5", {}, "expert width of 768"),
    ("Qwen/Qwen3-30B-A3B-FP8", "-tp 4", {"gpu": "a100-80gb"}, "quantization block"),
    (
        "Qwen/Qwen2.5-7B-Instruct-AWQ",
        "-tp 4 " + overrides(intermediate_size=18560),
        {},
        "quantization block",
    ),
    (COMPRESSED, "-tp 16", {}, "8 output groups"),
    (MAMBA, "-tp 16", {}, "recurrent groups"),
    (MAMBA, f"-tp 8 {overrides(mamba_num_heads=60)}", {}, "recurrent heads"),
    (QWEN, "-tp 2 -dcp 4", {}, "must divide the TP size"),
    (QWEN, "-tp 8 -dcp 2", {}, "can be at most 1"),
    (
        QWEN,
        f"-tp 12 -dcp 2 {overrides(num_attention_heads=36, num_key_value_heads=4)}",
        {},
        "9 query heads",
    ),
    (GPT_OSS, "-tp 16 -dcp 2", {}, "sliding or chunked"),
    ("google/gemma-4-E2B-it", "-pp 2", {}, "share a KV cache"),
    (QWEN, "-pp 37", {}, "cannot fill"),
    (QWEN, "-pp 2", {"env": {"VLLM_PP_LAYER_PARTITION": "1,2"}}, "must split 36 layers"),
    (QWEN, overrides(architectures=["Phi3SmallForCausalLM"]), {}, "no longer runs"),
    ("moonshotai/Kimi-K3", "-tp 8", {"vllm": "0.26"}, "from 0.27 on"),
    # Batches and drafts
    (QWEN, "--max-model-len 40961", {}, "40,960 positions"),
    (
        QWEN,
        "--no-enable-chunked-prefill --max-num-batched-tokens 4096",
        {},
        "cannot hold a request",
    ),
    (QWEN, "--max-num-batched-tokens 8 --max-num-seqs 9", {}, "less than --max-num-seqs"),
    (GEMMA, "--max-num-batched-tokens 128", {}, "one multimodal item"),
    (HYBRID, "--disable-chunked-mm-input", {}, "cannot hold one item"),
    (HYBRID, "--enable-prefix-caching --max-num-batched-tokens 256", {"vllm": "0.26"}, "one block"),
    (QWEN, "--long-prefill-token-threshold 50000", {}, "more than the context"),
    (QWEN, MTP, {}, "has no layers for"),
    (QWEN, "-sc.method eagle3 -sc.num_speculative_tokens 1", {}, "needs a draft model"),
    (QWEN, "-sc.method ngram", {}, "needs num_speculative_tokens"),
    (SPARSE, f"-tp 8 -pp 2 {MTP}", {"vllm": "0.29"}, "cannot run under PP"),
    (QWEN, draft("meta-llama/Llama-3.2-3B-Instruct"), {}, "vocabulary has 128,256"),
    (
        QWEN,
        "-tp 4 " + draft("Qwen/Qwen3-0.6B", draft_tensor_parallel_size=2),
        {},
        "1 or the target's",
    ),
]


@pytest.mark.parametrize(
    ("model", "args", "options", "message"), REFUSED, ids=[r[3] for r in REFUSED]
)
def test_refused(model, args, options, message):
    verdict = check(model, args, **options)
    assert message in verdict.problem.message
    assert (verdict.verdict, verdict.problem.phase) == ("fails", "config")


def test_each_rule_has_a_case_above():
    messages = [
        check(model, args, **options).problem.message for model, args, options, _ in REFUSED
    ]
    for rule in RULES:
        longest = max(re.split(r"\{.*?\}", rule.message), key=len)
        assert any(longest in message for message in messages), rule.message


@pytest.mark.parametrize(
    ("model", "args", "options"),
    [
        (QWEN, f"{NIXL} --enable-cumem-allocator", {"env": SEGMENTS}),
        (QWEN, NIXL, {"env": SEGMENTS, "vllm": "0.20"}),
        (QWEN, quantized("gptq", bits=4, group_size=-1, desc_act=True), {}),
        (QWEN, f"{quantized('fbgemm_fp8')} --allow-deprecated-quantization", {}),
        (MOE, "-tp 2 -dp 3 -ep --enable-eplb", {}),
        (MOE, "--moe-backend marlin", {}),
        ("nvidia/Llama-3.1-70B-Instruct-FP8", "-tp 2 -q fp4", {}),
        ("XiaomiMiMo/MiMo-V2-Flash", f"-tp 4 {MTP}", {"gpu": "h200"}),
    ],
)
def test_accepted(model, args, options):
    assert check(model, args, **options).kv_cache
