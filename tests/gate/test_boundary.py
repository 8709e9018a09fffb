"""The contents of a file outside the repository never reach a report."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from launches import MODELS
from support import QWEN, VRAMFIT

import vramfit

MODEL = str(MODELS / QWEN)
IMAGE = "vllm/vllm-openai:v0.36.0"
# Each names a model that does not exist, which an error would quote.
OUTSIDE_FILES = {
    "a.txt": "/CANARY",
    "a.env": "TOKEN=/CANARY\n",
    "a.sh": "vllm serve /CANARY\n",
    "config.yaml": "model: /CANARY\n",
    "sglang.yaml": "model-path: /CANARY\n",
    "rows.json": '{"MODEL": "/CANARY"}',
    "compose.yaml": f"services: {{chat: {{image: '{IMAGE}', command: /CANARY}}}}",
    "Dockerfile": f'FROM {IMAGE}\nCMD ["/CANARY"]\n',
    "ray.yaml": "model_loading_config: {model_source: /CANARY}",
    "CANARY.bin": "",
}
SHELL_SERVICE = {"image": IMAGE, "entrypoint": ["sh", "-c", "vllm serve $$TOKEN"]}


def format_compose(service):
    return json.dumps({"services": {"chat": service}})


def format_gate_file(**entry):
    return json.dumps({"launches": [entry]})


# A launch file, whose OUT is the directory of OUTSIDE_FILES.
LAUNCH_FILES = [
    ("a.sh", "source OUT/a.env\nvllm serve $TOKEN"),
    ("a.sh", "cd OUT\n. ./a.env\nvllm serve $TOKEN"),
    ("a.sh", 'vllm serve "$(cat OUT/a.txt)"'),
    ("a.sh", 'vllm serve "$(<OUT/a.txt)"'),
    ("a.sh", "read M < OUT/a.txt\nvllm serve $M"),
    ("a.sh", 'vllm serve "$(grep C OUT/a.txt)"'),
    ("a.sh", 'cp OUT/a.txt b\nvllm serve "$(cat b)"'),
    ("a.sh", """bash -c 'vllm serve "$(cat OUT/a.txt)"' /x"""),
    ("a.sh", "vllm serve OUT/*.bin"),
    ("a.sh", f"bash OUT/a.sh\nvllm serve {MODEL}"),
    ("a.sh", f"source OUT/a.sh\nvllm serve {MODEL}"),
    ("a.sh", "vllm serve --config OUT/config.yaml"),
    ("a.sh", "python -m sglang.launch_server --config OUT/sglang.yaml"),
    ("a.sh", f"docker run --env-file OUT/a.env --entrypoint sh {IMAGE} -c 'vllm serve $TOKEN'"),
    ("a.service", "[Service]\nEnvironmentFile=OUT/a.env\nExecStart=vllm serve ${TOKEN}"),
    ("compose.yaml", format_compose(SHELL_SERVICE | {"env_file": "OUT/a.env"})),
    (
        "compose.yaml",
        format_compose(SHELL_SERVICE | {"env_file": [{"path": "OUT/a.env", "required": False}]}),
    ),
    ("compose.yaml", format_compose({"extends": {"file": "OUT/compose.yaml", "service": "chat"}})),
    ("compose.yaml", format_compose({"build": "OUT"})),
    (
        "compose.yaml",
        format_compose(
            {"image": IMAGE, "volumes": ["OUT:/c"], "command": "--config /c/config.yaml"}
        ),
    ),
    ("compose.yaml", '{"include": ["OUT/compose.yaml"]}'),
    ("ray.yaml", '{"name": "vllm", "llm_configs": ["OUT/ray.yaml"]}'),
    ("vramfit.yaml", format_gate_file(script="OUT/a.sh")),
    ("vramfit.yaml", format_gate_file(command="vllm serve $MODEL", matrix="OUT/rows.json")),
    (
        "vramfit.yaml",
        format_gate_file(command="source /e; vllm serve $TOKEN", aliases={"/e": "OUT/a.env"}),
    ),
]


def write_outside_files(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in OUTSIDE_FILES.items():
        (directory / name).write_text(text)


@pytest.fixture(autouse=True)
def create_directories(isolated):
    write_outside_files(Path("outside"))
    Path("repository").mkdir()


@pytest.mark.parametrize(("name", "text"), LAUNCH_FILES)
def test_file_inside_the_repository_is_read(cli, name, text):
    write_outside_files(Path("repository/inside"))
    Path("repository", name).write_text(text.replace("OUT", "./inside"))
    assert "CANARY" in cli("gate", f"repository/{name}", "--gpu", "h100", "--json").out


@pytest.mark.parametrize(("name", "text"), LAUNCH_FILES)
@pytest.mark.parametrize("route", ["../outside", "absolute", "./link", "./.git"])
def test_file_outside_the_repository_is_not_read(cli, name, text, route):
    if route == "absolute":
        route = str(Path("outside").absolute())
    if route == "./.git":
        write_outside_files(Path("repository/.git"))
    Path("repository/link").symlink_to("../outside")
    Path("repository", name).write_text(text.replace("OUT", route))
    for target in ("repository", f"repository/{name}"):
        result = cli("gate", target, "--gpu", "h100", "--json")
        assert result.code in (2, 3)
        assert "CANARY" not in result.text + cli("snapshot", target).text


@pytest.mark.parametrize(
    ("link", "target"),
    [("serve.sh", "a.sh"), (".env", "a.env"), ("compose.override.yaml", "compose.yaml")],
)
def test_link_to_an_outside_file_is_not_followed(cli, link, target):
    service = {"image": IMAGE, "command": f"${{TOKEN:-{MODEL}}}"}
    Path("repository/compose.yaml").write_text(format_compose(service))
    Path("repository", link).symlink_to(f"../outside/{target}")
    result = cli("gate", "repository", "--gpu", "h100")
    assert result.code in (2, 3)
    assert "resolves outside the repository" in result.text
    assert "CANARY" not in result.text


def test_boundary_is_the_git_work_tree():
    Path("repository/deploy").mkdir()
    Path("repository/site.env").write_text(f"MODEL={MODEL}")
    Path("repository/deploy/a.sh").write_text("source ../site.env\nvllm serve $MODEL")
    assert vramfit.check_files(["repository/deploy"], gpu="h100").exit_code == 3
    Path("repository/.git").mkdir()
    assert vramfit.check_files(["repository/deploy"], gpu="h100").exit_code == 0


def test_generated_gate_file_may_name_a_script_in_a_git_work_tree(monkeypatch):
    Path("checkout/.git").mkdir(parents=True)
    Path("checkout/deploy").mkdir()
    Path("checkout/site.yaml").write_text(f"model: {MODEL}")
    Path("checkout/deploy/a.sh").write_text("vllm serve --config ../site.yaml")
    Path("checkout/b.sh").write_text("source ../outside/a.env\nvllm serve $TOKEN")
    scripts = ["checkout/deploy/a.sh", "checkout/b.sh", "outside/a.sh"]
    entries = [{"script": str(Path(script).absolute())} for script in scripts]
    Path("repository/vramfit.yaml").write_text(json.dumps({"launches": entries}))

    def get_exit_codes(*files):
        return [launch.exit_code for launch in vramfit.check_files(files, gpu="h100").launches]

    monkeypatch.chdir("repository")
    assert get_exit_codes("vramfit.yaml") == [0, 3, 2]
    assert get_exit_codes() == get_exit_codes(".") == [2, 2, 2]
    Path(".git").mkdir()
    assert get_exit_codes("vramfit.yaml") == [2, 2, 2]


def test_alias_on_the_command_line_allows_an_outside_file():
    config_path = Path("outside/site.yaml").absolute()
    config_path.write_text(f"model: {MODEL}")
    Path("repository/a.sh").write_text(f"vllm serve --config {config_path}")
    aliases = {str(config_path): str(config_path)}
    assert vramfit.check_files(["repository"], gpu="h100").exit_code == 3
    assert vramfit.check_files(["repository"], gpu="h100", aliases=aliases).exit_code == 0


def test_typed_command_reads_any_config_file_and_a_log_does_not(cli, monkeypatch):
    monkeypatch.chdir("repository")
    command = ["python", "-m", "sglang.launch_server", "--config", "../outside/sglang.yaml"]
    assert "CANARY" in cli("check", "--gpu", "h100", "--", *command).text
    Path("../outside/sglang.yaml").write_text("CANARY: 1\nsecond-key-canary: 1")
    Path("a.log").write_text(
        f"$ {' '.join(command)} --model-path {MODEL}\n"
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
    )
    assert "resolves outside the repository" in cli("explain", "a.log", "--gpu", "h100").text


def test_outside_script_that_names_an_engine_is_not_skipped():
    Path("outside/run.sh").write_text("ENGINE=vllm\n$ENGINE serve /CANARY")
    Path("repository/a.sh").write_text(f"bash ../outside/run.sh\nvllm serve {MODEL}")
    launches = vramfit.check_files(["repository"], gpu="h100").launches
    assert [launch.result.verdict for launch in launches] == ["unknown", "fits"]


def test_alias_replaces_an_outside_env_file(monkeypatch):
    monkeypatch.chdir("repository")
    Path("empty.env").touch()
    service = {"image": IMAGE, "command": MODEL, "env_file": "../outside/a.env"}
    Path("compose.yaml").write_text(format_compose(service))
    aliases = {"../outside/a.env": "empty.env"}
    assert vramfit.check_files(["compose.yaml"], gpu="h100", aliases=aliases)
    command = f"docker run --env-file ../outside/a.env {IMAGE} {MODEL}"
    assert vramfit.check(args=command, gpu="h100", aliases=aliases)


@pytest.mark.parametrize(
    ("target", "exit_code"),
    [("outside/a.json", 2), ("outside/blobs/0a", 2), ("outside/models--a--b/blobs/0a", 0)],
)
def test_snapshot_does_not_copy_a_linked_outside_file(cli, monkeypatch, target, exit_code):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).write_text('{"auth": "CANARY"}')
    shutil.copytree(MODEL, "repository/model")
    Path("repository/model/preprocessor_config.json").symlink_to(Path(target).absolute())
    Path("repository/a.sh").write_text("vllm serve ./model")
    assert cli("snapshot", "repository").code == exit_code
    monkeypatch.chdir("repository")
    assert cli("snapshot", "./model").code == exit_code


def test_gate_reads_a_script_from_standard_input():
    command = [*VRAMFIT, "gate", "/dev/stdin", "--gpu", "h100"]
    assert subprocess.run(command, input=f"vllm serve {MODEL}".encode()).returncode == 0
