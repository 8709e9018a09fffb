"""Vision and audio encoders: their traits, and their tensors where there are no headers."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from vramfit.checkpoint.headers import Signature
from vramfit.checkpoint.record import MAX_LAYERS, Json
from vramfit.model.config import Config
from vramfit.model.record import Model, Tower

MAX_PIXELS = 2**36


class _Style(Struct, frozen=True, kw_only=True):
    """What a family's vision config leaves to its code."""

    projector: str = "mlp"
    gated: bool = False
    merge: int = 1  # patches to a token, along one side
    max_pixels: int = 0  # for a processor that resizes, when its own file is absent
    video_tokens: int = 0
    video_frame_groups: int = 0
    frame_pixels: int = 0
    tiles: int = 1
    stated_values: int = 0
    replicated: bool = False
    one_item_at_a_time: bool = False
    bidirectional: bool = False


_QWEN2 = _Style(projector="merger", max_pixels=12_845_056, video_frame_groups=7)
_QWEN3 = _Style(projector="merger", max_pixels=16_777_216, video_tokens=12_288)
_KIMI = _Style(projector="merger", merge=2, max_pixels=3_211_264)
_GLM = _Style(projector="glm", gated=True, max_pixels=4_816_896, video_tokens=30_000)
_STYLES: dict[str, _Style] = {
    "qwen2_vl": _QWEN2,
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_omni_thinker"), replace(_QWEN2, gated=True)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    **dict.fromkeys(("kimi_k25", "kimi_k3"), _KIMI),
    "kimi_vl": _Style(projector="merger", merge=2, max_pixels=802_816, replicated=True),
    **dict.fromkeys(("glm4v", "glm4v_moe"), _GLM),
    "gemma3": _Style(projector="linear", bidirectional=True),
    "gemma4": _Style(
        projector="linear", gated=True, video_tokens=2496, replicated=True, one_item_at_a_time=True
    ),
    "gemma4_unified": _Style(projector="linear", video_tokens=2496, replicated=True),
    # MobileNet-V5, whose blocks timm describes.
    "gemma3n": _Style(projector="linear", replicated=True, stated_values=294_000_000),
    "minimax_m3_vl": _Style(
        merge=2, max_pixels=3584**2, frame_pixels=2184**2, video_frame_groups=32
    ),
    "whisper": _Style(),
    "mistral3": _Style(gated=True, merge=2),
    "llama4": _Style(projector="shuffle", merge=2, tiles=17),
    "llava": _Style(),
    "llava_next": _Style(tiles=5),
    "internvl_chat": _Style(merge=2, tiles=13),
    "minicpmv": _Style(projector="resampler", tiles=10, video_frame_groups=1),
    "deepseek_v41": _Style(gated=True, merge=3),
}
# Frames to a token, where the config does not say.
_AUDIO_POOLING = {"qwen2_audio": 2, "audioflamingo3": 2, "voxtral": 4, "glmasr": 4}


def is_known_tower(top: Config) -> bool:
    return top.text("model_type") in _STYLES


def _processor(top: Config, files: dict[str, Json], own_file: str, key: str) -> Config:
    """Transformers 5 nests each processor's settings in one file, and reads that first."""
    nested = top.beside(files, "processor_config.json").table(key)
    return nested if nested.fields else top.beside(files, own_file)


def _processor_pixels(processor: Config) -> int:
    if pixels := processor.size("max_pixels", high=MAX_PIXELS):
        return pixels
    if isinstance(processor.get("size"), dict):
        return processor.table("size").size("longest_edge", high=MAX_PIXELS)
    return 0


def _shape(vision: Config, style: _Style) -> tuple[int, int] | None:
    """The width and the depth."""
    if width := vision.size("mm_embed_dim"):  # patches go straight into the language model
        return width, 0
    width = vision.size("embed_dim", "vt_hidden_size", "hidden_size", "width")
    depth = vision.size(
        "depth", "vt_num_hidden_layers", "num_hidden_layers", "layers", high=MAX_LAYERS
    )
    return (width, depth) if width and (depth or style.stated_values) else None


