"""Turn the tensor table into weights: each module's role, precision and placement."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from vramfit.checkpoint.headers import dtype_bits, tensor_bytes
from vramfit.checkpoint.record import Tensor
from vramfit.model.dtypes import (
    FP8,
    FP32,
    INT8,
    MXFP4,
    NF4,
    NVFP4,
    Dtype,
    Precision,
    Scheme,
    integer,
)
from vramfit.model.quantization import Quantization
from vramfit.model.record import Layer, Model, Owner, Part, Split, Weight

_VISION = re.compile(
    r"visual|vision|vpm\.|resampler|projector|patch_merge|(^|\.)(mlp1|aligner|vit|image_\w+)(\.|$)"
)
_AUDIO = re.compile(r"audio|(^|\.)apm\.|speech|sound")
_NOT_LOADED = re.compile(
    r"^(talker|token2wav|code2wav|tts)\.|inv_freq|\.(masked_)?bias_mask$|position_ids$"
)
_SUFFIX = re.compile(
    r"[._](weight(_packed|_scale(_inv|_2)?|_global_scale|_shape|_zero_point|_g_idx|\.\w.*)?|bias"
    r"|(input|output|[qkv])_(global_)?scale|qweight|qzeros|g_idx|scales?|blocks|SCB)$"
)
_MAIN = ("", "weight", "weight_packed", "qweight", "blocks")
_LINEAR_PARTS = ("attention", "recurrent", "mlp", "experts", "shared experts")
_MIXER = r"(attn|attention|mixer|mamba|conv)\."
# The first pattern that a module's name matches gives its part, its split and its fused name.
_ROLES: tuple[tuple[str, Part, Split, str | None], ...] = (
    (r"engram\.wkv$", "other", "ngram rows", None),
    (r"engram\.embed", "embeddings", "ngrams", None),
    (
        r"(^|\.)(embed_tokens\w*|wte|embed|embeddings?|embed_in|(tok|word)_embeddings)$",
        "embeddings",
        "vocab",
        "embed",
    ),
    (r"(^|\.)(lm_head|head|embed_out)$|^(\w+\.)?output$", "head", "vocab", "head"),
    (
        r"norm|(^|[._])ln(_\w+|\d)?($|\.)|LayerNorm|hc_|per_layer|wpe|position|token_type|pooler"
        r"|altup|laurel",
        "other",
        "none",
        None,
    ),
    (r"(gate|router|router\.\w+|gate\.\w+|shared_expert_gate)$", "other", "none", None),
    (
        r"(^|\.)(eh_proj|[eh]_proj|main_proj|fc|score|classifier)$|markov|confidence|engram",
        "other",
        "none",
        None,
    ),
    (r"latent_proj|routed_expert_(up|down)_proj", "experts", "none", None),
    (r"shared_(experts?|mlp)\.(down_proj|w2|output_linear)$", "shared experts", "columns", None),
    (r"shared_(experts?|mlp)\.", "shared experts", "rows", "shared_up"),
    (r"(experts|moe)\.(\*\.)?(down_proj|w2|output_linear)$", "experts", "experts", "experts_down"),
    (
        r"experts\.|moe\.(input_linear|gate_up_proj|gate_proj|up_proj)$",
        "experts",
        "experts",
        "experts_up",
    ),
    (r"\.index_q_proj$", "attention", "kv", "qkv"),
    (r"\.index_k_proj$", "attention", "none", "qkv"),
    (r"indexer|compressor", "attention", "none", None),
    (r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|wkv_a_with_mqa)$", "attention", "none", "latent"),
    (r"\.[fg]_a_proj$", "attention", "none", None),
    (_MIXER + r"(self\.)?(k_proj|v_proj|wk|wv|key|value)$", "attention", "kv", "qkv"),
    (_MIXER + r"(self\.)?(q_proj|wq|query)$", "attention", "rows", "qkv"),
    (_MIXER + r"(qkv_proj|qkv|c_attn|query_key_value|[wW]qkv|W_pack)$", "attention", "qkv", "qkv"),
    (
        _MIXER + r"(o_proj|out_proj|[wW]o|wo_b|c_proj|dense|output\.dense)$",
        "attention",
        "columns",
        None,
    ),
    (_MIXER + r"in_proj_(qkvz?|z)$", "attention", "rows", "in_proj"),
    (
        _MIXER
        + r"(in_proj\w*|\w*conv(1d)?|\w_b_proj|kv_b_proj|[abgz]_proj|gate_proj|w(q|kv)_b|wo_a)$",
        "attention",
        "rows",
        None,
    ),
    (r"\.(down_proj|w2|fc2|c_proj|dense_4h_to_h|fc_out|output\.dense|Wo)$", "mlp", "columns", None),
    (
        r"\.(gate_proj|up_proj|gate_up_proj|w[13]|w13|fc1|c_fc\w*"
        r"|dense_h_to_4h|fc_in|intermediate\.dense|Wi)$",
        "mlp",
        "rows",
        "mlp_up",
    ),
)


@cache
def _role(module: str) -> tuple[Part, Split, str]:
    for pattern, part, split, fused_as in _ROLES:
        if re.search(pattern, module):
            return part, split, fused_as or module
    return "unrecognised", "none", module


def _placed_role(
    module: str, main: Tensor, precision: Precision | None, owner: Owner, layer: Layer | None
) -> tuple[Part, Split, str]:
    """The role that the name gives, corrected by the module's shape and place."""
    if owner == "vision" or owner == "audio":
        if len(main.shape) != 2 or re.search(r"embed|pos|norm|downsample|resampler", module):
            return owner, "none", module
        return owner, "rows", module
    part, split, fused_as = _role(module)
    if len(main.shape) <= 1 and not precision:
        return "other", "none", fused_as
    is_recurrent = layer and layer.state and (not layer.attention or "mamba" in module)
    if part == "attention" and is_recurrent:
        if split in ("kv", "qkv"):  # a recurrent layer's heads are never replicated
            split = "rows"
        return "recurrent", split, fused_as
    return part, split, fused_as


