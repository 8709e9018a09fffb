import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sparse_checkpoint import lay_out

from vramfit.checkpoint import folder


@pytest.fixture
def model(tmp_path):
    path = lay_out("zai-org/GLM-4.7-Flash", tmp_path / "model")
    while folder.Folder(path).identity() is None:
        time.sleep(0.01)
    return path


def entries(tmp_path):
    return list((tmp_path / "cache").iterdir())


def test_a_second_read_opens_no_shard(model, monkeypatch):
    first = folder.read_folder(model)
    monkeypatch.setattr(folder, "read_shard", None)
    assert folder.read_folder(model) == first


def test_an_edit_of_the_same_size_is_seen(model):
    folder.read_folder(model)
    config = model / "config.json"
    config.write_text(config.read_text().replace("202752", "102752"))
    assert folder.read_folder(model).files["config.json"]["max_position_embeddings"] == 102752


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-9], lambda data: data.replace(b"202752", b"102752"), lambda data: b"\xff"],
)
def test_a_corrupt_entry_is_a_miss(model, tmp_path, corrupt):
    first = folder.read_folder(model)
    (entry,) = entries(tmp_path)
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert folder.read_folder(model) == first


def test_a_cache_that_cannot_be_written(model, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert folder.read_folder(model).tensors


def test_parallel_jobs_share_one_entry(model, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(folder.read_folder, [model] * 8))
    assert all(result == results[0] for result in results)
    assert len(entries(tmp_path)) == 1