def read_tower(top: Config, text: Config, files: dict[str, Json]) -> Tower | None:
    vision = top.part("vision_config")
    style = _STYLES.get(top.text("model_type"), _Style())
    if not (vision.fields and (shape := _shape(vision, style))):
        return None
    width, depth = shape
    images = _processor(top, files, "preprocessor_config.json", "image_processor")
    videos = _processor(top, files, "video_preprocessor_config.json", "video_processor")
    patch = vision.size_in_layer(0, "patch_size") or 14
    merge = vision.size("spatial_merge_size", "pooling_kernel_size") or style.merge
    if whole_patch := vision.size("model_patch_size"):
        patch, merge = whole_patch, 1
    patches = (vision.size_in_layer(0, "image_size") // patch) ** 2
    fixed_tokens = top.size("mm_tokens_per_image", "query_num")
    patches_per_token: float = merge**2
    if patches and fixed_tokens:
        patches_per_token = patches / fixed_tokens
    if top.get("query_num"):  # slices are cut at the model's own resolution, not the tower's
        patches_per_token = (top.size("image_size", default=448) // patch) ** 2 / fixed_tokens
    frames = vision.size("temporal_patch_size", "patch_temporal", default=1)
    frames = top.table("img_token_compression_config").size("temporal_patch_size") or frames
    video_tokens = style.video_tokens
    if style.max_pixels:
        token_pixels = (patch * merge) ** 2
        pixels = _processor_pixels(images)
        if style.projector == "glm":  # it counts both frames that an image is repeated into
            pixels //= frames
        tokens = (pixels or style.max_pixels) // token_pixels
        video_pixels = _processor_pixels(videos)
        if video_tokens:
            video_tokens = video_pixels // frames // token_pixels or video_tokens
    else:
        stated = top.size("vision_soft_tokens_per_image") or vision.size(
            "max_image_tokens", "num_soft_tokens"
        )
        tokens = (fixed_tokens or stated or patches // merge**2 or 4096) * style.tiles
    mlp_width = vision.size("vt_intermediate_size", "intermediate_size") or 4 * width
    if style.projector == "glm":
        mlp_width = vision.size("out_hidden_size")
    return Tower(
        width=width,
        mlp_width=mlp_width if depth or style.stated_values else 0,
        gated=style.gated,
        depth=depth,
        heads=vision.size("num_heads", "vt_num_attention_heads", "num_attention_heads", default=16),
        patch_pixels=patch**2,
        patch_values=3 * frames * patch**2,
        patches_per_token=max(patches_per_token, 1),
        image_tokens=max(tokens, 1),
        resizes=bool(style.max_pixels),
        video_tokens=video_tokens,
        frame_tokens=style.frame_pixels // (patch * merge) ** 2,
        resamples=style.projector == "resampler",
        stated_values=style.stated_values,
        video_frame_groups=style.video_frame_groups,
        outputs_per_token=1 + len(vision.items("deepstack_visual_indexes")),
        replicated=style.replicated,
        one_item_at_a_time=style.one_item_at_a_time,
        bidirectional=style.bidirectional or text.get("use_bidirectional_attention") == "vision",
    )


def read_audio_tower(top: Config) -> Tower | None:
    """A clip's frames play the part of an image's patches."""
    audio = top if top.get("is_encoder_decoder") else top.table("audio_config")
    if not (width := audio.size("d_model", "hidden_size")):
        return None
    frames = audio.size("max_source_positions") or top.size("audio_seq_length", default=750)
    pooled = _AUDIO_POOLING.get(top.text("model_type"), 1)
    frames_per_token = top.size("stack_factor", "downsample_rate", default=pooled)
    frames_per_token = audio.size("conf_reduction_factor") or frames_per_token
    return Tower(
        width=width,
        mlp_width=audio.size("encoder_ffn_dim", "intermediate_size", default=4 * width),
        gated=False,
        depth=audio.size(
            "encoder_layers", "num_hidden_layers", "conf_num_hidden_layers", high=MAX_LAYERS
        ),
        heads=audio.size("encoder_attention_heads", "num_attention_heads", default=16),
        patch_pixels=1,
        patch_values=2 * audio.size("num_mel_bins", default=128),
        patches_per_token=frames_per_token,
        image_tokens=max(frames // frames_per_token, 1),
        resizes=False,
        replicated=audio is not top,
    )


def _projector(top: Config, tower: Tower, hidden: int) -> list[tuple[int, int]]:
    vision, style = top.part("vision_config"), _STYLES.get(top.text("model_type"), _Style())
    merged = tower.width * (vision.size("spatial_merge_size") or style.merge) ** 2
    if style.projector == "merger":
        return [(merged, merged), (hidden, merged)] * tower.outputs_per_token
    if style.projector == "glm":
        return [(hidden, merged), (hidden, hidden), (3 * vision.size("intermediate_size"), hidden)]
    if style.projector == "shuffle":
        middle = vision.size("projector_output_dim", default=merged)
        return [(middle, merged), (middle, middle), (hidden, middle)]
    if style.projector == "resampler":
        return [(hidden, tower.width), (5 * hidden, hidden)]
    if style.projector == "linear":
        return [(hidden, tower.width)]
    if top.get("img_token_compression_config"):  # an MLP on each patch, and one that merges them
        return [(hidden, tower.width), (hidden, hidden), (hidden, 4 * hidden), (hidden, hidden)]
    layers = top.get("vision_feature_layer")
    features = len(layers) if isinstance(layers, list) else 1
    if top.get("spatial_merge_size"):  # the patches are merged before the projection
        return [(tower.width, merged), (hidden, tower.width), (hidden, hidden)]
    return [(hidden, merged * features), (hidden, hidden)]


def _blocks(
    prefix: str, depth: int, width: int, mixer_rows: int, mlp_rows: int
) -> Iterator[Signature]:
    for index in range(depth):
        yield f"{prefix}.layers.{index}.attn.weight", "BF16", (mixer_rows, width)
        yield f"{prefix}.layers.{index}.mlp.weight", "BF16", (mlp_rows, width)


def tower_tensors(top: Config, model: Model) -> Iterator[Signature]:
    """Towers are taken to be unquantized, as nearly all checkpoints leave them."""
    hidden = model.hidden
    if tower := model.tower:
        vision, width = top.part("vision_config"), tower.width
        mixer_rows = 4 * vision.size("qkv_hidden_size", default=width)
        yield from _blocks(
            "vision_tower", tower.depth, width, mixer_rows, tower.mlp_matrices * tower.mlp_width
        )
        if tower.stated_values:
            yield "vision_tower.blocks.weight", "BF16", (tower.stated_values // width, width)
        positions = (
            vision.size("num_position_embeddings")
            or 2 * vision.size("position_embedding_size", "mm_posemb_size")
            or vision.size("init_pos_emb_height") ** 2
        )
        if not positions and not tower.gated:  # the gated towers have rotary positions
            positions = vision.size_in_layer(0, "image_size") ** 2 // tower.patch_pixels
        yield "vision_tower.patch_embed.weight", "BF16", (positions + tower.patch_values, width)
        for index, shape in enumerate(_projector(top, tower, hidden)):
            yield f"multi_modal_projector.linear_{index}.weight", "BF16", shape
    if audio := model.audio_tower:
        width, mlp_width = audio.width, audio.mlp_width
        mixer_rows, mlp_rows = 4 * width, 2 * mlp_width
        if top.table("audio_config").get("conv_kernel_size", "conf_conv_kernel_size"):
            # A conformer has a convolution and a second MLP in each block.
            mixer_rows, mlp_rows = 2 * mixer_rows, 2 * mlp_rows
        yield from _blocks("audio_tower", audio.depth, width, mixer_rows, mlp_rows)
        yield "audio_tower.projection.weight", "BF16", (hidden, 2 * width)
