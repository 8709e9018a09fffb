"""Each kind of file gives the launch that its own tool would start."""

# ruff: noqa: E501  (a sample file reads best whole)
import json
from pathlib import Path

import pytest

from vramfit.discovery.command import Command
from vramfit.discovery.text import shown
from vramfit.gate.jobs import Reader

IMAGE = "vllm/vllm-openai:v0.30.0"
SHELL = "vllm serve m -tp ${N:-1}"
POD = "kind: Pod\nspec:\n  containers:\n  - {{image: '" + IMAGE + "', {}}}\n"


def found_in(files, **supplied):
    """The launches of the first file."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    jobs = [job for jobs in Reader(supplied, {}).groups([next(iter(files))]) for job in jobs]
    assert all(isinstance(job.found, Command) for job in jobs), jobs
    return [job.found for job in jobs]


def service(**keys):
    return json.dumps({"services": {"a": {"image": IMAGE, **keys}}})


IN_SHELL = {"entrypoint": ["sh", "-c", SHELL.replace("$", "$$")]}
TWO_WAYS = {
    "docker attached": {"a.sh": f"docker run -dit -eN=2 -p80:80 --entrypoint=sh {IMAGE} -c '{SHELL}'"},
    "docker env file": {"a.sh": f"docker run --env-file e --entrypoint sh {IMAGE} -c '{SHELL}'", "e": "N=2"},
    "docker mount": {
        "a.sh": f"docker run --mount type=bind,src=./s,dst=/s -e N=2 --entrypoint bash {IMAGE} /s/go.sh",
        "s/go.sh": SHELL,
    },
    "apptainer exec": {"a.sh": f"APPTAINERENV_N=2 apptainer exec --nv -e x.sif sh -c '{SHELL}'"},
    "apptainer run": {"a.sh": f"singularity run --nv -B /a:/a docker://{IMAGE} m -tp 2"},
    "dynamo": {"a.sh": "python -m dynamo.vllm m --is-decode-worker -tp 2 --dyn-tool-call-parser x"},
    "child script": {"a.sh": "N=2 nohup ./b.sh &", "b.sh": SHELL},
    "dotenv": {"compose.yaml": service(command="m -tp ${N:-1}"), ".env": "K=2 # two\nexport N=\"${K}\"\n"},
    "env_file": {"c.yaml": service(env_file="e", **IN_SHELL), "e": "N='2'"},
    "override": {
        "compose.yaml": service(environment=["N=1"], **IN_SHELL),
        "compose.override.yaml": "services: {a: {environment: {N: 2}}}",
    },
    "extends": {
        "c.yaml": "services: {b: {extends: {file: base/c.yaml, service: a}, environment: [N=2]}}",
        "base/c.yaml": service(**IN_SHELL),
    },
    "include": {"c.yaml": "include: [in/c.yaml]", "in/c.yaml": service(command="m -tp $N"), "in/.env": "N=2"},
    "build": {
        "c.yaml": "services: {a: {build: {context: ., args: {K: 2}}}}",
        "Dockerfile": f"FROM {IMAGE}\nARG K=1\nENV N=$K\nENTRYPOINT {SHELL}",
    },
    "dockerfile": {"Dockerfile": f'FROM {IMAGE} AS base\nFROM base\nCMD ["m", \\\n# why\n "-tp", "2"]'},
    "dockerfile script": {
        "Dockerfile": 'FROM ubuntu\nWORKDIR /app\nCOPY go.sh .\nENV N 2\nCMD ["/app/go.sh"]',
        "go.sh": SHELL,
    },
    "config map key": {
        "k.yaml": POD.format("args: [m, -tp, $(N)], env: [{name: N, valueFrom: {configMapKeyRef: {name: c, key: k}}}]")
        + "---\n{kind: ConfigMap, metadata: {name: c}, data: {k: '2'}}"
    },
    "config map script": {
        "k.yaml": POD.format("command: [bash, /s/go.sh], volumeMounts: [{name: v, mountPath: /s}], envFrom: [{configMapRef: {name: c}}]")
        + "  volumes: [{name: v, configMap: {name: c}}]\n"
        + f"---\n{{kind: ConfigMap, metadata: {{name: c}}, data: {{N: '2', go.sh: '{SHELL}'}}}}"
    },
    "systemd": {"v.service": '[Service]\nEnvironment="A=-tp 2"\nExecStart=-/opt/vllm serve \\\n m $A'},
    "markdown": {"g.md": f"# A\n```sh\nexport N=2\n```\n1. Then:\n   ```console\n   $ {SHELL}\n   INFO up\n   ```\n"},
    "guide in yaml": {"r.yaml": "guide: |\n  Run:\n  ```bash\n  vllm serve m -tp 2\n  ```\n"},
}  # fmt: skip


@pytest.mark.parametrize("files", TWO_WAYS.values(), ids=TWO_WAYS)
def test_a_launch_is_read_as_its_tool_would(isolated, files):
    (found,) = found_in(files)
    assert (found.words, found.unread, found.open_env) == (("m", "-tp", "2"), None, None)


BUILT = {
    "helm": "servingEngineSpec: {modelSpec: [{modelURL: m, repository: r, tag: t, vllmConfig: {tensorParallelSize: 2}}]}",
    "kserve llm": "{kind: LLMInferenceService, spec: {model: {uri: 'hf://m'}, parallelism: {tensor: 2}}}",
    "kserve": "{kind: InferenceService, spec: {predictor: {model: {modelFormat: {name: huggingface}, storageUri: 'hf://m', args: [--tensor-parallel-size, 2]}}}}",
    "ray": "kind: RayService\nspec:\n  serveConfigV2: |\n    llm_configs: [{model_loading_config: {model_id: m}, engine_kwargs: {tensor_parallel_size: 2}}]",
    "python": "import vllm\nNAME = 'm'\nvllm.LLM(NAME, tensor_parallel_size=2, enforce_eager=False)",
}  # fmt: skip


@pytest.mark.parametrize("kind", BUILT)
def test_a_launcher_builds_its_command(isolated, kind):
    (found,) = found_in({"a.py" if kind == "python" else "a.yaml": BUILT[kind]})
    assert " m --tensor-parallel-size 2" in " " + " ".join(found.words)
    assert found.in_process == (kind == "python")


def test_each_worker_role_of_a_recipe_is_a_launch(isolated):
    recipe = {
        "model": {"path": "m", "container": IMAGE},
        "resources": {
            "gpu_type": "gb200",
            "gpus_per_node": 4,
            "gpus_per_prefill": 4,
            "gpus_per_decode": 8,
        },
        "backend": {
            "decode_environment": {"VLLM_MLA_DISABLE": 1},
            "vllm_config": {
                "prefill": {"enforce-eager": False},
                "decode": {"tensor-parallel-size": 8},
            },
        },
    }
    prefill, decode = found_in({"r.yaml": json.dumps(recipe)})
    assert prefill.words[:2] == ("m", "--kv-transfer-config")
    assert (prefill.name, len(prefill.words), prefill.env) == ("prefill", 3, {})
    assert (decode.words[-2:], decode.env) == (("--nnodes", "2"), {"VLLM_MLA_DISABLE": "1"})
    assert (decode.claim.kinds, decode.claim.per_node, decode.claim.nodes) == (("gb200",), 4, 2)


UNREAD = {
    "wrapper": {"c.yaml": service(entrypoint="/opt/boot.sh", command="m")},
    "workflow": {"w.yaml": "jobs: {a: {steps: [{run: vllm serve m}]}}"},
    "helm template": {
        "t.yaml": "{{- if .Values.on }}\nargs: vllm serve {{ .Values.m }}\n{{- end }}"
    },
    "python variable": {"a.py": "from vllm import LLM\nLLM(model=args.model)"},
    "python process": {"a.py": "import subprocess\nsubprocess.run(['vllm', 'serve', 'm'])"},
    "dynamo connector": {"a.sh": "python -m dynamo.vllm --model m --connector kvbm"},
    "broken block": {"g.md": "```sh\nvllm serve 'm\n```"},
    "env file": {"c.yaml": service(env_file="gone", command="m")},
    "config map": {"k.yaml": POD.format("args: [m], envFrom: [{configMapRef: {name: gone}}]")},
    "unit": {"v.service": "EnvironmentFile=/etc/gone\nExecStart=vllm serve m"},
}


@pytest.mark.parametrize("files", UNREAD.values(), ids=UNREAD)
def test_what_cannot_be_read_does_not_vanish(isolated, files):
    (found,) = found_in(files)
    assert found.unread or found.open_env.may_export


@pytest.mark.parametrize(
    ("text", "claim"),
    [
        ("CUDA_VISIBLE_DEVICES=2,3,x,4 vllm serve m", {"per_node": 2, "devices": ("2", "3")}),
        (f"docker run --gpus '\"device=4,5\"' -e CUDA_VISIBLE_DEVICES=1 {IMAGE} m", {"devices": ("5",)}),
        (f"docker run -e NVIDIA_VISIBLE_DEVICES=1,2 {IMAGE} m", {"per_node": 2}),
        (f"docker run --device /dev/kfd {IMAGE} m", {"vendor": "AMD"}),
        ("#SBATCH -N 2\n#SBATCH --gres=gpu:h100:4\nsrun vllm serve m", {"kinds": ("h100",), "per_node": 4, "nodes": 2}),
        ("kind: Values\nservingEngineSpec: {modelSpec: [{modelURL: m, requestGPU: 2}]}", {"per_node": 2}),
        ("srun --gpus=8 --nodes 2 vllm serve m", {"per_node": 4}),
        (POD.format("args: [m], resources: {limits: {nvidia.com/mig-3g.40gb: 2}}"), {"mig": "3g.40gb", "per_node": 1}),
        (
            POD.format("args: [m]")
            + "  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: "
            "{nodeSelectorTerms: [{matchExpressions: "
            "[{key: nvidia.com/gpu.product, operator: In, values: [L4, L40S]}]}]}}}",
            {"kinds": ("L4", "L40S")},
        ),
    ],
)  # fmt: skip
def test_the_cards_that_a_file_asks_for(isolated, text, claim):
    (found,) = found_in({"a.yaml" if text.startswith("kind") else "a.sh": text})
    assert {name: getattr(found.claim, name) for name in claim} == claim


def test_a_folder_is_searched_without_what_git_ignores(isolated):
    files = {
        ".gitignore": "build/\n*.local.sh\n!kept.local.sh\n",
        "vramfit.yaml": "launches: [{script: a/run.sh, vars: {N: 2}}]",
        "a/run.sh": SHELL,
        "a/kept.local.sh": "vllm serve kept",
        "a/my.local.sh": SHELL,
        "build/run.sh": SHELL,
        "install.sh": "pip install vllm",
        "other.yaml": "model_list: [{model: hosted_vllm/m}]",
    }
    found_in({"a/run.sh": SHELL} | files)
    words = [
        " ".join(map(shown, job.found.words))
        for jobs in Reader({}, {}).groups(["."])
        for job in jobs
    ]
    assert words == ["m -tp 2", "kept"]