def _precision(
    suffix: str, main: Tensor, sides: dict[str, Tensor], scheme: Scheme | None
) -> Precision | None:
    """What the main tensor stores. Only the config tells the width of packed integers."""
    scales = {sides[name].dtype for name in ("weight_scale", "scale", "scales") if name in sides}
    if main.dtype == "I32" and suffix in ("qweight", "weight_packed"):
        return integer(scheme.precision.bits if scheme else 4)
    if main.dtype in ("U8", "I8", "F4", "F4_E2M1") and sides:
        if "F8_E4M3" in scales:
            return NVFP4
        if scales & {"U8", "F8_E8M0"}:
            return MXFP4
        return INT8 if main.dtype == "I8" else NF4
    if main.dtype.startswith("F8"):
        return FP8
    if main.dtype in ("BF16", "F16", "F32", "F64"):
        return None
    return Precision(main.dtype.lower(), dtype_bits(main.dtype))


def _rows(module: str, suffix: str, main: Tensor, sides: dict[str, Tensor]) -> int:
    """The output side of one matrix."""
    if suffix == "qweight":  # stored transposed, and only the scales tell which side is packed
        shape = sides.get("scales", main).shape
        return shape[-1] if shape else 1
    stacks_experts = len(main.shape) > 2 and "experts" in module and ".*." not in module
    if stacks_experts:
        return main.shape[1]
    return main.shape[0] if main.shape else 1


def _side_bytes(sides: dict[str, Tensor], scheme: Scheme | None) -> tuple[int, int]:
    """The bytes of scales and biases, and those of zero points."""
    scale_bytes = zero_point_bytes = 0
    for suffix, tensor in sides.items():
        size_bytes = tensor_bytes(tensor.dtype, tensor.shape) * tensor.count
        if suffix in ("qzeros", "weight_zero_point"):
            zero_point_bytes += size_bytes
        elif "g_idx" not in suffix:
            scale_bytes += size_bytes
    if scheme and not scheme.zero_points:  # a symmetric checkpoint stores them, to no use
        zero_point_bytes = 0
    return scale_bytes, zero_point_bytes


