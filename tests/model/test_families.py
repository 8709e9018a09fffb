"""Parts that few families have. vLLM's own figures for them are in arithmetic.jsonl."""

import json

import pytest
from support import check, config_of, item, weights, write_config

from vramfit.units import GIB

M3 = "nvidia/MiniMax-M3-NVFP4"
ENGRAM = "deepseek-ai/DeepSeek-V4.1-Flash"


@pytest.mark.parametrize(("indexer", "key_bytes"), [("auto", 256), ("fp8", 128), ("nvfp4", 72)])
def test_block_sparse_layers_keep_a_key_on_every_rank(indexer, key_bytes):
    verdict = check(M3, f"-tp 4 -ac.indexer_kv_dtype {indexer} --language-model-only", "b200")
    assert verdict.kv_cache.bytes_per_block == 128 * (60 * 2 * 128 * 2 + 57 * key_bytes)


@pytest.mark.parametrize(("flags", "vllm"), [("--block-size 64", "0.36"), ("", "0.26")])
def test_block_sparse_attention_needs_its_own_block(flags, vllm):
    verdict = check(M3, f"-tp 4 --language-model-only {flags}", "b200", vllm=vllm)
    assert verdict.problem.message == "Block-sparse attention needs --block-size 128."


def test_an_engrams_tables_are_the_hosts_unless_asked():
    flags = "-tp 8 --language-model-only --engram-config.cpu_offload"
    on_host, on_gpu = (weights(check(ENGRAM, f"{flags} {x}", "h200")) for x in ("true", "false"))
    assert on_gpu - on_host == pytest.approx((384006168 + 384016682) * (256 + 8) / 8, rel=1e-3)


def test_an_engram_pool_is_unknown():
    verdict = check(ENGRAM, "-tp 8 --engram-config.embedding_across_dp true", "h200")
    assert verdict.verdict == "unknown"


@pytest.mark.parametrize(
    ("model", "flags", "billions"),
    [
        ("meta-models/Muse-Spark-Open-816B-A42B", "--language-model-only", 816),
        ("google/gemma-3n-E2B-it", "", 5.44),
        ("google/gemma-3n-E4B-it", "", 7.85),
    ],
)
def test_weights_match_the_stated_parameters(model, flags, billions):
    assert weights(check(model, flags, "b200")) == pytest.approx(2e9 * billions, rel=0.03)


def test_a_bidirectional_decoder_has_no_cache():
    assert check("google/embeddinggemma-300m").kv_cache.needed_bytes == 0


def test_a_resampler_takes_every_patch_of_a_batch():
    """MiniCPM-o 2.6, which has the same tower and a wider model, peaks at 5.9 GiB."""
    assert 4 * GIB < item(check("openbmb/MiniCPM-V-4"), "activations") < 7 * GIB


def test_pixel_limits_in_processor_config_come_first(tmp_path):
    def activations(name, files):
        folder = write_config(tmp_path / name, config_of("Qwen/Qwen2.5-VL-7B-Instruct"))
        for file, fields in files.items():
            (folder / file).write_text(json.dumps(fields))
        return item(check(folder, "--max-num-seqs 8"), "activations")

    small, large = {"max_pixels": 200704}, {"max_pixels": 12845056}
    own = activations("own", {"preprocessor_config.json": small})
    both = {"preprocessor_config.json": large, "processor_config.json": {"image_processor": small}}
    assert activations("nested", both) == own < activations("usual", {})
