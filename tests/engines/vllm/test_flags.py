import shlex
from pathlib import Path

import pytest

from vramfit import InputError
from vramfit.engines.case import Invocation
from vramfit.engines.vllm.flags.options import Compilation, Passes
from vramfit.engines.vllm.flags.parse import parse_launch
from vramfit.engines.vllm.flags.words import expand_shorthands
from vramfit.version import Version


def parse(line, minor=36):
    return parse_launch(Invocation(tuple(shlex.split(line)), {}), Version(0, minor))


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("m --tensor_parallel_size=4", "tensor_parallel_size", 4),
        ("m -tp 2 -tp 8", "tensor_parallel_size", 8),
        ("m --max-model-len 32k", "max_model_len", 32000),
        ("m --max-model-len 32K", "max_model_len", 32768),
        ("m --max-model-len 1.5k", "max_model_len", 1500),
        ("m --max-model-len -1", "max_model_len", -1),
        ("m --max-model-len auto", "max_model_len", -1),
        ("m --no-enable-prefix-caching", "enable_prefix_caching", False),
        ("m --disable-prefix-caching", "enable_prefix_caching", False),
        ("m --kv-cache-memory 1G", "kv_cache_memory_bytes", 2**30),
        ("m --device-memory-utilization 0.5", "gpu_memory_utilization", 0.5),
        (
            "m -cc '{\"max_cudagraph_capture_size\": 1K}'",
            "compilation_config",
            Compilation(max_cudagraph_capture_size=1024),
        ),
        ("m -O1", "optimization_level", 1),
        ("m -O 0", "optimization_level", 0),
        (
            "m -cc.mode=3 -cc.pass_config.fuse_allreduce_rms false",
            "compilation_config",
            Compilation(mode=3, pass_config=Passes(False)),
        ),
        ("""m -cc.mode=1 -cc '{"cudagraph_mode": 2}'""", "compilation_config", Compilation(mode=1)),
        (
            "m -cc.cudagraph_capture_sizes+=1,2 -cc.cudagraph_capture_sizes+ 4",
            "compilation_config",
            Compilation(cudagraph_capture_sizes=(1, 2, 4)),
        ),
        ("m --cudagraph-capture-sizes 1 2 --port 1", "cudagraph_capture_sizes", (1, 2)),
        ("--trust-remote-code m --served-model-name a b", "model", "m"),
        ("--model m", "model", "m"),
        ("""m -sc '{"method": "mtp"}' -sc None""", "draft", None),
    ],
)
def test_spellings(line, field, value):
    assert getattr(parse(line), field) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-modle-len 4096", "nearest is --max-model-len"),
        ("m --tp 8", "Did you mean --tensor-parallel-size"),
        ("m --max-num", "ambiguous"),
        ("m --calculate-kv-scales", "removed after 0.27"),
        ("m --swap-space 8", "removed after 0.17"),
        ("m --moe-backend trition", "no value 'trition'. The nearest is triton"),
        ("m --scheduling-policy FCFS", "no value 'FCFS'"),
        ("m --port http", "--port must be a number"),
        ("m -cc.level=3", "has no key 'level'"),
        ("m -cc.pass_config.enable_sp=true", "no key enable_sp .* removed after 0.31"),
        ("m -cc.cudagraph_mode=ALL", "no value 'ALL'"),
        ("m -cc.pass_config=3", "must be a JSON object"),
        ("m -ac.backend=XFORMERS", "no value 'XFORMERS'"),
        ("m --profiler-config.profiler=perf", "no value 'perf'"),
        ("m -sc.method=ngram -sc.bogus=1", "has no key 'bogus'"),
        ("m -sc.num_speculative_tokens=1", "needs a method or a model"),
        ("m --port.a=1", "not a JSON flag"),
        ("m '--api-key sesame'", "^--api-key is joined to more text in one word"),
        ("m --config a.yaml --config b.yaml", "one --config file"),
        ("m --config=a.yaml", "two words"),
        ("m -tp 4096 -pp 2", "past the limit"),
        ("m --max-model-len", "needs a value"),
        ("m --enforce-eager=true", "takes no value"),
        ("m --enforce-eager true", "belongs to no flag"),
        ("m -sc {method:mtp}", "JSON object"),
        ("m --dtype bf16", "--dtype has no value 'bf16'"),
        ("--port 1", "No model"),
        *(
            (f"m --gpu-memory-utilization {v}", "a number from")
            for v in ("0", "-1", "nan", "inf", "90")
        ),
        *(
            (f"m --max-model-len {v}", "whole number")
            for v in ("0", "-2", "1.5K", "1e99", "9" * 30)
        ),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(InputError, match=message):
        parse(line)


def test_shorthands():
    assert expand_shorthands(["--tp=2", "--spec_config.method", "mtp"]) == [
        "--tensor-parallel-size=2",
        "--speculative-config.method",
        "mtp",
    ]


def test_the_command_line_wins_over_a_config_file():
    Path("c.yaml").write_bytes(
        b"\xef\xbb\xbfmodel: a\r\nmax_model_len: 4096\r\nmax-num-seqs: 8\r\n"
        b"limit-mm-per-prompt: {image: 0}\r\n"
    )
    launch = parse("--max-num-seqs 2 --config c.yaml")
    assert (launch.model, launch.max_model_len, launch.max_num_seqs) == ("a", 4096, 2)
    assert launch.limit_mm_per_prompt == {"image": 0}


def test_false_in_a_config_file_is_dropped_before_0_28():
    Path("c.yaml").write_text("enable-prefix-caching: false")
    assert [parse("m --config c.yaml", minor).enable_prefix_caching for minor in (27, 28)] == [
        None,
        False,
    ]


def test_a_typo_in_a_config_file_names_its_line():
    Path("c.yaml").write_text("port: 1\nmax-modle-len: 1")
    with pytest.raises(InputError, match=r"c\.yaml:2"):
        parse("m --config c.yaml")


@pytest.mark.parametrize(
    "line",
    ["m --kv-cache-dtype fp8_per_token_head", "m -ac.indexer_kv_dtype=fp8", "m --spec-tokens 1"],
)
def test_what_a_later_release_brings_says_when(line):
    with pytest.raises(InputError, match=r"vLLM 0\.19 has no .* it arrives in 0\.2"):
        parse(line, 19)
