"""A checkpoint's files and tensors as a `Model`."""

from msgspec.structs import replace

from vramfit.checkpoint.reader import CONFIG
from vramfit.checkpoint.record import Checkpoint, Json
from vramfit.errors import ModelError
from vramfit.model.config import Config, open_config, overridden
from vramfit.model.crosscheck import unknown_parts
from vramfit.model.derive import derive_tensors
from vramfit.model.dtypes import Dtype
from vramfit.model.families import FAMILIES, Family, family_name
from vramfit.model.layers import LayerReader, UnknownPart, window_of
from vramfit.model.mixers import first_named_length, lengths_of, rope_tables
from vramfit.model.quantization import Quantization, read_quantization
from vramfit.model.record import Lengths, Modality, Model, Tower
from vramfit.model.roles import read_weights
from vramfit.model.towers import is_known_tower, read_audio_tower, read_tower, tower_tensors

_STORED_DTYPES = {"BF16": Dtype.BFLOAT16, "F16": Dtype.FLOAT16, "F32": Dtype.FLOAT32}


def _dtype(top: Config, text: Config, checkpoint: Checkpoint) -> Dtype:
    """What the config states, else what the embedding is stored in."""
    stated = top.text("dtype", "torch_dtype") or text.text("dtype", "torch_dtype")
    stated = stated.removeprefix("torch.")
    if stated in _STORED_DTYPES.values():
        return Dtype(stated)
    for tensor in checkpoint.tensors:
        if "embed" in tensor.name and tensor.dtype in _STORED_DTYPES:
            return _STORED_DTYPES[tensor.dtype]
    return Dtype.FLOAT32


def _is_tied(top: Config, text: Config) -> bool:
    for config in (text, top):
        for name in ("tie_word_embeddings", "tie_embedding"):
            if config.fields.get(name) is not None:
                return bool(config.fields[name])
    return bool(text.get("tie_word_embeddings"))  # the class's default


def _eagle_inputs(top: Config, model: Model, target: Model | None) -> int:
    """An EAGLE draft is one or two layers that read the target's hidden states."""
    if not target or len(model.layers) > 2 or model.hidden != target.hidden:
        return 0
    is_third = (
        top.get("draft_vocab_size") or "eagle3" in f"{model.architecture} {model.name}".lower()
    )
    return 3 if is_third else 2


def _modalities(top: Config, tower: Tower | None) -> tuple[Modality, ...]:
    modalities: list[Modality] = []
    if top.get("vision_config"):
        modalities.append("image")
    if tower and (tower.video_tokens or tower.video_frame_groups):
        modalities.append("video")
    if top.get("audio_config") or top.get("is_encoder_decoder"):
        modalities.append("audio")
    return tuple(modalities)


def _vision_shape(top: Config) -> tuple[int, int] | None:
    if not isinstance(top.get("vision_config"), dict):
        return None
    vision = top.part("vision_config")
    layers = vision.size("num_hidden_layers", "vt_num_hidden_layers")
    return layers, vision.size("hidden_size", "vt_hidden_size")


