"""Read a checkpoint from a folder or a Hub repository: pick its files, and fold them."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, Protocol

import msgspec

from vramfit.checkpoint.headers import InconsistentHeader, Shard, Signature, fold_layers
from vramfit.checkpoint.record import Checkpoint, Json
from vramfit.errors import ModelError
from vramfit.units import MIB

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SIDE_FILES = (
    "hf_quant_config.json", "quantize_config.json", "quant_config.json", "preprocessor_config.json",
    "processor_config.json", "video_preprocessor_config.json", "sentence_bert_config.json",
    "modules.json",
)  # fmt: skip
MAX_CONFIG_BYTES = 64 * MIB
MAX_INDEX_BYTES = 1024 * MIB
MAX_SHARDS = 20_000
Progress = Callable[[int, int], None]
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*(\.|$)")
_NUMBERED = re.compile(r"-of-(\d{1,9})\.safetensors$")
_OTHER_KINDS = (
    ("adapter_config.json", "only a LoRA adapter", "Check its base model, with --enable-lora."),
    (".gguf", "GGUF files", "vramfit sizes safetensors checkpoints: give the original repository."),
    ("model_index.json", "a Diffusers pipeline", "vramfit sizes language models."),
    ("params.json", "a model in Mistral's format alone", "Give its Transformers-format copy."),
)


class Source(Protocol):
    label: str

    @property
    def names(self) -> Collection[str]:
        """The files, with `/` between folders."""

    def read(self, name: str, limit_bytes: int) -> bytes: ...

    def read_shards(self, names: list[str]) -> Iterator[Shard]: ...

    def may_skip_index(self) -> bool:
        """Whether `index_agrees` is a cheaper way to check the index than reading it."""

    def index_agrees(self) -> bool:
        """With the shards that were read."""


def _first_expert_only(value: Any) -> Any:
    """A per-module quantization map repeats itself for each expert, to 6 MB."""
    if isinstance(value, dict):
        return {k: _first_expert_only(v) for k, v in value.items() if not _LATER_EXPERT.search(k)}
    if isinstance(value, list):
        return [v for v in value if not (isinstance(v, str) and _LATER_EXPERT.search(v))]
    return value


def _read_json(source: Source, name: str) -> Json:
    try:
        value = _first_expert_only(json.loads(source.read(name, MAX_CONFIG_BYTES)))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source.label}/{name} is not valid JSON: {error}.") from None
    if name == "modules.json":  # its presence alone marks a sentence-transformers model
        return {}
    if not isinstance(value, dict):
        raise ModelError(f"{source.label}/{name} must hold a JSON object.")
    return value


def _refuse_other_kinds(source: Source) -> None:
    for suffix, kind, tip in _OTHER_KINDS:
        has_kind = any(name.endswith(suffix) for name in source.names)
        has_shards = any(name.endswith((".safetensors", ".bin")) for name in source.names)
        if has_kind and (CONFIG not in source.names or (suffix == ".gguf" and not has_shards)):
            raise ModelError(f"{source.label} holds {kind}.", tip)
    if CONFIG not in source.names:
        raise ModelError(
            f"{source.label} has no {CONFIG}, so it is not a model that vramfit can read."
        )


class _TensorName:
    pass


class _ShardName:
    pass


class _Index(msgspec.Struct):
    weight_map: dict[_TensorName, _ShardName]


def _read_index(source: Source) -> tuple[Counter[str], array[int]]:
    """Tensors in each shard, and their names' hashes.

    The map itself, 50 MB for Kimi, is never built.
    """
    shards: list[str] = []
    known: dict[str, str] = {}
    hashes = array("q")
    tensor, shard = _TensorName(), _ShardName()

    def visit(kind: type, text: Any) -> object:
        if kind is _TensorName:
            hashes.append(hash(text))
            return tensor
        shards.append(known.setdefault(str(text), str(text)))
        return shard

    try:
        msgspec.json.decode(source.read(INDEX, MAX_INDEX_BYTES), type=_Index, dec_hook=visit)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{source.label}/{INDEX} is not a valid index: {error}.") from None
    return Counter(shards), hashes


def _unlisted_shards(source: Source) -> list[str]:
    """What is loaded without an index."""
    present = sorted(name for name in source.names if name.endswith(".safetensors"))
    top = [name for name in present if "/" not in name and not name.startswith(("adapter_", "."))]
    # `consolidated` holds the same weights again, in Mistral's layout.
    return [name for name in top if not name.startswith("consolidated")] or top


def _series_length(names: list[str]) -> int | None:
    """What these shards' names say their number is."""
    counts = {match[1] for name in names if (match := _NUMBERED.search(name))}
    return int(counts.pop()) if len(counts) == 1 else None


