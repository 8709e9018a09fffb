import json
import subprocess
from pathlib import Path

import pytest
from launches import MODELS
from support import QWEN, VRAMFIT


def create_environment(name, distribution, version, executable):
    prefix = Path(name).absolute()
    metadata_directory = prefix / f"lib/python3.12/site-packages/{distribution}-{version}.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
    (prefix / "bin").mkdir()
    (prefix / "bin" / executable).touch(0o755)
    return prefix


def get_checked_version(distribution, **env):
    command = [*VRAMFIT, "check", "--gpu", "h100", "--json", "--", distribution, "serve"]
    result = subprocess.run(
        [*command, MODELS / QWEN], env={"PATH": "/nonexistent"} | env, capture_output=True
    )
    return json.loads(result.stdout)[f"{distribution}_version"]


@pytest.mark.parametrize(("distribution", "version"), [("vllm", "0.21.0"), ("sglang", "0.5.12")])
def test_release_comes_from_the_interpreter_on_path(distribution, version):
    prefix = create_environment("engine", distribution, version, "python3")
    assert get_checked_version(distribution, PATH=str(prefix / "bin")) == version


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_release_comes_from_the_active_environment(variable):
    prefix = create_environment("engine", "vllm", "0.21.0", "python")
    assert get_checked_version("vllm", **{variable: str(prefix)}) == "0.21.0"


def test_linked_script_wins_over_the_interpreter():
    tool = create_environment("tool", "vllm", "0.25.0", "vllm")
    active = create_environment("active", "vllm", "0.21.0", "python")
    (active / "bin/vllm").symlink_to(tool / "bin/vllm")
    assert get_checked_version("vllm", PATH=str(active / "bin")) == "0.25.0"


@pytest.mark.parametrize("metadata", ["", "Name: vllm\n"])
def test_incomplete_metadata_is_skipped(metadata):
    broken = create_environment("broken", "vllm", "0.25.0", "python")
    next(broken.rglob("METADATA")).write_text(metadata)
    working = create_environment("working", "vllm", "0.21.0", "python")
    env = {"VIRTUAL_ENV": str(broken), "CONDA_PREFIX": str(working)}
    assert get_checked_version("vllm", **env) == "0.21.0"
