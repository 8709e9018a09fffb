import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launches import MODELS
from sparse_checkpoint import lay_out
from support import LLAMA, QWEN, config_of, snapshot_file

import vramfit
from vramfit import InputError, ModelError

SERVICE = """
  {name}:
    image: vllm/vllm-openai:v0.36.0
    volumes: ["./{name}:/model"]
    command: /model --max-model-len 4096
"""


def compose(*names):
    Path("compose.yaml").write_text("services:" + "".join(SERVICE.format(name=n) for n in names))


def store_released_snapshot(file_name, model, commit=None):
    """Write a snapshot as the released versions did, with no `is_host_path` member."""
    document = json.loads(snapshot_file(QWEN).read_text()) | {"model": model, "commit": commit}
    Path("vramfit-snapshots").mkdir(exist_ok=True)
    Path("vramfit-snapshots", file_name).write_text(json.dumps(document))


def write_model(directory, max_position_embeddings):
    Path(directory).mkdir(parents=True, exist_ok=True)
    config = config_of("Qwen/Qwen3-0.6B") | {"max_position_embeddings": max_position_embeddings}
    Path(directory, "config.json").write_text(json.dumps(config))


def get_max_model_len(model):
    return vramfit.check(model, gpu="h100", env={}).settings.max_model_len


def statuses(cli):
    launches = cli("gate", "compose.yaml", "--gpu", "l4", "--json").json["launches"]
    return [one.get("verdict", "error") for one in launches]


def test_two_models_mounted_at_one_path_have_a_snapshot_each(cli):
    compose("small", "large")
    shutil.copytree(MODELS / "Qwen/Qwen3-0.6B", "small")
    shutil.copytree(MODELS / "meta-llama/Llama-3.1-70B-Instruct", "large")
    assert cli("snapshot", "compose.yaml").code == 0
    for name in ("small", "large"):
        shutil.rmtree(name)
    assert statuses(cli)[1] == "fails"


def test_a_snapshot_named_after_a_mount_serves_only_where_that_is_one_model(cli):
    store_released_snapshot("model.json", "/model")
    compose("small")
    assert statuses(cli) == ["fits"]
    compose("small", "large")
    assert statuses(cli) == ["error", "error"]


@pytest.mark.parametrize(
    "text", ["See vramfit_snapshot.", '{"about": "vramfit_snapshot"}', '{"vramfit_snapshot": 2}']
)
def test_only_a_snapshot_is_replaced(text):
    Path("x").write_text(text)
    with pytest.raises(InputError, match="left as it is"):
        vramfit.snapshot(MODELS / QWEN, "x")
    assert Path("x").read_text() == text


def test_a_pipe_is_not_replaced_and_a_link_is_written_through():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="left as it is"):
        vramfit.snapshot(MODELS / QWEN, "pipe")
    Path("link").symlink_to(vramfit.snapshot(MODELS / QWEN, "real"))
    vramfit.snapshot(MODELS / LLAMA, "link")
    assert "Llama" in Path("real").read_text()


@settings(max_examples=25)
@given(
    st.lists(
        st.sampled_from(
            [
                "./a/b",
                "../a/b",
                "../../a/b",
                "a--b",
                "./.a/b",
                "./a/b.",
                "./a-/b",
                "./a/-b",
                "./a--b.",
            ]
        ),
        min_size=2,
        unique=True,
    )
)
def test_two_models_never_share_a_snapshot(monkeypatch, tmp_path, names):
    project_directory = Path(tempfile.mkdtemp(dir=tmp_path), "parent", "project")
    project_directory.mkdir(parents=True)
    monkeypatch.chdir(project_directory)
    expected_lengths = {name: 1024 * number for number, name in enumerate(names, 1)}
    for name, length in expected_lengths.items():
        write_model(name, length)
    paths = [vramfit.snapshot(name) for name in names]
    assert len(set(paths)) == len(names)
    assert [vramfit.snapshot(name) for name in names] == paths
    for name in names:
        shutil.rmtree(name)
    assert {name: get_max_model_len(name) for name in names} == expected_lengths


def test_gate_saves_a_snapshot_for_each_directory_with_one_file_name(cli, monkeypatch):
    write_model("project/models/chat", 1024)
    write_model("models/chat", 2048)
    monkeypatch.chdir("project")
    Path("serve.sh").write_text("vllm serve ./models/chat\nvllm serve ../models/chat\n")
    assert cli("snapshot", "serve.sh").code == 0
    shutil.rmtree("models")
    shutil.rmtree("../models")
    launches = vramfit.check_files(["serve.sh"], gpu="h100").launches
    assert [launch.result.settings.max_model_len for launch in launches] == [1024, 2048]


@pytest.mark.parametrize("stored_name", ["models/chat", "./models/chat", "./models/chat/"])
@pytest.mark.parametrize("other_name", ["../models/chat", "/models/chat", "models--chat"])
def test_released_snapshot_is_used_only_for_its_model(stored_name, other_name):
    store_released_snapshot("models--chat.json", stored_name)
    assert get_max_model_len("./models/chat") == get_max_model_len("models/chat") == 40960
    with pytest.raises(ModelError, match="is not used, since it is the snapshot of"):
        get_max_model_len(other_name)


