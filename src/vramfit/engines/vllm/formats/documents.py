"""YAML whose launcher builds the command: srt-slurm, Helm, KServe, Ray Serve and `--config`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from vramfit.discovery import keywords
from vramfit.discovery.claims import count_of, with_environment
from vramfit.discovery.command import Claim, Command
from vramfit.discovery.documents import at, descendants, items, line_of, scalar, table, variables_in
from vramfit.discovery.kubernetes import Cluster, claim_of, resources_of
from vramfit.discovery.srt_slurm import Worker, workers
from vramfit.discovery.text import Text, shown, split_words
from vramfit.engines.vllm import tables
from vramfit.engines.vllm.flags import dynamo
from vramfit.engines.vllm.formats.keywords import flag_words
from vramfit.yamlfile import load_documents, plain

_HELM_FLAGS = {
    "enableChunkedPrefill": "enable_chunked_prefill", "maxModelLen": "max_model_len",
    "dtype": "dtype", "tensorParallelSize": "tensor_parallel_size", "maxNumSeqs": "max_num_seqs",
    "gpuMemoryUtilization": "gpu_memory_utilization", "maxLoras": "max_loras", "runner": "runner",
    "convert": "convert",
}  # fmt: skip
_LMCACHE = '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}'
_KSERVE_MODEL = "/mnt/models"
_KSERVE_SIZES = {
    "tensor": "tensor_parallel_size", "pipeline": "pipeline_parallel_size",
    "data": "data_parallel_size", "expert": "enable_expert_parallel",
}  # fmt: skip


def _srt_slurm(worker: Worker) -> Command:
    """Mirrors srtctl.backends.vllm:build_worker_command."""
    settings, nodes = dict(worker.settings), worker.command.claim.nodes or 1
    connector = settings.pop("connector", None) or worker.backend.get("connector", "nixl")
    if nodes > 1:
        ranks = count_of(settings.get("data-parallel-size")) or 1
        if ranks >= nodes:
            settings["data-parallel-size-local"] = ranks // nodes
        else:
            settings["nnodes"] = nodes
    words = worker.model, *keywords.flag_words({"connector": connector, **settings})
    return dynamo.engine_launch(replace(worker.command, words=words))


def _production_stack(engine: Any, cluster: Cluster) -> Iterator[Command]:
    """Mirrors that chart's deployment-vllm-multi.yaml."""
    for spec in map(table, items(at(engine, "modelSpec"))):
        config, ray = table(spec.get("vllmConfig")), at(spec, "raySpec", "enabled")
        named = {flag: plain(config[key]) for key, flag in _HELM_FLAGS.items() if key in config}
        if config:
            named["enable_prefix_caching"] = bool(config.get("enablePrefixCaching"))
        if ray:
            named["pipeline_parallel_size"] = plain(config.get("pipelineParallelSize"))
            named["distributed_executor_backend"] = "ray"
        named["enable_lora"] = bool(spec.get("enableLoRA")) or None
        last = {"revision": spec.get("modelRevision")}
        if at(spec, "lmcacheConfig", "enabled"):
            last["kv_transfer_config"] = _LMCACHE
        extra = map(scalar, items(config.get("extraArgs")))
        resources = {spec.get("requestGPUType") or "nvidia.com/gpu": spec.get("requestGPU")}
        if "requestGPUMem" in spec or "requestGPUMemPercentage" in spec:
            resources["nvidia.com/gpumem"] = 1
        claim = claim_of(spec, resources_of(spec) or resources)
        env = [*items(engine.get("env")), *items(spec.get("env"))]
        launch = replace(
            cluster.command({"env": env, "envFrom": spec.get("envFrom")}, None),
            line=line_of(spec, "modelURL"),
            name=scalar(spec.get("name") or "") or None,
            words=(
                scalar(spec.get("modelURL") or ""),
                *flag_words(named),
                *extra,
                *flag_words(last),
            ),
            image=f"{spec.get('repository')}:{spec.get('tag')}",
            claim=claim,
        )
        yield with_environment(launch)


def _stored_model(uri: Any) -> str:
    return scalar(uri or _KSERVE_MODEL).removeprefix("hf://")


def _with_model(launch: Command, model: str) -> Command:
    words = [
        re.sub(f"(^|=){_KSERVE_MODEL}/?$", lambda m: m[1] + model, w) if isinstance(w, str) else w
        for w in launch.words
    ]
    return replace(launch, words=tuple(words))


