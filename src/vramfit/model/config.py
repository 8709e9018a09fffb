"""A view of config.json that fills in class defaults and checks each value it hands out."""

import json
from functools import cache
from typing import Any

from vramfit.checkpoint.record import MAX_LAYERS, Json
from vramfit.errors import ModelError
from vramfit.files import package_data

MAX_WIDTH = 2**24
_TEXT_KEYS = ("text_config", "llm_config", "language_config", "transformer_layer_config")


@cache
def _default_rows() -> dict[bytes, bytes]:
    rows = (line.partition(b"\t") for line in package_data("config_defaults.tsv").splitlines())
    return {name: fields for name, _, fields in rows}


def class_defaults(*model_types: str) -> Json:
    """The defaults of the first of these Transformers config classes that exists."""
    found = (_default_rows().get(name.encode(errors="replace")) for name in model_types)
    defaults: Json = json.loads(next(filter(None, found), b"{}"))
    return defaults


class Config:
    def __init__(self, fields: Json, defaults: Json, where: str) -> None:
        self.fields = fields
        self.where = where
        self._defaults = defaults

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        for name in names:
            if (value := self.fields.get(name)) is not None:
                return name, value
        for name in names:
            if name not in self.fields and (value := self._defaults.get(name)) is not None:
                return name, value
        return names[0], None

    def bad(self, name: str, expected: str, value: object) -> ModelError:
        return ModelError(f"In {self.where}, {name} must be {expected}, not {str(value)[:60]}.")

    def get(self, *names: str) -> Any:
        """The first of these spellings that has a value."""
        return self._find(names)[1]

    def whole(self, name: str, value: Any, low: int = 0, high: int = MAX_WIDTH) -> int:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and low <= value <= high and value == int(value)):
            raise self.bad(name, f"a whole number from {low} to {high:,}", repr(value))
        return int(value)

    def size(self, *names: str, default: int = 0, high: int = MAX_WIDTH) -> int:
        """A size for which zero means "none". With a `default`, zero is refused."""
        name, value = self._find(names)
        return default if value is None else self.whole(name, value, min(default, 1), high)

    def required(self, *names: str, high: int = MAX_WIDTH) -> int:
        name, value = self._find(names)
        if value is None:
            raise ModelError(f"{self.where} has no {name}: is it a language model?")
        return self.whole(name, value, 1, high)

    def size_in_layer(self, index: int, *names: str) -> int:
        """A size that some families give once, and others for each layer."""
        name, value = self._find(names)
        if isinstance(value, list) and value:
            value = value[min(index, len(value) - 1)]
        return 0 if value is None else self.whole(name, value)

    def number(self, name: str, default: float) -> float:
        if (value := self.get(name)) is None:
            return default
        if not isinstance(value, int | float) or not 0 < value < 2**32:
            raise self.bad(name, "a positive number", repr(value))
        return float(value)

    def text(self, *names: str) -> str:
        name, value = self._find(names)
        if not isinstance(value, str | None):
            raise self.bad(name, "text", value)
        return value or ""

    def items(self, *names: str) -> list[Any]:
        name, value = self._find(names)
        if not isinstance(value, list | None):
            raise self.bad(name, "a list", repr(value))
        return value or []

    def per_layer(self, count: int, *names: str) -> list[Any]:
        name, _ = self._find(names)
        if 0 < len(values := self.items(*names)) < count:
            raise ModelError(
                f"In {self.where}, {name} has {len(values)} entries for {count} layers."
            )
        return values

    def table(self, *names: str, defaults: Json | None = None) -> Config:
        name, value = self._find(names)
        if not isinstance(value, dict | None):
            raise self.bad(name, "an object", repr(value))
        return Config(value or {}, defaults or {}, self.where)

    def part(self, key: str, *spellings: str) -> Config:
        """A nested model's config, such as `text_config`, with its own class's defaults."""
        nested = self.table(key, *spellings)
        # The parent's class fixes the nested class, unless it leaves that to `model_type`.
        own, inherited = nested.text("model_type"), f"{self.text('model_type')}.{key}"
        order = (inherited, own) if own in ("", self.text("model_type")) else (own, inherited)
        return Config(nested.fields, class_defaults(*order), self.where)

    def beside(self, files: dict[str, Json], name: str) -> Config:
        """Another of the checkpoint's files. It is empty if there is none."""
        return Config(files.get(name, {}), {}, self.where.removesuffix("config.json") + name)

    def with_fields(self, fields: Json) -> Config:
        return Config({**self.fields, **fields}, self._defaults, self.where)

    def layer_count(self, *names: str) -> int:
        return self.required(*names, high=MAX_LAYERS)


def overridden(fields: Json, overrides: Json) -> Json:
    """Mirrors config.model:_apply_dict_overrides: only a nested model's config is merged into."""
    merged = dict(fields)
    for key, value in overrides.items():
        nested = key.endswith("_config") and key != "quantization_config"
        if nested and isinstance(value, dict) and isinstance(fields.get(key), dict):
            value = overridden(fields[key], value)
        merged[key] = value
    return merged


def open_config(fields: Json, where: str) -> tuple[Config, Config]:
    """The whole model's config, and its language model's."""
    top = Config(fields, {}, where)
    if top.get("thinker_config"):
        whole = {key: fields[key] for key in ("architectures",) if key in fields}
        top = Config({**fields, **top.table("thinker_config").fields, **whole}, {}, where)
    model_type = top.text("model_type")
    if top.get(*_TEXT_KEYS):
        return top, top.part(*_TEXT_KEYS)
    return top, Config(top.fields, class_defaults(f"{model_type}.text_config", model_type), where)
