import json
import math
import os

import pytest
from sparse_checkpoint import SNAPSHOTS, lay_out, snapshot_of, unfolded, write_folder, write_shard
from support import LLAMA, QWEN, config_of, item, weights, write_config

import vramfit
from vramfit import ModelError
from vramfit.checkpoint.folder import read_folder

SHARD = "model-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def check(folder, args=""):
    return vramfit.check(folder, args, gpu="h100")


@pytest.fixture
def llama(tmp_path):
    return lay_out(LLAMA, tmp_path / "llama")


@pytest.mark.parametrize("path", sorted(SNAPSHOTS.iterdir()), ids=lambda path: path.stem)
def test_derived_tensors_weigh_what_the_real_ones_do(path, tmp_path):
    for name, content in json.loads(path.read_text())["files"].items():
        (tmp_path / name).write_text(json.dumps(content))
    real, derived = check(path, "-tp 4"), check(tmp_path, "-tp 4")
    assert weights(derived) == pytest.approx(weights(real), rel=0.003)
    assert any("derived from the config" in note for note in derived.notes)
    assert real.notes == []


def test_headers_fold_back_into_the_table(tmp_path):
    model = "zai-org/GLM-4.7-Flash"
    assert read_folder(lay_out(model, tmp_path / "m", 7)).tensors == snapshot_of(model).tensors


@pytest.mark.parametrize("with_index", [True, False])
def test_other_copies_of_the_weights_are_not_counted(llama, with_index):
    before = weights(check(llama))
    (llama / "original").mkdir()
    for name in ("consolidated.safetensors", "original/consolidated.00.safetensors"):
        write_shard(llama / name, {"tok_embeddings.weight": ("BF16", (128256, 4096))})
    if not with_index:
        (llama / INDEX).unlink()
    assert weights(check(llama)) == before


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= change
    (folder / INDEX).write_text(json.dumps(index))


def edit_config(folder, **change):
    write_config(folder, json.loads((folder / "config.json").read_text()) | change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / SHARD, 10**9), "safetensors refuses it: .*[Ii]ncomplete"),
        (lambda f: os.truncate(f / SHARD, 100), "truncated inside its header"),
        (lambda f: os.truncate(f / SHARD, 0), "truncated"),
        (lambda f: (f / SHARD).unlink(), f"lacks the shard {SHARD}"),
        (lambda f: [(f / name).unlink() for name in (SHARD, INDEX)], "1 of its 2 shards"),
        (
            lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
            "Git LFS pointer",
        ),
        (lambda f: (f / SHARD).write_bytes(b"\xff" * 64), "limit of 100 MB"),
        (
            lambda f: edit_index(f, {"ghost.weight": SHARD}),
            "disagrees with its shards.*ghost.weight",
        ),
        (lambda f: edit_index(f, {"a": "../x.safetensors"}), "outside the folder"),
        (lambda f: (f / INDEX).write_text("[]"), "not a valid index"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: edit_config(f, hidden_size=2048), "disagrees with its tensors"),
        (lambda f: edit_config(f, num_hidden_layers=40), "lack layer 32"),
        (lambda f: edit_config(f, num_hidden_layers=16), "the tensors have 32"),
        (lambda f: edit_config(f, num_key_value_heads=4), "k_proj"),
        (lambda f: edit_config(f, num_hidden_layers=10**9), "from 1 to 4,096"),
        (lambda f: edit_config(f, num_attention_heads=0), "num_attention_heads must be"),
        (lambda f: edit_config(f, vocab_size=math.nan), "vocab_size must be"),
        (lambda f: edit_config(f, quantization={"bits": 4, "group_size": 64}), "MLX"),
    ],
)
def test_damage_is_named(llama, damage, message):
    damage(llama)
    with pytest.raises(ModelError, match=message):
        check(llama)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m.gguf", "GGUF"),
        ("adapter_config.json", "LoRA adapter"),
        ("model_index.json", "Diffusers"),
        ("README.md", "no config.json"),
    ],
)
def test_other_kinds_of_repository(tmp_path, name, message):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match=message):
        check(tmp_path)