def _kserve_llm(service: Any, cluster: Cluster) -> Iterator[Command]:
    spec = table(service.get("spec"))
    model = _stored_model(at(spec, "model", "uri"))
    for role in filter(None, (spec, at(spec, "prefill"))):
        pod = at(role, "template")
        main: Any = next(
            (one for one in items(at(pod, "containers")) if at(one, "name") == "main"), {}
        )
        if main.get("command"):
            yield from (_with_model(one, model) for one in cluster.container_launches(main, pod))
            continue
        launch = cluster.command(main, pod)
        env = dict(launch.env)
        sizes = {flag: plain(at(role, "parallelism", key)) for key, flag in _KSERVE_SIZES.items()}
        more = split_words(env.pop("VLLM_ADDITIONAL_ARGS", ""))
        launch = replace(
            launch,
            line=launch.line if main else line_of(spec, "model"),
            words=(model, *flag_words(sizes), *more, *launch.words),
            env=env,
        )
        if at(role, "worker"):  # the controller spreads the ranks over a group of pods
            launch = replace(launch, claim=replace(launch.claim, per_node=None))
        if spec.get("baseRefs"):
            launch = launch.given_up("Its baseRefs add settings that vramfit cannot read.")
        yield with_environment(launch)


def _kserve(service: Any, cluster: Cluster) -> Iterator[Command]:
    pod = at(service, "spec", "predictor")
    for container in items(at(pod, "containers")):
        uri = cluster.command(container, pod).env.get("STORAGE_URI")
        for launch in cluster.container_launches(container, pod):
            yield _with_model(launch, _stored_model(uri and shown(uri)))
    model = table(at(pod, "model"))
    kind, runtime = str(at(model, "modelFormat", "name")).lower(), model.get("runtime")
    if kind not in ("huggingface", "vllm"):
        return
    launch, stored = cluster.command(model, pod), _stored_model(model.get("storageUri"))
    own = [one for one in cluster.documents if runtime and at(one, "metadata", "name") == runtime]
    if containers := [
        c for one in own for c in items(at(one, "spec", "containers")) if isinstance(c, dict)
    ]:
        merged = containers[0] | {key: value for key, value in model.items() if key == "resources"}
        for key in ("args", "env"):
            merged[key] = items(merged.get(key)) + items(model.get(key))
        for found in cluster.container_launches(merged, pod):
            yield _with_model(replace(found, line=launch.line), stored)
    elif kind == "vllm" or runtime not in (None, "kserve-huggingfaceserver"):
        yield launch.given_up("Its flags come from a ServingRuntime that is not in this file.")
    else:
        names = {
            "--model_id": "--model",
            "--model_name": "--served-model-name",
            "--model_revision": "--revision",
        }
        words: list[Text] = ["--model", stored]
        for word in launch.words:
            name = shown(word).partition("=")[0]
            if word != "--backend=vllm":
                words.append(names[name] + shown(word)[len(name) :] if name in names else word)
        yield with_environment(replace(launch, words=tuple(words)))


def _ray_configs(document: Any, path: Path, cluster: Cluster) -> Iterator[Any]:
    for value in descendants(document):
        if at(value, "model_loading_config"):
            yield value
        if isinstance(inner := at(value, "serveConfigV2"), str):
            text = "\n" * (getattr(inner, "line", 1) - 1) + inner
            yield from _ray_configs(load_documents(path, text), path, cluster)
        for name in items(at(value, "llm_configs")):
            if isinstance(name, str):
                config_path = cluster.place.locate(name)
                yield from load_documents(cluster.search.boundary.require_inside(config_path))


def _ray_serve(config: Any, cluster: Cluster) -> Command:
    loading = at(config, "model_loading_config")
    source = at(loading, "model_source") or at(loading, "model_id")
    return Command(
        line=line_of(config, "engine_kwargs", "model_loading_config"),
        words=(
            scalar(at(source, "bucket_uri") or source),
            *flag_words(plain(table(at(config, "engine_kwargs")))),
        ),
        env=variables_in(at(config, "runtime_env", "env_vars")),
        claim=Claim(kinds=tuple(map(scalar, items(at(config, "accelerator_type"))))),
        place=cluster.place,
    )


def _is_config_file(document: Any) -> bool:
    known = [
        key
        for key in table(document)
        if keywords.flag_of(key).partition(".")[0] in tables.table("flags")
    ]
    return isinstance(at(document, "model"), str) and 2 * len(known) >= len(document)


def own_launches(document: Any, path: Path, cluster: Cluster) -> Iterable[Command] | None:
    if roles := list(workers(document, "vllm_config", cluster.place)):
        return map(_srt_slurm, roles)
    for engine in descendants(document):
        if at(engine, "servingEngineSpec", "modelSpec"):
            return _production_stack(engine["servingEngineSpec"], cluster)
    kind = at(document, "kind")
    if kind == "LLMInferenceService":
        return _kserve_llm(document, cluster)
    if kind == "InferenceService":
        return _kserve(document, cluster)
    if kind == "ServingRuntime" and any(
        at(one, "kind") == "InferenceService" for one in cluster.documents
    ):
        return []
    if configs := list(_ray_configs(document, path, cluster)):
        return [_ray_serve(config, cluster) for config in configs]
    if _is_config_file(document) and path.suffix in (".yaml", ".yml"):
        line, env = line_of(document, "model"), cluster.search.supplied
        return [Command(line=line, words=("--config", path.name), env=env, place=cluster.place)]
    return None
