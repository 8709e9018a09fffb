"""Words and environment in, a `Launch` out, and back. SGLang's parser is plain argparse."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from vramfit.discovery.command import Command
from vramfit.discovery.keywords import flag_words
from vramfit.discovery.place import Place
from vramfit.discovery.text import Gap, first_gap, flag_groups, gaps_in, partition, shown
from vramfit.engines.case import Invocation
from vramfit.engines.sglang.classification import classify_flag
from vramfit.engines.sglang.launch import FLAG_FIELDS, Argument, Launch, Variables
from vramfit.engines.sglang.releases import Release, release_of
from vramfit.engines.validation import require_single_keyword
from vramfit.errors import InputError, UnknownFlag
from vramfit.redaction.messages import format_flag_name, format_value
from vramfit.redaction.redactor import Redactor
from vramfit.version import Version

MAX_RANKS = 4096
MAX_NUMBER = 2**40
# The fields that later releases renamed.
RENAMED = {
    "cuda_graph_max_bs": "cuda_graph_max_bs_decode",
    "cuda_graph_bs": "cuda_graph_bs_decode",
    "piecewise_cuda_graph_max_tokens": "cuda_graph_max_bs_prefill",
    "piecewise_cuda_graph_tokens": "cuda_graph_bs_prefill",
    "disable_piecewise_cuda_graph": "disable_prefill_cuda_graph",
    "nsa_prefill_backend": "dsa_prefill_backend",
    "nsa_decode_backend": "dsa_decode_backend",
    "mamba_scheduler_strategy": "mamba_radix_cache_strategy",
}
# With these values, a flag that is not modelled does what its default does.
_DEFAULTS = {
    "attn_cp_size": 1, "attention_context_parallel_size": 1, "dcp_size": 1, "moe_dp_size": 1,
    "moe_data_parallel_size": 1, "cpu_offload_gb": 0, "device": "cuda", "model_impl": "auto",
    "base_gpu_id": 0, "gpu_id_step": 1,
}  # fmt: skip
_PLAIN_LOADERS = ("auto", "safetensors", "dummy")
_MAY_BE_ZERO = ("ep_num_redundant_experts", "speculative_num_steps")
_SUFFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def look_up(spelling: str, release: Release) -> tuple[str, list[Any]]:
    """The whole flag, and its row: field, arity, type or constant, and class."""
    if row := release.row("flags", spelling):
        return spelling, row
    if re.search(r"[^\w-]", spelling):  # the rest is left out: it may be a secret
        start = format_flag_name(spelling.split()[0])
        raise InputError(f"{start} is joined to more text in one word.", "Give it as two words.")
    starting = release.keys("flags", spelling) if spelling.startswith("--") else []
    if len({release.row("flags", name)[0] for name in starting}) == 1:
        return starting[0], release.row("flags", starting[0])
    if spans := release.spans("flags", spelling):
        tip = f"It could mean {' or '.join(starting)}." if starting else None
        raise InputError(f"SGLang {release.version} has no flag {spelling}: it is in {spans}.", tip)
    if starting:
        raise InputError(
            f"The flag {spelling} is ambiguous: it could be {', '.join(starting[:5])}."
        )
    raise UnknownFlag("SGLang", spelling, release.keys("flags"))


def _number(text: str, kind: str) -> float:
    if kind == "float":
        return float(text)
    if kind == "human_readable_int" and (match := re.fullmatch(r"(\d+\.?\d*)([kMG]|[KMG]i)", text)):
        return int(float(match[1]) * _SUFFIXES[match[2]])
    return int(text)


def _value(flag: str, text: str, kind: str | list[str] | None) -> object:
    if kind is None or "${" in text:
        return text
    if isinstance(kind, list):
        if text not in kind:
            raise InputError(
                f"{flag} has no value {format_value(text)!r}.", f"It takes {', '.join(kind)}."
            )
        return text
    try:
        number = _number(text, kind)
    except ValueError, OverflowError:
        number = math.nan
    if not abs(number) < MAX_NUMBER:
        tip = "Its suffixes are k, M, Ki and Mi." if kind == "human_readable_int" else None
        raise InputError(f"{flag} must be a number, not {format_value(text)!r}.", tip)
    return number


def _argument(words: Sequence[str], release: Release) -> Argument:
    spelling, equals, inline = words[0].partition("=")
    texts = (inline, *words[1:]) if equals else tuple(words[1:])
    try:
        flag, (name, arity, kind, its_class) = look_up(spelling, release)
    except UnknownFlag:
        if not release.stands_in:
            raise
        return Argument(
            spelling, None, tuple(words), "unclassed", format_flag_name(spelling), texts
        )
    if arity == "removed":
        raise InputError(f"{flag} was removed in SGLang 1.0.")
    if arity == "ignored":
        return Argument("", None, tuple(words), "harmless", flag, texts)
    if arity == "switch" and texts:
        raise InputError(f"{flag} takes no value.")
    if arity != "many" and texts[1:]:
        raise InputError(f"{flag} takes one value.", "Quote JSON values.")
    if arity == "one" and not texts:
        raise InputError(f"{flag} needs a value.")
    if its_class == "modelled":
        require_single_keyword(flag, classify_flag(release, flag), texts)
    value: object = kind
    if arity != "switch":
        values = tuple(_value(flag, text, kind) for text in texts)
        value = values[0] if arity == "one" else values
    return Argument(RENAMED.get(name, name), value, tuple(words), its_class, flag, texts)


def split_arguments(words: Sequence[str], release: Release) -> list[Argument]:
    positional, *groups = ([shown(word) for word in group] for group in flag_groups(words))
    if positional[1:]:
        raise InputError("The command has several words before its first flag.")
    groups = [["--model-path", model] for model in positional] + groups
    return [_argument(group, release) for group in groups]


def _file_arguments(name: str, place: Place, release: Release) -> list[Argument]:
    """Mirrors utils.server_args_config_parser:ConfigArgumentMerger."""
    from vramfit.yamlfile import load_documents, plain

    path = place.locate_config_file(name)
    documents = load_documents(path, place.written_text(name))
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must map SGLang's flags to their values.")
    words = list(map(shown, flag_words(plain(documents[0]))))
    return [replace(one, from_file=True) for one in split_arguments(words, release)]


def _is_read(argument: Argument) -> bool:
    if argument.name == "load_format":
        return argument.value in _PLAIN_LOADERS
    if argument.name == "model_loader_extra_config":  # its threads are the host's
        return set(re.findall(r'"(\w+)"\s*:', str(argument.value))) <= {
            "enable_multithread_load",
            "num_threads",
        }
    is_default = argument.name in _DEFAULTS and argument.value == _DEFAULTS[argument.name]
    return argument.kind in ("modelled", "harmless") or is_default


def _checked(argument: Argument) -> object:
    name, value = argument.name, argument.value
    flag = argument.words[0].partition("=")[0]
    if name == "json_model_override_args":
        try:
            return msgspec.json.decode(str(value), type=dict[str, Any])
        except msgspec.DecodeError, RecursionError, UnicodeError:
            raise InputError(f"{flag} must be a JSON object.") from None
    for number in value if isinstance(value, tuple) else (value,):
        if isinstance(number, int | float) and not isinstance(number, bool) and number <= 0:
            is_allowed = name == "chunked_prefill_size" or (name in _MAY_BE_ZERO and not number)
            if not is_allowed:
                raise InputError(f"{flag} must be positive, not {number}.")
    return value


def variable_matters(name: str, release: Release) -> bool:
    return release.row("variables", name) not in (None, "harmless")


def _variables(env: Mapping[str, str]) -> Variables:
    spelled = {"yes": "true", "y": "true", "no": "false", "n": "false"}
    values = {name: spelled.get(text.lower(), text.lower()) for name, text in env.items() if text}
    try:
        return msgspec.convert(values, Variables, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"A variable has a bad value: {str(error).replace('$.', '')}.") from None


def build(
    arguments: Sequence[Argument],
    version: Version,
    env: Mapping[str, str],
    own_env: Mapping[str, str],
    redactor: Redactor,
) -> Launch:
    release = release_of(version)
    last = {argument.name: argument for argument in arguments}
    fields: dict[str, Any] = {
        name: _checked(one) for name, one in last.items() if name in FLAG_FIELDS
    }
    if not fields.get("model_path"):
        raise InputError("No model is named.", "Give a folder or a Hub id with --model-path.")
    variables = {
        name: text
        for name, text in env.items()
        if name.startswith("SGL") and variable_matters(name, release)
    }
    unread = [argument.flag for argument in last.values() if not _is_read(argument)]
    unread += [name for name in variables if release.row("variables", name) != "modelled"]
    launch = Launch(
        **fields,
        version=version,
        release=release,
        arguments=tuple(arguments),
        variables=variables,
        own_env=own_env,
        env=_variables(variables),
        redactor=redactor,
        unread=tuple(unread),
    )
    if (ranks := launch.parallelism.gpus) > MAX_RANKS:
        raise InputError(f"The launch has {ranks:,} ranks, past the limit of {MAX_RANKS:,}.")
    return launch


def parse_launch(invocation: Invocation, version: Version) -> Launch:
    release = release_of(version)
    arguments = split_arguments(invocation.words, release)
    configs = [one for one in arguments if one.name == "config"]
    if configs[1:] or (configs and len(configs[0].words) == 1):
        raise InputError("SGLang takes one --config file, given as two words.")
    if configs:
        arguments = _file_arguments(str(configs[0].value), invocation.place, release) + arguments
    classify = partial(classify_flag, release)
    for argument in arguments:
        for text in argument.texts:
            invocation.redactor.add_flag(argument.flag, text, classify)
    return build(arguments, version, invocation.env, invocation.own_env, invocation.redactor)


def extend_launch(launch: Launch, words: Sequence[str], env: Mapping[str, str]) -> Launch:
    arguments = (*launch.arguments, *split_arguments(words, launch.release))
    variables, own_env = {**launch.variables, **env}, {**launch.own_env, **env}
    return build(arguments, launch.version, variables, own_env, launch.redactor)


def deciding_gap(command: Command, release: Release) -> Gap | None:
    texts = [
        text
        for name, text in command.env.items()
        if gaps_in(text) and variable_matters(name, release)
    ]
    texts += [text for name, text in command.place.written if name in command.words]
    positional, *groups = flag_groups(command.words)
    texts += positional
    for group in groups:
        if gaps_in(*group):
            flag, has_value, _ = partition(group[0], "=")
            row = look_up(flag, release)[1] if isinstance(flag, str) else None
            is_harmless = row and row[1] == "one" and row[3] == "harmless"
            texts += group[1 if has_value else 2 :] if is_harmless else group
    if not gaps_in(*texts) and command.open_env and command.open_env.may_export:
        return command.open_env
    return first_gap(*texts)
