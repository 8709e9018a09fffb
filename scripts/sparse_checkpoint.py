"""Write a snapshot out as a checkpoint folder. The shards are sparse, so they take no disk."""

import json
from collections.abc import Iterator
from pathlib import Path

from vramfit.checkpoint.headers import tensor_bytes
from vramfit.checkpoint.record import Checkpoint
from vramfit.checkpoint.snapshot import read_snapshot
from vramfit.checkpoint.snapshot_directory import get_default_path

SNAPSHOTS = Path(__file__).resolve().parent.parent / "fixtures" / "snapshots"
Tensors = dict[str, tuple[str, tuple[int, ...]]]


def snapshot_of(model: str) -> Checkpoint:
    return read_snapshot(get_default_path(SNAPSHOTS, model, None))


def unfolded(checkpoint: Checkpoint, expert_factor: int = 1) -> Tensors:
    def names() -> Iterator[tuple[int, int, str, str, tuple[int, ...]]]:
        for t in checkpoint.tensors:
            for layer in t.layers or (-1,):
                for expert in range(t.count * expert_factor if "*" in t.name else 1):
                    name = t.name.replace("#", str(layer)).replace("*", str(expert))
                    yield layer, expert, name, t.dtype, t.shape

    return {name: (dtype, shape) for _, _, name, dtype, shape in sorted(names())}


def write_shard(path: Path, tensors: Tensors) -> int:
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        offsets = [end, end := end + tensor_bytes(dtype, shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return end


def write_folder(folder: Path, files: dict, tensors: Tensors, shards: int = 2) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    names, weight_map, total = list(tensors), {}, 0
    for number in range(shards):
        shard = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        own = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        total += write_shard(folder / shard, {name: tensors[name] for name in own})
        weight_map |= dict.fromkeys(own, shard)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder


def lay_out(model: str, folder: Path, shards: int = 2) -> Path:
    checkpoint = snapshot_of(model)
    return write_folder(folder, checkpoint.files, unfolded(checkpoint), shards)