def _modules(
    tensors: tuple[Tensor, ...],
) -> Iterator[tuple[str, tuple[int, ...], dict[str, Tensor]]]:
    """Each module with its tensors by suffix, for each set of layers in which they are alike."""
    by_module: defaultdict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    for tensor in tensors:
        if not _NOT_LOADED.search(tensor.name):
            suffix = _SUFFIX.search(tensor.name)
            module = tensor.name[: suffix.start()] if suffix else tensor.name
            by_module[module].append((suffix[1] if suffix else "", tensor))
    for module, members in by_module.items():
        in_layer: defaultdict[int, list[int]] = defaultdict(list)
        for position, (_, tensor) in enumerate(members):
            for layer in tensor.layers or (-1,):
                in_layer[layer].append(position)
        alike: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for layer, positions in in_layer.items():
            alike[tuple(positions)].append(layer)
        for chosen, layers in alike.items():
            yield module, tuple(n for n in layers if n >= 0), dict(members[p] for p in chosen)


def _places(
    module: str, numbers: tuple[int, ...], model: Model
) -> dict[tuple[Owner, Layer | None], list[int]]:
    """Who owns the module in each layer. MTP layers are numbered from 0."""
    if _AUDIO.search(module) or (model.family.cross_attention and "encoder." in module):
        return {("audio", None): list(numbers)}
    if _VISION.search(module):
        return {("vision", None): list(numbers)}
    apart = re.search(r"(^|\.)mtp[._]", module) is not None
    if not numbers:
        owner: Owner = "mtp" if apart else "target"
        if module.startswith("midlayer"):  # an EAGLE draft's only layer
            return {(owner, model.layers[0]): [0]}
        return {(owner, None): []}
    places: defaultdict[tuple[Owner, Layer | None], list[int]] = defaultdict(list)
    for number in numbers:
        later = number if apart else number - len(model.layers)
        if later < 0:
            places["target", model.layers[number]].append(number)
        elif later < len(model.mtp_layers):
            places["mtp", model.mtp_layers[later]].append(later)
    return places


def _weights(
    module: str,
    numbers: tuple[int, ...],
    members: dict[str, Tensor],
    model: Model,
    quantization: Quantization,
) -> Iterator[Weight]:
    suffix = next((name for name in _MAIN if name in members), next(iter(members)))
    main = members.pop(suffix)
    if suffix == "bias" and len(main.shape) > 2:  # a causal mask that old checkpoints saved
        return
    scheme = None
    if main.dtype == "I32":
        scheme = quantization.scheme_of(module.replace("#", str(min(numbers, default=0))))
    precision = _precision(suffix, main, members, scheme)
    is_float32_matrix = main.dtype == "F32" and len(main.shape) > 1
    if is_float32_matrix and model.dtype != Dtype.FLOAT32 and _role(module)[0] == "other":
        precision = FP32  # routers and the like are not cast
    elements = math.prod(main.shape)
    if precision:
        elements = elements * dtype_bits(main.dtype) // precision.bits
    rows = _rows(module, suffix, main, members)
    scale_bytes, zero_point_bytes = _side_bytes(members, scheme)
    for (owner, layer), layers in _places(module, numbers, model).items():
        part, split, fused_as = _placed_role(module, main, precision, owner, layer)
        copies = 1
        if split == "kv" and layer and layer.attention and layer.attention.key_is_value:
            copies = 2
        yield Weight(
            name=module,
            owner=owner,
            part=part,
            split=split,
            fused_as=fused_as,
            layers=tuple(layers),
            layer=layer,
            rows=rows,
            columns=elements // max(rows, 1),
            elements=elements * main.count * copies,
            precision=precision,
            scale_bytes=scale_bytes * copies,
            zero_point_bytes=zero_point_bytes * copies,
            is_linear=part in _LINEAR_PARTS and not re.search("conv1d|compressor", module),
        )


def read_weights(
    model: Model, tensors: tuple[Tensor, ...], quantization: Quantization
) -> tuple[Weight, ...]:
    return tuple(
        weight
        for module, numbers, members in _modules(tensors)
        for weight in _weights(module, numbers, members, model, quantization)
    )