def _pick_shards(source: Source) -> tuple[list[str], array[int]]:
    """Mirrors model_loader.default_loader:_prepare_weights."""
    plain = _unlisted_shards(source)
    if INDEX not in source.names or not any(name.endswith(".safetensors") for name in source.names):
        if len(plain) < (expected := _series_length(plain) or 0):
            raise ModelError(
                f"{source.label} has {len(plain)} of its {expected} shards.", "Finish the download."
            )
        return plain, array("q")
    listed, hashes = _read_index(source)
    for name in listed:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise ModelError(f"{source.label}/{INDEX} points outside the folder, at {name}.")
    missing = [name for name in listed if name not in source.names]
    if len(missing) == len(listed) and plain and plain[0].startswith("consolidated"):
        return plain, array("q")
    if missing:
        raise ModelError(
            f"{source.label} lacks the shard {missing[0]}, which its index lists "
            f"({len(missing)} of {len(listed)} are missing).",
            "Finish the download.",
        )
    return sorted(listed), hashes


def _check_index(source: Source, listed: array[int], found: array[int]) -> None:
    if sum(listed) == sum(found) or not (absent := set(listed).difference(found)):
        return
    names = json.loads(source.read(INDEX, MAX_INDEX_BYTES))["weight_map"]
    name = next(name for name in names if hash(name) in absent)
    raise ModelError(
        f"The index of {source.label} disagrees with its shards: it lists {len(absent)} tensors "
        f"that none holds, such as {name}.",
        "Download the index and the shards again, from one revision.",
    )


def _read_shards(
    source: Source, names: list[str], progress: Progress | None
) -> tuple[Checkpoint, array[int]]:
    """The tensors, and their names' hashes."""
    if len(names) > MAX_SHARDS:
        raise ModelError(f"{source.label} has more shards than the limit of {MAX_SHARDS:,}.")
    counts: Counter[Signature] = Counter()
    hashes, sizes = array("q"), []
    for shard in source.read_shards(names):
        for signature, count in shard.counts.items():
            if ".*." in signature[0]:  # experts are spread over shards
                counts[signature] += count
            else:  # any other tensor that recurs is loaded over itself
                counts[signature] = count
        hashes += shard.name_hashes
        sizes.append(shard.size_bytes)
        if progress:
            progress(len(sizes), len(names))
    return Checkpoint({}, fold_layers(counts.items()), tuple(sizes)), hashes


def _read_tensors(source: Source, progress: Progress | None) -> Checkpoint:
    series = [name for name in _unlisted_shards(source) if _NUMBERED.search(name)]
    if INDEX in source.names and _series_length(series) == len(series) and source.may_skip_index():
        with suppress(InconsistentHeader):  # the index may not list that shard
            tensors, _ = _read_shards(source, series, progress)
            if source.index_agrees():
                return tensors
    names, listed = _pick_shards(source)
    tensors, found = _read_shards(source, names, progress)
    _check_index(source, listed, found)
    return tensors


def read_checkpoint(source: Source, commit: str | None, progress: Progress | None) -> Checkpoint:
    _refuse_other_kinds(source)
    names = [name for name in (CONFIG, *SIDE_FILES) if name in source.names]
    files = {name: _read_json(source, name) for name in names}
    return msgspec.structs.replace(_read_tensors(source, progress), files=files, commit=commit)
