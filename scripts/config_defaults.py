"""Rebuild the table of config class defaults. It needs `pip install transformers`.

python scripts/config_defaults.py
"""

import dataclasses
import json
from contextlib import suppress

from config_fields import FIELDS, PACKAGE
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

NOT_DEFAULTS = {"architectures", "dtype", "model_type"}
# Towers that a served model may name in its `vision_config`.
TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model", "pixtral")


def defaults_of(config_class: type) -> dict:
    defaults = {
        field.name: field.default
        for field in dataclasses.fields(config_class)
        if field.name in FIELDS - NOT_DEFAULTS and isinstance(field.default, int | float | str)
    }
    # Many classes keep their pattern of sliding layers in code: read it off an instance.
    with suppress(Exception):
        kinds = config_class().layer_types
        period = kinds.index("full_attention") + 1
        if period > 1 and kinds[:period].count("sliding_attention") == period - 1:
            defaults["sliding_window_pattern"] = period
    return defaults


def main() -> None:
    served = json.loads((PACKAGE / "engines" / "vllm" / "data" / "architectures.json").read_text())
    tables = [
        table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")
    ]
    model_types = {t for table in tables for t, name in table.items() if str(name) in served}
    rows = {}
    for model_type in filter(CONFIG_MAPPING.__contains__, (*model_types, *TOWERS)):
        config_class = CONFIG_MAPPING[model_type]
        rows[model_type] = defaults_of(config_class)
        for key in {"text_config", "vision_config"} & set(config_class.sub_configs):
            with suppress(Exception):  # some classes cannot be built from their defaults
                rows[f"{model_type}.{key}"] = defaults_of(type(getattr(config_class(), key)))
    lines = (
        f"{name}\t{json.dumps(row, separators=(',', ':'))}\n"
        for name, row in sorted(rows.items())
        if row
    )
    (PACKAGE / "data" / "config_defaults.tsv").write_text("".join(lines))


if __name__ == "__main__":
    main()
