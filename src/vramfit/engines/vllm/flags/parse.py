"""Words and environment in, a `Launch` out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from vramfit.checkpoint.record import Json
from vramfit.engines.case import Invocation
from vramfit.engines.validation import require_single_keyword
from vramfit.engines.vllm.flags import environment, options, values
from vramfit.engines.vllm.flags.classification import classify_flag
from vramfit.engines.vllm.flags.record import Argument, Launch
from vramfit.engines.vllm.flags.settings import OPEN_RECORDS, Unread, matters, unread_in
from vramfit.engines.vllm.flags.words import split_arguments
from vramfit.engines.vllm.releases import Release, release_of
from vramfit.engines.vllm.tables import setting
from vramfit.errors import InputError
from vramfit.memory.kv import KvDtype
from vramfit.redaction.messages import format_value
from vramfit.redaction.redactor import Redactor
from vramfit.version import Version

FLAG_FIELDS = frozenset(Launch.__struct_fields__[Launch.__struct_fields__.index("model") :])
_LISTS = ("cudagraph_capture_sizes", "cpu_offload_params", "lora_target_modules")
RECORDS: dict[str, Any] = {
    "attention_config": options.AttentionOptions,
    "compilation_config": options.Compilation,
    "engram_config": options.Engram,
    "eplb_config": options.Eplb,
    "kernel_config": options.KernelOptions,
    "kv_transfer_config": options.Transfer,
    "limit_mm_per_prompt": options.PromptLimits,
    "mm_processor_kwargs": options.ProcessorOptions,
    "model_loader_extra_config": options.LoaderOptions,
}
# JSON flags whose keys are the user's own.
_MAPS = (
    "--additional-config", "--default-chat-template-kwargs", "--hf-overrides",
    "--limit-mm-per-prompt", "--override-generation-config", "--model-class-overrides",
    "--quantization-config", "--default-mm-loras",
    "--reasoning-effort-map", "--custom-histogram-buckets",
)  # fmt: skip
_Read = tuple[Any, tuple[Unread, ...]]


def flag_matters(name: str) -> bool:
    """Whether the value of this long flag can change a verdict."""
    return matters(name) and name not in ("--hf-token", "--tool-call-parser")


def _field(name: str) -> str:
    return name[2:].replace("-", "_")


def _is_json(name: str) -> bool:
    row = setting(name)
    return name in _MAPS or name in OPEN_RECORDS or (row is not None and row.kind == "record")


def _set_dotted(tree: Json, argument: Argument) -> None:
    *parents, leaf = argument.keys
    value: Any = argument.values[0] if argument.values else ""
    if leaf.endswith("+"):
        leaf, value = leaf[:-1], value.split(",")
    else:
        try:
            value = json.loads(value)
        except ValueError, RecursionError:
            with suppress(ValueError):
                value = values.suffixed_int(value)
    for key in parents:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    if isinstance(value, list) and isinstance(tree.get(leaf), list):
        value = tree[leaf] + value
    tree[leaf] = value


def _draft(fields: Json) -> options.Speculation | None:
    config = dict(fields.get("speculative_config") or {})
    shorthands = {
        "spec_method": "method",
        "spec_model": "model",
        "spec_tokens": "num_speculative_tokens",
    }
    for field, key in shorthands.items():
        if fields.get(field) is not None:
            config[key] = fields[field]
    if not config:
        return None
    draft = options.typed("--speculative-config", config, options.Speculation)
    if draft.model in ("ngram", "[ngram]"):
        return replace(draft, method="ngram", model=None)
    if draft.method.endswith("_mtp"):
        return replace(draft, method="mtp")
    if not (draft.method or draft.model):
        raise InputError("--speculative-config needs a method or a model.")
    return draft


def _json_value(arguments: Sequence[Argument], release: Release) -> Any:
    """vLLM puts dotted keys last, so they replace a whole JSON value."""
    tree: Json = {}
    for argument in arguments:
        if argument.keys:
            _set_dotted(tree, argument)
    if tree:
        return tree
    name, text = arguments[-1].name, "".join(arguments[-1].values)
    try:
        return values.json_object(
            values.expanded_numbers(text) if release.json_takes_suffixes else text
        )
    except ValueError as error:
        if "${" in text and not matters(name):
            return None
        raise InputError(f"{name} must be {error}.") from None


def _converted(argument: Argument, field: str) -> Any:
    if field == "hf_token":  # without a value that is known, the saved token is used
        return next((token for token in argument.values if not token.startswith("${")), None)
    if not argument.values:
        return not argument.negated
    require_single_keyword(argument.name, classify_flag(argument.name), argument.values)
    try:
        converted = tuple(map(values.CONVERTERS.get(field, str), argument.values))
    except ValueError as error:
        given = format_value(" ".join(argument.values))
        raise InputError(f"{argument.name} must be {error}, not {given!r}.") from None
    return converted if field in _LISTS else converted[0]


@lru_cache(maxsize=4096)
def _read_flag(arguments: tuple[Argument, ...], release: Release) -> _Read:
    """One flag's typed value, from all its repeats, and what of it is not modelled."""
    last = arguments[-1]
    field = _field(last.name)
    if _is_json(last.name):
        value = _json_value(arguments, release)
        unread = tuple(unread_in(last.name, value, release))
        if field in RECORDS and value is not None:
            value = options.typed(last.name, value, RECORDS[field])
        return value, unread
    if any(argument.keys for argument in arguments) and setting(last.name):
        raise InputError(f"{last.name} is not a JSON flag, so it takes no dotted key.")
    given = last.values or (not last.negated,)
    unread = tuple(one for value in given for one in unread_in(last.name, value, release))
    return _converted(last, field) if field in FLAG_FIELDS else None, unread


