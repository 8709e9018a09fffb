"""What vramfit keeps of a checkpoint. The cache and snapshots store exactly this."""

import json
from enum import Enum, auto
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

MAX_LAYERS = 4096
Size = Annotated[int, Meta(ge=0, le=2**50)]
Json = dict[str, Any]


class Tensor(Struct, frozen=True, array_like=True):
    """Tensors that differ only in their layer (`#` in the name) and their expert (`*`)."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    layers: tuple[Size, ...]  # empty outside numbered layers
    count: Annotated[int, Meta(ge=1, le=2**50)]  # in each layer


class Checkpoint(Struct, frozen=True):
    files: dict[str, Json]  # config.json and the quantization and processor files, by name
    tensors: tuple[Tensor, ...] = ()  # empty where there were no headers
    shard_bytes: tuple[Size, ...] = ()
    commit: str | None = None


class Origin(Enum):
    CURRENT = auto()  # a local file, or the commit that the revision names on the Hub
    OFFLINE_CACHE = auto()
    CACHE_AFTER_HUB_ERROR = auto()


class LoadedCheckpoint(Struct, frozen=True):
    checkpoint: Checkpoint
    origin: Origin = Origin.CURRENT
    notes: tuple[str, ...] = ()


def to_json(checkpoint: Checkpoint) -> bytes:
    # The standard library's JSON, since configs hold `Infinity`.
    return json.dumps(msgspec.to_builtins(checkpoint), separators=(",", ":")).encode()


def from_json(data: bytes) -> Checkpoint:
    return msgspec.convert(json.loads(data), Checkpoint)
