"""Compare what the config says with what the headers hold."""

import re
from collections import Counter
from collections.abc import Iterator

from vramfit.errors import ModelError
from vramfit.model.record import Attention, Layer, Model, Weight

_VOCAB_PADDING = 1024
_NEGLIGIBLE_SHARE = 0.002


def _layer_conflicts(model: Model, cut_short: bool) -> Iterator[str]:
    held = {n for weight in model.weights if weight.owner == "target" for n in weight.layers}
    wanted = [n for n, layer in enumerate(model.layers) if layer != Layer()]
    if missing := [number for number in wanted if number not in held]:
        yield f"it has {len(model.layers)} layers, and the tensors lack layer {missing[0]}"
    decoder = [
        t
        for t in model.tensors
        if re.match(r"(\w+\.){0,2}layers\.#", t.name)
        and not re.search("vis|audio|mtp|encoder", t.name)
    ]
    speculative = {n for tensor in decoder if "eh_proj" in tensor.name for n in tensor.layers}
    count = max(
        (n + 1 for tensor in decoder for n in tensor.layers if n not in speculative), default=0
    )
    if count > len(model.layers) + len(model.mtp_layers) and not cut_short:
        yield f"it has {len(model.layers)} layers, and the tensors have {count}"


def _embedding_conflicts(model: Model) -> Iterator[str]:
    for weight in model.weights:
        if (
            weight.fused_as == "embed"
            and weight.owner == "target"
            and "per_layer" not in weight.name
        ):
            if weight.columns != model.hidden:
                yield f"hidden_size is {model.hidden}, and {weight.name} is {weight.columns} wide"
            if abs(weight.rows - model.vocab) > _VOCAB_PADDING:
                yield f"vocab_size is {model.vocab}, and {weight.name} has {weight.rows} rows"


def _expected_in_attention(weight: Weight, attention: Attention, model: Model) -> tuple[int, ...]:
    if re.search(r"linear_attn|mamba|conv", weight.name):
        return (0,)
    key_rows = attention.kv_heads * attention.head_dim
    value_rows = attention.kv_heads * attention.value_dim
    if weight.split == "kv" and not attention.kv_rank:
        columns = model.hidden
        if attention.key_is_value:  # the one projection is loaded twice
            columns *= 2
        if model.eagle_inputs == 3:  # it reads the embedding beside the hidden state
            columns *= 2
        return key_rows * columns, value_rows * columns
    if weight.split == "kv" or ("kv_a_proj" in weight.name and not attention.kv_rank):
        return (0,)
    if weight.split == "qkv":
        return ((attention.heads * attention.head_dim + key_rows + value_rows) * model.hidden,)
    return ()


def _expected_elements(weight: Weight, model: Model) -> tuple[int, ...]:
    """The sizes that the traits allow this module, or nothing if they do not speak of it."""
    layer = weight.layer
    if not layer or weight.owner != "target":
        return ()
    if layer.attention and weight.part == "attention":
        return _expected_in_attention(weight, layer.attention, model)
    if weight.part in ("recurrent", "attention") and not layer.state:
        return (0,)
    if weight.fused_as == "experts_down":
        if not layer.experts:
            return (0,)
        return (layer.experts.count * layer.experts.width * layer.experts.input_width,)
    if weight.part == "mlp" and weight.split == "columns" and weight.name.endswith("down_proj"):
        return (layer.mlp_width * model.hidden,)
    return ()


def _shape_conflicts(model: Model) -> Iterator[str]:
    for weight in model.weights:
        expected = _expected_elements(weight, model)
        if expected and weight.elements not in expected:
            yield (
                f"it implies {expected[0]:,} values in {weight.name}, which holds "
                f"{weight.elements:,}"
            )


def _unrecognised(model: Model) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    total = 0
    for weight in model.weights:
        elements = weight.elements * max(len(weight.layers), 1)
        total += elements
        if weight.part == "unrecognised":
            sizes[weight.name] += elements
    if sizes.total() > _NEGLIGIBLE_SHARE * total:
        yield f"the tensors {', '.join(name for name, _ in sizes.most_common(3))}"


def unknown_parts(model: Model, family_is_known: bool, cut_short: bool) -> tuple[str, ...]:
    """In a known family a mismatch is a broken checkpoint. In another it is a part we misread."""
    conflicts = [
        *_layer_conflicts(model, cut_short),
        *_embedding_conflicts(model),
        *_shape_conflicts(model),
    ]
    unrecognised = tuple(_unrecognised(model))
    if conflicts and family_is_known and not unrecognised:
        raise ModelError(
            f"The config of {model.name} disagrees with its tensors: {conflicts[0]}.",
            "Use the config.json that came with these weights.",
        )
    return (
        *unrecognised,
        *(f"a layout that the config does not explain ({c})" for c in conflicts[:1]),
    )