def _fields(arguments: Iterable[Argument], release: Release) -> tuple[Json, list[Unread]]:
    by_name: dict[str, list[Argument]] = {}
    for argument in arguments:
        by_name.setdefault(argument.name, []).append(argument)
    fields: Json = {}
    unread: list[Unread] = []
    for name, repeats in by_name.items():
        value, more = _read_flag(tuple(repeats), release)
        unread += more
        if value is not None and _field(name) in FLAG_FIELDS:
            fields[_field(name)] = value
    return fields, unread


def _build(
    model: str | None,
    arguments: tuple[Argument, ...],
    version: Version,
    *,
    variables: Mapping[str, str],
    unknown_names: tuple[str, ...],
    own_env: Mapping[str, str],
    in_process: bool,
    redactor: Redactor,
) -> Launch:
    release = release_of(version)
    fields, unread = _fields(arguments, release)
    fields["model"] = model or fields.get("model")
    if not fields["model"]:
        raise InputError("No model is named.", "Give a folder or a Hub id, such as Qwen/Qwen3-8B.")
    unread += environment.unread_variables(variables, release)
    kv_dtype = fields.pop("kv_cache_dtype", "auto")
    try:
        fields["kv_cache_dtype"] = KvDtype(kv_dtype)
    except ValueError:
        unread.append(Unread(f"--kv-cache-dtype {kv_dtype}", after_load=True))
    launch = Launch(
        **fields,
        version=version,
        release=release,
        arguments=arguments,
        variables=variables,
        own_env=own_env,
        in_process=in_process,
        redactor=redactor,
        env=environment.environment_of(variables, unknown_names),
        draft=_draft(fields),
        unread=tuple(dict.fromkeys(unread)),
    )
    if (ranks := launch.parallelism.gpus) > values.MAX_WAYS:
        raise InputError(f"The launch has {ranks:,} ranks, past the limit of {values.MAX_WAYS:,}.")
    return launch


def parse_launch(invocation: Invocation, version: Version) -> Launch:
    release = release_of(version)
    positional, arguments = split_arguments(invocation.words, release)
    configs = [argument for argument in arguments if argument.name == "--config"]
    if len(configs) > 1:
        raise InputError("vLLM takes one --config file, and this launch names several.")
    if configs and len(configs[0].words) == 1:
        raise InputError("vLLM does not read --config=FILE.", "Write it as two words.")
    if configs:
        from vramfit.engines.vllm.flags.config_file import file_arguments

        arguments = file_arguments(configs[0].values[0], invocation.place, release) + arguments
    for argument in arguments:
        for value in argument.values:
            invocation.redactor.add_flag(argument.path, value, classify_flag)
    for model in positional:
        invocation.redactor.add_flag("--model", model, classify_flag)
    return _build(
        next(iter(positional), None),
        tuple(arguments),
        version,
        variables=environment.deciding_variables(invocation.env, release),
        unknown_names=environment.unknown_names(invocation.env, release),
        own_env=invocation.own_env,
        in_process=invocation.in_process,
        redactor=invocation.redactor,
    )


def extend_launch(launch: Launch, words: Sequence[str], env: Mapping[str, str]) -> Launch:
    """The launch with these words appended to its command."""
    _, extra = split_arguments(words, launch.release)
    return _build(
        launch.model,
        (*launch.arguments, *extra),
        launch.version,
        variables={**launch.variables, **environment.deciding_variables(env, launch.release)},
        unknown_names=launch.env.unknown_names,
        own_env={**launch.own_env, **env},
        in_process=launch.in_process,
        redactor=launch.redactor,
    )


def remove_flag(launch: Launch, flag: str) -> Launch:
    arguments = tuple(argument for argument in launch.arguments if argument.name != flag)
    return extend_launch(replace(launch, arguments=arguments), (), {})
