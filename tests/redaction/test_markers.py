"""A marker in an unclassified position of a launch appears in no output."""

import json
import shlex
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from launches import MODELS
from support import QWEN

from vramfit.report.gate import FORMATS

MARKER = "Zq7marker"
MODEL = str(MODELS / QWEN)  # It fails on an L4 with either engine, so reports have fixes.
PROGRAMS = {"vllm": ["vllm", "serve"], "sglang": ["python3", "-m", "sglang.launch_server"]}
MODEL_FLAGS = {"vllm": "--model", "sglang": "--model-path"}
IMAGES = {"vllm": "vllm/vllm-openai:v0.36.0", "sglang": "lmsysorg/sglang:v1.0.1"}
UNCLASSIFIED_FLAGS = {
    "vllm": """
        --api-key --api_key --api-k --hf-token --hf-tok --ssl-keyfile --otlp-traces-endpoint --host
        --middleware --lora-modules --tool-server --root-path --additional-config --worker-cls
        --watermark-config.key --model-loader-extra-config.s3_secret_access_key --no-such-flag
        --kv-transfer-config.kv_ip --kv-events-config.endpoint""",
    "sglang": """
        --api-key --api --admin --admin-api-key --ssl-keyfile-password --dist-init-addr --host
        --otlp-traces-endpoint --hicache-storage-backend-extra-config --tool-server --lora-paths
        --remote-instance-weight-loader-seed-instance-ip --no-such-flag""",
}
# A classified JSON flag, and the members that it needs.
JSON_FLAGS = {
    "vllm": [
        ("--hf-overrides", {}),
        ("--default-chat-template-kwargs", {}),
        ("--model-loader-extra-config", {}),
    ],
    "sglang": [
        ("--json-model-override-args", {}),
        ("--model-loader-extra-config", {}),
        ("--preferred-sampling-params", {}),
    ],
}
CLASSIFIED_FLAGS = {
    "vllm": ["--port 8000", "--load-format auto", "--dtype auto", "--served-model-name chat"],
    "sglang": ["--port 8000", "--revision main", "--dtype auto", "--served-model-name chat"],
}

VALUES = st.sampled_from(
    [
        MARKER,
        f"{MARKER}0123456789",
        f"Authorization=Basic {MARKER}",
        f"https://hooks.example/services/{MARKER}",
        f"postgres://ann:{MARKER}@db/main",
        f"/a/{MARKER}+b==",
        f"{MARKER}.corp.example:9000",
        json.dumps({"header": MARKER}),
    ]
)
NAMES = st.one_of(
    st.sampled_from(
        """PGPASSWORD HF_TOKEN_PROD GITHUB_PAT OTEL_EXPORTER_OTLP_HEADERS SLACK_WEBHOOK VLLM_API_KEY
        SGLANG_HOST_IP SGLANG_ADMIN_API_KEY NCCL_COMM_ID MODEL_TOKEN API_TOKENS DSN
        HF_TOKEN_BACKEND API_KEY_MODEL WEBHOOK_PATH""".split()  # noqa: SIM905
    ),
    st.from_regex(r"[A-Z]{1,6}_[QXZ]{2}", fullmatch=True),
)


@st.composite
def generate_launch(draw):
    """Return an engine, its arguments and its environment, with the marker in one position."""
    engine = draw(st.sampled_from(list(PROGRAMS)))
    value = draw(VALUES)
    flag = draw(st.sampled_from(UNCLASSIFIED_FLAGS[engine].split()))
    args = [MODEL_FLAGS[engine], MODEL]
    env = {}
    match draw(st.sampled_from(["variable", "variable", "flag", "=", "json", "joined", "stray"])):
        case "variable":
            env[draw(NAMES)] = value
        case "flag":
            args += [flag, value]
        case "=":
            args.append(f"{flag}={value}")
        case "json":
            json_flag, members = draw(st.sampled_from(JSON_FLAGS[engine]))
            member = draw(st.sampled_from([value, [value], {"inner": value}]))
            args += [json_flag, json.dumps(members | {draw(NAMES).lower(): member})]
        case "joined":  # a manifest's list item with several arguments
            args += draw(st.sampled_from(["", *CLASSIFIED_FLAGS[engine]])).split()
            args[-1] += f" {flag} {value}"
        case "stray":  # a value with a space that was not quoted
            args = [MODEL, flag, "first", value]
    return engine, args, env


def to_assignments(env):
    return [f"{name}={value}" for name, value in env.items()]


def to_keywords(args):
    """Return `args` as an engine's keyword arguments."""
    keywords = {}
    name = "model"
    for word in args:
        if word.startswith("--"):
            name, _, keywords[name] = word[2:].partition("=")
        else:
            keywords[name] = word
    return keywords


def format_script(engine, args, env):
    exports = "".join(f"export {shlex.quote(assignment)}\n" for assignment in to_assignments(env))
    return exports + shlex.join([*PROGRAMS[engine], *args]) + "\n"


def build_container(engine, args, env):
    return {
        "name": "main",
        "image": IMAGES[engine],
        "command": PROGRAMS[engine],
        "args": args,
        "env": [{"name": name, "value": value} for name, value in env.items()],
    }


def build_docker_args(engine, args, env):
    program, *program_args = PROGRAMS[engine]
    options = [word for assignment in to_assignments(env) for word in ("-e", assignment)]
    image = IMAGES[engine]
    return ["docker", "run", *options, "--entrypoint", program, image, *program_args, *args]


