"""The modalities that a launch leaves on. Mirrors config.multimodal."""

from vramfit.engines.vllm.flags.options import PromptLimit
from vramfit.engines.vllm.flags.record import Launch
from vramfit.memory.encoder import ItemLimit, Media
from vramfit.model.record import Modality, Model


def media_of(launch: Launch, model: Model) -> Media:
    limits: dict[Modality, ItemLimit] = {}
    for modality in model.modalities:
        limit = launch.limit_mm_per_prompt.get(modality, PromptLimit())
        if isinstance(limit, int):
            limit = PromptLimit(limit)
        if limit.count and not launch.language_model_only:
            limits[modality] = ItemLimit(limit.count, limit.width, limit.height, limit.num_frames)
    processor = launch.mm_processor_kwargs
    splits_weights = launch.mm_encoder_tp_mode == "weights"
    return Media(
        limits=limits,
        max_pixels=processor.max_pixels or processor.size.longest_edge,
        tower_tp=launch.tensor_parallel_size if splits_weights else 1,
    )