def _read_traits(name: str, top: Config, text: Config, checkpoint: Checkpoint) -> Model:
    architecture = str(next(iter(top.items("architectures")), ""))
    if not (architecture or top.text("model_type") or text.text("model_type")):
        raise ModelError(f"{top.where} names no architecture, so it cannot be loaded.")
    listed_as = family_name(text.text("model_type"), top.text("model_type"))
    family = FAMILIES.get(listed_as, Family())
    if text.get("use_bidirectional_attention") is True:
        family = replace(family, encoder=True)
    model = Model(
        name=name,
        architecture=architecture or top.text("model_type"),
        family=family,
        family_name=listed_as,
        dtype=_dtype(top, text, checkpoint),
        hidden=0,
        vocab=0,
        tied=_is_tied(top, text),
        layers=(),
        embeds_sentences="modules.json" in checkpoint.files,
        lengths=Lengths(None, None, None, 0),
    )
    if top.get("is_encoder_decoder") and not family.cross_attention:
        return replace(model, unknown=("an encoder with cross-attention",))
    if family.unmodelled:
        return replace(model, unknown=(family.unmodelled,))
    hidden = text.required("hidden_size", "n_embd", "d_model")
    vocab = text.required("vocab_size", "padded_vocab_size")
    try:
        reader = LayerReader(text, family, hidden)
        layers = reader.layers()
        mtp_layers, mtp_depth = reader.mtp_layers(len(layers))
    except UnknownPart as error:
        return replace(model, unknown=(str(error),))
    lengths = lengths_of(text, family, window_of(text))
    sentences = top.beside(checkpoint.files, "sentence_bert_config.json")
    if limit := sentences.size("max_seq_length"):
        lengths = Lengths(limit, limit, None, lengths.window)
    tower = read_tower(top, text, checkpoint.files)
    return replace(
        model,
        hidden=hidden,
        vocab=vocab,
        layers=layers,
        attentions=tuple(dict.fromkeys(layer.attention for layer in layers if layer.attention)),
        states=tuple(dict.fromkeys(layer.state for layer in layers if layer.state)),
        experts=next((layer.experts for layer in layers if layer.experts), None),
        mtp_layers=mtp_layers,
        mtp_depth=mtp_depth,
        lengths=replace(lengths, first_named=first_named_length(text, family)),
        vision_shape=_vision_shape(top),
        ropes=rope_tables(text, family, layers),
        state_dtype=text.text("mamba_ssm_cache_dtype", "mamba_ssm_dtype") or family.state_dtype,
        index_top_k=text.size("index_topk"),
        streams=text.size("hc_mult", default=1, high=64),
        shares_compressed_kv=bool(text.items("kv_source_layer_ids")),
        alternating_streams=text.size("altup_num_inputs", default=1, high=64),
        low_rank_residual=text.size("laurel_rank"),
        per_layer_input=text.size("hidden_size_per_layer_input"),
        tower=tower,
        audio_tower=read_audio_tower(top),
        modalities=_modalities(top, tower),
    )


def _from_config(model: Model, top: Config, quantization: Quantization) -> Model:
    towers = list(tower_tensors(top, model))
    head_rows = top.size("draft_vocab_size", default=model.vocab)
    tensors = derive_tensors(model, quantization, towers, head_rows)
    note = (
        f"No safetensors headers were available for {model.name}, so its tensors are derived "
        "from the config."
    )
    model = replace(model, tensors=tensors, weights=read_weights(model, tensors, quantization))
    if model.family_name and (is_known_tower(top) or not towers):
        return replace(model, basis="config", notes=(*model.notes, note))
    note += " That is untested for this family, so their range is wide."
    return replace(model, basis="untested config", notes=(*model.notes, note))


def _from_headers(model: Model, checkpoint: Checkpoint, quantization: Quantization) -> Model:
    weights = read_weights(model, checkpoint.tensors, quantization)
    # A tower that the config keeps under another name still loads.
    owners = {weight.owner for weight in weights}
    modalities = list(model.modalities)
    if "vision" in owners:
        modalities.append("image")
    if "audio" in owners:
        modalities.append("audio")
    return replace(
        model,
        tensors=checkpoint.tensors,
        shard_bytes=checkpoint.shard_bytes,
        weights=weights,
        basis="headers",
        modalities=tuple(dict.fromkeys(modalities)),
    )


def build_model(
    name: str,
    checkpoint: Checkpoint,
    overrides: Json | None = None,
    target: Model | None = None,
    notes: tuple[str, ...] = (),
) -> Model:
    """`target` is given for a draft that reads its hidden states."""
    fields = overridden(checkpoint.files[CONFIG], overrides or {})
    top, text = open_config(fields, f"{name}/{CONFIG}")
    quantization = read_quantization(top, text, checkpoint.files)
    model = replace(
        _read_traits(name, top, text, checkpoint),
        quant_method=quantization.method,
        scheme=quantization.main_scheme,
        quant_features=quantization.features,
        kv_dtype=quantization.kv_dtype,
        notes=notes,
    )
    if not model.layers:
        return model
    model = replace(model, eagle_inputs=_eagle_inputs(top, model, target))
    if checkpoint.tensors:
        model = _from_headers(model, checkpoint, quantization)
        strict = bool(model.family_name) and not quantization.unmodelled and not target
        model = replace(model, unknown=unknown_parts(model, strict, cut_short=bool(overrides)))
    else:
        model = _from_config(model, top, quantization)
    if quantization.unmodelled:
        model = replace(model, unknown=(*model.unknown, f"this {quantization.method} quantization"))
    experts = [weight for weight in model.weights if weight.split == "experts"]
    return replace(model, expert_precisions={weight.owner: weight.precision for weight in experts})
