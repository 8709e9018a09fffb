"""What a batch of the largest images, videos or clips takes in the encoder."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from vramfit.model.record import Modality, Model, Tower

_FRAMES_IN_GROUP = 2
_RESAMPLER_COPIES = 6  # the patches, their positions and the sum, and the keys and values of those


class ItemLimit(Struct, frozen=True):
    """How many items a prompt may have, and how large the profiled one is."""

    count: int = 999
    width: int = 0
    height: int = 0
    num_frames: int = 2**20


class Media(Struct, frozen=True):
    """The modalities that are on, with their limits."""

    limits: Mapping[Modality, ItemLimit]
    max_pixels: int | None = None
    tower_tp: int = 1  # the ranks that may share a tower's weights


class EncoderLoad(Struct, frozen=True):
    """Counts of values in the model's dtype."""

    held: int = 0  # inputs and outputs, which stay through the forward pass
    mlp: int = 0
    hidden: int = 0
    tokens: int = 0


def _item_tokens(
    tower: Tower, modality: Modality, limit: ItemLimit, max_pixels: int | None, length: int
) -> int:
    token_pixels = int(tower.patch_pixels * tower.patches_per_token)
    largest_frame = tower.image_tokens
    if tower.resizes and max_pixels:
        largest_frame = max(max_pixels // token_pixels, 1)
    frame = largest_frame
    if tower.resizes and limit.width and limit.height:
        frame = min(frame, max(limit.width * limit.height // token_pixels, 1))
    if modality != "video":
        return frame
    groups = max(limit.num_frames // _FRAMES_IN_GROUP, 1)
    if tower.frame_tokens:
        frame, largest_frame = (
            min(frame, tower.frame_tokens),
            min(largest_frame, tower.frame_tokens),
        )
    if tower.video_frame_groups:
        return frame * min(tower.video_frame_groups, max(length // largest_frame, 1), groups)
    if tower.resizes and max_pixels and frame == largest_frame:  # the limit covers a whole video
        return min(tower.video_tokens, frame)
    return min(tower.video_tokens, frame * groups)


def _largest_items(model: Model, media: Media, length: int) -> list[tuple[int, Modality]]:
    """Size options shrink the profile's dummy item, but not the budget that it is drawn from."""
    return [
        (_item_tokens(tower, modality, ItemLimit(), media.max_pixels, length), modality)
        for modality in media.limits
        if (tower := model.tower_for(modality))
    ]


def largest_item_tokens(model: Model, media: Media, length: int) -> int:
    return max((tokens for tokens, _ in _largest_items(model, media, length)), default=0)


def tower_ways(tower: Tower | None, media: Media) -> int:
    if not tower or tower.replicated or tower.heads % media.tower_tp:
        return 1
    return media.tower_tp


def encoder_load(
    model: Model, media: Media, length: int, batch_tokens: int, seqs: int
) -> EncoderLoad:
    """As many items of the costliest modality as one batch holds."""
    largest, modality = max(_largest_items(model, media, length), default=(0, "image"))
    tower = model.tower_for(modality)
    if not tower or not largest:
        return EncoderLoad()
    limit = media.limits[modality]
    per_prompt = max(min(limit.count, length // largest), 1)
    items = max(min(batch_tokens // largest, seqs * per_prompt), 1)
    tokens = items * _item_tokens(tower, modality, limit, media.max_pixels, length)
    patches = int(tokens * tower.patches_per_token)
    at_once = patches // items if tower.one_item_at_a_time else patches
    patch_values = tower.mlp_matrices * tower.mlp_width // tower_ways(tower, media)
    if tower.resamples:
        patch_values = max(patch_values, _RESAMPLER_COPIES * model.hidden)
    return EncoderLoad(
        held=patches * tower.patch_values + tokens * model.hidden * tower.outputs_per_token,
        mlp=at_once * patch_values,
        hidden=at_once * tower.width,
        tokens=tokens,
    )


def with_cache(load: EncoderLoad, model: Model, cache_tokens: int) -> EncoderLoad:
    """With a cache of outputs that may hold more than one batch's."""
    outputs = model.tower.outputs_per_token if model.tower else 1
    more_values = max(cache_tokens - load.tokens, 0) * model.hidden * outputs
    return replace(load, held=load.held + more_values)