def build_files(engine, args, env):
    """Return each file format's files, by name. The first file of each is the one to gate."""
    command = [*PROGRAMS[engine], *args]
    script = format_script(engine, args, env)
    assignments = to_assignments(env)
    env_file = "\n".join(assignments)
    container = build_container(engine, args, env)
    service = {"image": IMAGES[engine], "entrypoint": command}
    keywords = to_keywords(args)
    recipe = {
        "model": {"path": MODEL, "container": IMAGES[engine]},
        "backend": {f"{engine}_config": {"aggregated": keywords}, "aggregated_environment": env},
    }
    files = {
        "script": {"a.sh": script},
        "sourced file": {"a.sh": "source b.sh", "b.sh": script},
        "split assignment": {"a.sh": f"A={shlex.quote(env_file)}\n$A {shlex.join(command)}"},
        "docker": {"a.sh": shlex.join(build_docker_args(engine, args, env))},
        "compose": {"compose.yaml": {"services": {"chat": service | {"environment": env}}}},
        "env_file": {
            "compose.yaml": {"services": {"chat": service | {"env_file": "a.env"}}},
            "a.env": env_file,
        },
        "kubernetes": {"a.yaml": {"kind": "Pod", "spec": {"containers": [container]}}},
        "kserve": {
            "a.yaml": {
                "kind": "LLMInferenceService",
                "spec": {"model": {"uri": MODEL}, "template": {"containers": [container]}},
            }
        },
        "dockerfile": {
            "Dockerfile": f"FROM {IMAGES[engine]}\n"
            + "".join(f"ENV {name}={shlex.quote(value)}\n" for name, value in env.items())
            + f"ENTRYPOINT {json.dumps(command)}\n"
        },
        "systemd": {
            "a.service": f"[Service]\nEnvironment={shlex.join(assignments)}\n"
            f"ExecStart={shlex.join(command)}\n"
        },
        "markdown": {"a.md": f"```bash\n{script}```\n"},
        "srt-slurm": {"a.yaml": recipe},
        "config": {
            "a.sh": format_script(engine, ["--config", "b.yaml"], env),
            "b.yaml": keywords,
        },
        "vars": {"vramfit.yaml": {"launches": [{"command": shlex.join(command), "vars": env}]}},
        "matrix": {"vramfit.yaml": {"launches": [{"command": shlex.join(command), "matrix": env}]}},
        "python": {
            "a.py": "import os, sglang, vllm\n"
            + "".join(f"os.environ[{name!r}] = {value!r}\n" for name, value in env.items())
            + f"{'vllm.LLM' if engine == 'vllm' else 'sglang.Engine'}(**{keywords!r})\n"
        },
    }
    model_spec = {
        "repository": "vllm/vllm-openai",
        "tag": "v0.36.0",
        "modelURL": MODEL,
        "requestGPU": 1,
        "env": container["env"],
        "vllmConfig": {"extraArgs": args[1:] if args[0] == MODEL else args},
    }
    files["helm"] = {"values.yaml": {"servingEngineSpec": {"modelSpec": [model_spec]}}}
    ray_config = {
        "model_loading_config": {"model_source": MODEL},
        "engine_kwargs": keywords,
        "runtime_env": {"env_vars": env},
    }
    files["ray"] = {"a.yaml": {"llm_configs": [ray_config]}}
    return files


def write_files(files, tmp_path):
    directory = Path(tempfile.mkdtemp(dir=tmp_path))
    for name, content in files.items():
        text = content if isinstance(content, str) else yaml.safe_dump(content)
        (directory / name).write_text(text)
    return directory / next(iter(files))


def assert_no_marker(result):
    assert "bug in vramfit" not in result.text
    assert MARKER.lower() not in result.text.lower()


FILE_FORMATS = list(build_files("vllm", [MODEL], {}))


@pytest.mark.parametrize("file_format", FILE_FORMATS)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_each_generated_file_format_has_a_launch(cli, tmp_path, file_format, engine):
    if engine == "sglang" and file_format in ("helm", "ray"):
        engine = "vllm"  # these formats have no other engine
    files = build_files(engine, [MODEL_FLAGS[engine], MODEL], {"PGPASSWORD": MARKER})
    result = cli("gate", write_files(files[file_format], tmp_path), "--gpu", "l4", "--json")
    is_analyzed = file_format != "split assignment" and (engine, file_format) != (
        "sglang",
        "python",
    )
    assert result.json["launches"][0]["verdict"] == ("fails" if is_analyzed else "unknown")
    assert_no_marker(result)


@pytest.mark.parametrize("file_format", FILE_FORMATS)
@settings(max_examples=max(settings.default.max_examples // 5, 1))
@given(launch=generate_launch())
def test_gate_and_snapshot_never_print_the_marker(cli, tmp_path, file_format, launch):
    path = write_files(build_files(*launch)[file_format], tmp_path)
    for output_format in ("table", *FORMATS):
        assert_no_marker(cli("gate", path, "--gpu", "l4", "--format", output_format))
    assert_no_marker(cli("snapshot", path))


@given(
    launch=generate_launch(), is_container=st.booleans(), option=st.sampled_from(["-v", "--json"])
)
def test_check_fit_and_explain_never_print_the_marker(cli, launch, is_container, option):
    engine, args, env = launch
    command = [*to_assignments(env), *PROGRAMS[engine], *args]
    if is_container:
        command = build_docker_args(engine, args, env)
    assert_no_marker(cli("check", "--gpu", "l4", option, "--", *command))
    assert_no_marker(cli("fit", "--gpu", "l4", "--json", "--", *command))
    errors = {
        "vllm": "ValueError: No available memory for the cache blocks.",
        "sglang": "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
    }
    Path("a.log").write_text(f"$ {shlex.join(command)}\n{errors[engine]}\n")
    assert_no_marker(cli("explain", "a.log", "--gpu", "l4", option))
