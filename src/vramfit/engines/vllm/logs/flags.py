"""Recover a launch's flags from its log."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from vramfit.discovery.text import is_flag
from vramfit.engines.vllm.flags.parse import flag_matters
from vramfit.engines.vllm.flags.record import Argument
from vramfit.engines.vllm.flags.words import look_up, split_arguments
from vramfit.engines.vllm.logs.facts import Facts
from vramfit.engines.vllm.releases import Release
from vramfit.errors import InputError

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][(){},]""")
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?$")
_DRAFT = re.compile(
    r"SpeculativeConfig\(method='(\w+)', model=(?:'([^']*)'|None), num_spec_tokens=(\d{1,3})"
)
# Their values may name hosts or paths, and hardly move the budget.
_PRIVATE = (
    "--model-loader-extra-config",
    "--hf-config-path",
    "--device-ids",
)
_TRANSFER_FIELD = re.compile(
    r"\b(kv_connector(?:_module_path)?|kv_role|kv_buffer_device)'?[=:] ?'([\w.]+)'"
)
_TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser")
_LOAD_FORMATS = {"runai": "runai_streamer"}
_RANK_FLAGS = {
    "TP": "--tensor-parallel-size",
    "PP": "--pipeline-parallel-size",
    "DP": "--data-parallel-size",
    "DCP": "--decode-context-parallel-size",
}
_DRAFT_KEYS = ("method", "model", "num_speculative_tokens", "moe_backend", "draft_sample_method")
# The engine's names for its flags, with the value that is not worth repeating.
_ENGINE_FIELDS = {
    "max_seq_len": ("--max-model-len", ""),
    "revision": ("--revision", "None"),
    "load_format": ("--load-format", "auto"),
    "kv_cache_dtype": ("--kv-cache-dtype", "auto"),
    "moe_backend": ("--moe-backend", "auto"),
    **{
        f"{kind}_parallel_size": (f"--{kind.replace('_', '-')}-parallel-size", "1")
        for kind in ("tensor", "pipeline", "data", "decode_context")
    },
}


def _is_recovered(flag: str) -> bool:
    """Return whether `flag` is copied from a log to the simulated launch."""
    # --tool-call-parser does not affect memory, but --enable-auto-tool-choice requires it.
    return flag_matters(flag) or flag == "--tool-call-parser"


def _entries(text: str) -> Iterator[str]:
    """The top-level entries of the dict that `text` begins with. Some values are not literals."""
    depth, start = 0, 1
    for token in _TOKEN.finditer(text):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        if depth == 0 or (depth == 1 and token[0] == ","):
            yield text[start : token.start()]
            start = token.end()
        if depth == 0:
            return


def _graph_settings(text: str) -> dict[str, Any]:
    """The parts of a printed CompilationConfig that size the graphs."""
    settings: dict[str, Any] = {}
    if mode := re.search(r"cudagraph_mode'?[=:] ?<CUDAGraphMode\.(\w+)", text):
        settings["cudagraph_mode"] = mode[1]
    if sizes := re.search(r"\bcudagraph_capture_sizes'?[=:] ?\[([\d, ]+)\]", text):
        settings["cudagraph_capture_sizes"] = [
            int(size) for size in re.findall(r"\d{1,9}", sizes[1])
        ]
    elif largest := re.search(r"max_cudagraph_capture_size'?[=:] ?(\d{1,9})", text):
        settings["max_cudagraph_capture_size"] = int(largest[1])
    return settings


def _value(name: str, text: str) -> Any:
    if name == "compilation_config":
        return _graph_settings(text) or None
    if name == "kv_transfer_config":  # its other values name hosts
        return dict(_TRANSFER_FIELD.findall(text)[::-1]) or None
    if name == "eplb_config" and (count := re.search(r"num_redundant_experts=(\d{1,5})", text)):
        return {"num_redundant_experts": int(count[1])}
    if enum := re.fullmatch(r"<\w+\.(\w+): .*>", text):
        return enum[1].removeprefix("O") if name == "optimization_level" else enum[1]
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        if name == "speculative_config" and isinstance(value, dict):
            kept = {key: value[key] for key in _DRAFT_KEYS if key in value}
            if isinstance(loader := value.get("draft_load_config"), dict):
                kept["draft_load_config"] = {"load_format": loader.get("load_format")}
            return kept
        return value
    return None


def _stated_words(text: str, release: Release) -> Iterator[str]:
    for entry in _entries(text):
        if not (match := re.fullmatch(r"\s*'(\w+)': (.*?)\s*", entry, re.DOTALL)):
            continue
        name = "model" if match[1] == "model_tag" else match[1]
        try:
            flag, arity, _ = look_up(f"--{name.replace('_', '-')}", release)
        except InputError:
            continue
        if (
            not _is_recovered(flag)
            or flag in (*_PRIVATE, "--config")
            or (value := _value(name, match[2])) is None
        ):
            continue
        if arity == "switch":
            yield flag if value else f"--no-{flag[2:]}"
        elif isinstance(value, dict):
            yield from (flag, json.dumps(value, default=str))
        elif not isinstance(value, list | set | tuple):
            yield from (flag, str(value))
        elif value:
            yield from (flag, *map(str, value))