def test_a_config_as_it_is_really_saved(tmp_path):
    config = config_of(QWEN)
    clean = check(write_config(tmp_path / "clean", config))
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"time_step_limit": [0, math.inf]}), "utf-8-sig"
    )
    (tmp_path / "pytorch_model.bin").touch()
    assert check(tmp_path).kv_cache == clean.kv_cache


def test_fields_left_to_their_class_defaults(tmp_path):
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560},
    }
    assert check(write_config(tmp_path, config)).settings.max_model_len == 131072


@pytest.mark.parametrize(
    "pattern", ["re:.*self_attn.*", "model.layers.*.self_attn*", "self_attn", "*.self_attn.*"]
)
def test_exclusion_lists(tmp_path, pattern):
    config = config_of(QWEN) | {
        "quantization_config": {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": [pattern],
        }
    }
    parts = {
        (part.part, part.precision)
        for part in check(write_config(tmp_path, config)).ranks[0].weights
    }
    assert {("attention", "bf16"), ("mlp", "nvfp4")} <= parts
    assert ("attention", "nvfp4") not in parts


def unseen(tmp_path, tensors=None, **fields):
    llama = snapshot_of(LLAMA)
    config = llama.files["config.json"] | {"model_type": "novel"} | fields
    return write_folder(
        tmp_path / "novel", {"config.json": config}, unfolded(llama) | (tensors or {})
    )


def test_an_unseen_architecture_of_known_parts(tmp_path, llama):
    verdict = check(unseen(tmp_path))
    assert verdict.verdict == "fits"
    assert weights(verdict) == pytest.approx(weights(check(llama)), rel=0.003)


@pytest.mark.parametrize(
    ("tensors", "fields", "name"),
    [
        (
            {
                f"model.layers.{n}.time_mix.receptance.weight": ("BF16", (4096, 4096))
                for n in range(32)
            },
            {},
            "time_mix",
        ),
        ({}, {"layer_types": ["quantum_attention"] * 32}, "quantum_attention"),
        ({}, {"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
    ],
)
def test_an_unknown_part_is_named_and_not_guessed(tmp_path, tensors, fields, name):
    verdict = check(unseen(tmp_path, tensors, **fields))
    assert (verdict.verdict, verdict.starts, verdict.kv_cache) == ("unknown", None, None)
    assert name in verdict.problem.message


def test_a_tower_that_only_the_headers_show_is_counted_or_switched_off(tmp_path):
    folder = unseen(tmp_path, {"visual.blocks.0.mlp.fc1.weight": ("BF16", [4096, 1024])})
    verdict = check(folder)
    assert verdict.verdict == "unknown"
    assert "image encoder" in verdict.problem.message
    assert check(folder, "--language-model-only").verdict == "fits"


def test_an_audio_encoder_has_a_profile_peak(tmp_path):
    audio = {"d_model": 1280, "encoder_layers": 32, "max_source_positions": 1500}
    write_config(tmp_path, config_of(QWEN) | {"audio_config": audio, "stack_factor": 16})
    flags = "--max-num-seqs 8 --enforce-eager"
    heard, deaf = check(tmp_path, flags), check(tmp_path, f"{flags} --language-model-only")
    assert weights(heard) > weights(deaf) + 2**30
    assert item(heard, "activations") > item(deaf, "activations") + 2**30


def test_an_undescribed_tower_does_not_fail_ranks_that_may_share_it(tmp_path):
    folder = unseen(tmp_path, {"visual.blocks.0.mlp.fc1.weight": ("BF16", [2**20, 2**16])})
    assert check(folder).verdict == "fails"
    assert check(folder, "-tp 4").verdict == "unknown"