def test_released_snapshot_is_updated_in_place():
    store_released_snapshot("models--chat.json", "./models/chat")
    lay_out(QWEN, Path("models/chat"))
    assert vramfit.snapshot("./models/chat") == Path("vramfit-snapshots/models--chat.json")
    assert len(list(Path("vramfit-snapshots").iterdir())) == 1


def test_hub_snapshot_and_directory_of_the_same_name_stay_separate():
    store_released_snapshot("org--name.json", "org/name", commit="a" * 40)
    with pytest.raises(ModelError):
        get_max_model_len("./org/name")
    write_model("org/name", 1024)
    assert vramfit.snapshot("./org/name") != Path("vramfit-snapshots/org--name.json")
    shutil.rmtree("org")
    assert get_max_model_len("./org/name") == 1024


@pytest.mark.parametrize("is_released", [True, False])
def test_relative_path_after_cd_does_not_use_the_root_snapshot(is_released):
    if is_released:
        store_released_snapshot("chat.json", "chat")
    else:
        write_model("chat", 1024)
        vramfit.snapshot("./chat")
        shutil.rmtree("chat")
    Path("other").mkdir()
    Path("serve.sh").write_text("cd other\nvllm serve ./chat\n")
    assert vramfit.check_files(["serve.sh"], gpu="h100").launches[0].error.kind == "model"


@pytest.mark.parametrize("argument", ["models/chat", "serve.sh"])
def test_same_relative_path_in_another_directory_is_another_model(cli, argument):
    write_model("models/chat", 1024)
    Path("prod").mkdir()
    Path("serve.sh").write_text("vllm serve models/chat\n")
    Path("prod.sh").write_text("cd prod\nvllm serve models/chat\n")
    assert cli("snapshot", argument).code == 0
    shutil.rmtree("models")
    launches = vramfit.check_files(["serve.sh", "prod.sh"], gpu="h100").launches
    assert [launch.exit_code for launch in launches] == [0, 2]


def test_snapshots_directory_in_a_subdirectory_keeps_models_separate():
    expected_lengths = {"./chat": 1024, "./ci/chat": 2048}
    for name, length in expected_lengths.items():
        write_model(name, length)
        vramfit.snapshot(name, snapshots="ci/snapshots")
        shutil.rmtree(name)
    for name, length in expected_lengths.items():
        result = vramfit.check(name, gpu="h100", snapshots="ci/snapshots")
        assert result.settings.max_model_len == length


def test_shared_snapshots_directory_keeps_projects_separate(monkeypatch, tmp_path):
    snapshots_directory = tmp_path / "shared/snapshots"
    expected_lengths = {"prod": 1024, "dev": 2048}
    for project, length in expected_lengths.items():
        write_model(tmp_path / project / "chat", length)
        monkeypatch.chdir(tmp_path / project)
        vramfit.snapshot("./chat", snapshots=snapshots_directory)
        shutil.rmtree("chat")
    for project, length in expected_lengths.items():
        monkeypatch.chdir(tmp_path / project)
        result = vramfit.check("./chat", gpu="h100", snapshots=snapshots_directory)
        assert result.settings.max_model_len == length


def test_aliased_directory_is_found_from_any_working_directory(cli):
    write_model("models/chat", 1024)
    entry = {"command": "cd /srv; vllm serve /chat", "aliases": {"/chat": "./models/chat"}}
    Path("vramfit.yaml").write_text(json.dumps({"launches": [entry]}))
    assert cli("snapshot").code == 0
    shutil.rmtree("models")
    assert vramfit.check_files(gpu="h100").launches[0].result.settings.max_model_len == 1024


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("temporary_directory", "signal_number"),
    [("cache", signal.SIGKILL), (".git", signal.SIGKILL), (None, signal.SIGTERM)],
)
def test_killed_snapshot_leaves_the_directory_unchanged(
    monkeypatch, function_name, temporary_directory, signal_number
):
    write_model("chat", 1024)
    path = vramfit.snapshot("./chat")
    expected_text = path.read_text()
    write_model("chat", 2048)
    if temporary_directory != "cache":
        monkeypatch.setenv("VRAMFIT_CACHE", "/dev/null/cache")
    if temporary_directory == ".git":
        Path(".git").mkdir()
    program = (
        f"import os, signal; os.{function_name} = lambda *_: signal.raise_signal({signal_number}); "
        "from vramfit.cli.main import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", program, "snapshot", "./chat"])
    assert result.returncode in (-signal.SIGKILL, 130)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == expected_text


def test_snapshot_without_a_usable_cache_removes_stale_temporary_files(monkeypatch):
    monkeypatch.setenv("VRAMFIT_CACHE", "/dev/null/cache")
    directory = Path("vramfit-snapshots")
    directory.mkdir()
    stale, recent, unrelated = ".a.json.0123456789ab.tmp", ".b.json.0123456789ab.tmp", ".notes.tmp"
    for name in (stale, recent, unrelated):
        (directory / name).touch()
    for name in (stale, unrelated):
        os.utime(directory / name, (0, 0))
    write_model("chat", 1024)
    vramfit.snapshot("./chat")
    assert {path.name for path in directory.iterdir()} == {"chat.json", recent, unrelated}