def _engine_words(config: str, run: Facts) -> list[str]:
    def field(name: str) -> str | None:
        match = re.search(rf"(?<!\w){name}='?([^',)\s]{{1,300}})", config)
        return match[1] if match else None

    words = []
    if model := field("model"):
        words += ["--model", model]
    for name, (flag, usual) in _ENGINE_FIELDS.items():
        if (value := field(name)) and value != usual:
            words += [flag, value]
    if (dtype := field("dtype")) in ("torch.float16", "torch.float32"):
        words += ["--dtype", dtype.removeprefix("torch.")]
    if field("quantization") == "fp8":
        words += ["--quantization", "fp8"]
    if field("enforce_eager") == "True":
        words.append("--enforce-eager")
    if field("enable_prefix_caching") == "False":
        words.append("--no-enable-prefix-caching")
    if field("enable_chunked_prefill") == "False":
        words.append("--no-enable-chunked-prefill")
    elif run.batch_tokens is not None:
        words += ["--max-num-batched-tokens", str(run.batch_tokens)]
    tokens = 0
    if draft := _DRAFT.search(config):
        tokens, speculation = int(draft[3]), {"method": draft[1]}
        if draft[2] and draft[2] != model:
            speculation["model"] = draft[2]
        speculation["num_speculative_tokens"] = tokens
        words += ["--speculative-config", json.dumps(speculation)]
    # Graphs stop at twice the decode batch, unless they reach their own cap first.
    largest = re.search(r"'max_cudagraph_capture_size': (\d{1,9})", config)
    if largest and 0 < int(largest[1]) < 512 and run.seqs is None:
        words += ["--max-num-seqs", str(max(int(largest[1]) // 2 // (1 + tokens), 1))]
    return words


def _scattered_words(run: Facts) -> list[str]:
    """What a log without its `non-default args` gives away here and there."""
    words = _engine_words(run.config or "", run)
    if run.utilization is not None:
        words += ["--gpu-memory-utilization", str(run.utilization)]
    if run.seqs is not None:
        words += ["--max-num-seqs", str(run.seqs)]
    if run.named_backend:
        words += ["--attention-backend", run.named_backend]
    if run.length is not None and run.config is None:
        words += ["--max-model-len", str(run.length)]
    if run.loader:
        words += ["--load-format", _LOAD_FORMATS.get(run.loader, run.loader)]
    if run.text_only:
        words.append("--language-model-only")
    return words


def rank_words(ranks: Mapping[str, int]) -> list[str]:
    """The least layout that has the ranks of the log's prefixes. TP is mostly a power of two."""
    words = []
    for kind, flag in _RANK_FLAGS.items():
        size = ranks.get(kind, 1)
        if kind == "TP":
            size = 1 << (size - 1).bit_length()
        if size > 1:
            words += [flag, str(size)]
    if "EP" in ranks:
        words.append("--enable-expert-parallel")
    return words


def shareable_words(words: Sequence[str], release: Release) -> list[str]:
    """A pasted command's flags, without those that the release lacks or that may name hosts."""
    starts = [at for at, word in enumerate(words) if is_flag(word)]
    kept = []
    if words and not is_flag(words[0]):
        kept += ["--model", words[0]]
    for start, stop in pairwise([*starts, len(words)]):
        for end in (stop, start + 2, start + 1):  # the writer's own words may follow
            with suppress(InputError):
                positional, arguments = split_arguments(words[start : min(end, stop)], release)
                if not positional:
                    kept += _shareable(arguments[0])
                    break
    return kept


def _shareable(argument: Argument) -> Sequence[str]:
    if argument.name in (*_PRIVATE, "--config", "--hf-token", "--kv-events-config"):
        return ()
    if argument.name != "--kv-transfer-config":
        return argument.words
    if config := _value("kv_transfer_config", argument.values[0].replace('"', "'")):
        return argument.name, json.dumps(config)
    return ()


def logged_words(run: Facts, release: Release) -> list[str]:
    """The flags that touch memory, with each folder of the Hub's cache as its id."""
    words = _scattered_words(run) if run.args is None else _stated_words(run.args, release)
    return [f"{m[1]}/{m[2]}" if (m := _HUB_CACHE.search(word)) else word for word in words]


def model_and_flags(
    words: list[str], release: Release, has_parser_plugin: bool
) -> tuple[str | None, list[str]]:
    """The last of each flag that touches memory, with the model apart."""
    last = {
        (a.name, a.keys): a for a in split_arguments(words, release)[1] if _is_recovered(a.name)
    }
    if has_parser_plugin:  # its path is private, and the parser is not registered without it
        last = {key: argument for key, argument in last.items() if argument.name not in _TOOL_FLAGS}
    model = last.pop(("--model", ()), None)
    return model.values[0] if model else None, [
        word for argument in last.values() for word in argument.words
    ]
