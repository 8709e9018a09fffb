"""The flags and JSON keys of SGLang whose values are safe to print."""

from vramfit.engines.sglang.releases import Release
from vramfit.redaction.names import classify_model_config_key, classify_name
from vramfit.redaction.value_types import ValueType

# The flag table gives the numbers and the closed choices. These are the other ServerArgs fields.
_FIELDS = {
    ValueType.MODEL: "model_path speculative_draft_model_path",
    ValueType.NUMBER: "paged_experts_num_resident",
    ValueType.KEYWORD: """
        device disaggregation_ib_device ep_dispatch_algorithm eplb_algorithm log_level
        log_level_http mamba_radix_cache_strategy model_impl mooncake_ib_device
        speculative_algorithm""",
    ValueType.NAME: """
        chat_template revision served_model_name speculative_draft_model_revision
        tokenizer_path""",
    ValueType.PATH: "config download_dir",
    ValueType.LOCAL_ADDRESS: "host",
    ValueType.JSON: """
        default_chat_template_kwargs json_model_override_args model_loader_extra_config
        preferred_sampling_params""",
}
_TYPES_BY_FIELD = {
    field: value_type for value_type, fields in _FIELDS.items() for field in fields.split()
}
# JSON flags whose numbers are sizes or sampling settings, under any key.
_NUMERIC_MAPS = ("json_model_override_args", "preferred_sampling_params")


def classify_flag(release: Release, path: str) -> ValueType | None:
    """Return what may be printed under `path`, a whole flag with any JSON keys after dots."""
    flag, *keys = path.split(".")
    row = release.row("flags", flag)
    if row is None:
        return None
    field, _arity, kind, _effect = row
    if keys and field in _NUMERIC_MAPS:
        return classify_model_config_key(keys[-1])
    if keys:
        return classify_name(keys[-1])
    if field in _TYPES_BY_FIELD:
        return _TYPES_BY_FIELD[field]
    if isinstance(kind, list):
        return ValueType.KEYWORD
    if kind in ("int", "float", "human_readable_int"):
        return ValueType.NUMBER
    return None
