"""A phase that the log shows as passed overrides a predicted failure in it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import (
    LOADED,
    LOGS,
    OOM,
    READY,
    SGLANG_LOADED,
    SGLANG_READY,
    STARTED,
    TOO_LONG,
    error,
    explain,
    log,
)
from support import LLAMA

from vramfit.engines.logs.phases import get_passed_phases
from vramfit.result import Observed

pytestmark = pytest.mark.usefixtures("isolated", "in_models")

TOOL_ARGS = "'enable_auto_tool_choice': True, 'tool_call_parser': 'llama3_json'"
TOOL_FLAGS = "--enable-auto-tool-choice --tool-call-parser llama3_json"
SGLANG_WARMUP_OOM = f"{SGLANG_LOADED}Capture cuda graph begin.\n{OOM}"


def add_args(text, args):
    return text.replace("'max_model_len'", f"{args}, 'max_model_len'")


def assert_no_fix_is_checked(result, phase):
    assert result.fixes == []
    assert result.advice[-1].startswith(f"No fix can be checked: the prediction fails at {phase},")
    assert "No flag helps" not in repr(result)


@pytest.mark.parametrize(
    ("text", "args"),
    [
        (add_args(LOGS["kv_cache"], TOOL_ARGS), ""),
        (LOGS["kv_cache"], TOOL_FLAGS),
        (f"vllm serve {LLAMA} {TOOL_FLAGS}\n{TOO_LONG}", ""),
    ],
    ids=["logged", "given", "pasted"],
)
def test_tool_parser_is_kept_with_auto_tool_choice(text, args):
    result = explain(text, args)
    assert result.predicted.outcome != "config"
    assert TOOL_FLAGS in result.fixes[0].command


def test_tool_flags_are_dropped_with_their_plugin():
    result = explain(add_args(LOGS["kv_cache"], f"{TOOL_ARGS}, 'tool_parser_plugin': '/a/p.py'"))
    assert "tool" not in result.fixes[0].command


def test_redundant_experts_are_kept_with_eplb():
    args = (
        "'tensor_parallel_size': 2, 'data_parallel_size': 3, 'enable_expert_parallel': True, "
        "'enable_eplb': True, 'eplb_config': EPLBConfig(window_size=1000, num_redundant_experts=4)"
    )
    result = explain(log("0.30.0", READY, args=args, model="Qwen/Qwen3-30B-A3B"))
    assert result.predicted.outcome == "starts"


def test_module_path_is_kept_with_a_custom_connector():
    args = (
        "'kv_transfer_config': KVTransferConfig(kv_connector='Custom', kv_role='kv_both', "
        "kv_ip='192.0.2.1', kv_connector_module_path='my.connector')"
    )
    result = explain(add_args(LOGS["kv_cache"], args))
    assert "does not model the KV connector Custom" in result.notes[0]


@pytest.mark.parametrize(
    ("text", "args", "assumption"),
    [
        (LOGS["kv_cache"], "--enable-auto-tool-choice", "a tool parser"),
        (
            LOGS["kv_cache"],
            "--attention-backend FLASH_ATTN --attention-config.backend FLASH_ATTN",
            "one attention backend",
        ),
        (
            log("0.30.0", error("profile_run", OOM), model="Qwen/Qwen3-30B-A3B"),
            "--enable-eplb --tp 2",
            "--enable-expert-parallel",
        ),
        (LOGS["kv_cache"].replace("8192", "140000"), "", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"),
        (SGLANG_WARMUP_OOM, "--context-length 140000", "LONGER_CONTEXT_LEN=1"),
    ],
    ids=["tool-parser", "backend", "expert-parallel", "vllm-length", "sglang-length"],
)
def test_setting_that_an_accepted_launch_implies_is_assumed(text, args, assumption):
    result = explain(text, args)
    assumptions = [note for note in result.notes if "settings were accepted" in note]
    assert len(assumptions) == 1
    assert f"{assumption} is assumed" in assumptions[0]
    assert result.predicted.outcome != "config"
    assert result.fixes


def test_logged_config_error_keeps_its_fix():
    text = log(
        "0.30.0", error("verify", "ValueError: 140000 is greater than the derived max_model_len")
    )
    result = explain(text, "--max-model-len 140000")
    assert (result.problem.phase, result.predicted.outcome) == ("config", "config")
    assert result.fixes[0].args[0] == "--max-model-len"


@pytest.mark.parametrize(
    ("text", "args", "phase"),
    [
        (LOGS["kv_cache"], "--tp 3", "kv_cache"),
        (LOGS["serving"], "--tp 3", "serving"),
        (OOM, f"--model {LLAMA} --tp 3", None),
        (SGLANG_WARMUP_OOM, "--tp-size 3", "warmup"),
    ],
    ids=["kv_cache", "serving", "fails", "sglang"],
)
def test_contradicted_config_error_is_only_a_note(text, args, phase):
    result = explain(text, args)
    assert (result.verdict, result.problem.phase) == ("fails", phase)
    assert "heads" not in result.problem.message
    assert "not config" in result.notes[0]
    assert "heads" in result.notes[1]
    assert_no_fix_is_checked(result, "config")


def test_contradicted_load_failure_gives_no_fixes_without_the_logged_weights():
    result = explain(TOO_LONG, "--model meta-llama/Llama-3.1-70B", vllm="0.30.0")
    assert result.problem.phase == "kv_cache"
    assert_no_fix_is_checked(result, "load")


def test_weights_that_fill_the_gpu_do_not_pass_the_load_phase():
    text = SGLANG_LOADED.replace("63.48", "0.00").replace("15.02", "78.50")
    text += "ValueError: Loaded weights leave no GPU memory for the KV cache\n"
    result = explain(text, "--model-path meta-llama/Llama-3.1-70B")
    assert result.fixes[0].args[0] == "--tp-size"


def test_load_peak_is_calibrated_to_the_logged_weights():
    text = LOGS["kv_cache"].replace("14.99", "79.10")
    result = explain(text)
    assert ["--max-model-len", "4096"] in [fix.args for fix in result.fixes]
    assert "after loading" not in repr(result)


def test_passed_free_memory_check_overrides_gpu_used():
    result = explain(LOGS["kv_cache"], gpu_used="30GiB")
    assert result.predicted.outcome != "free_memory"
    assert result.fixes
    assert "30.00 GiB" not in repr(result)


def test_sglang_serving_fix_ignores_a_contradicted_warmup_failure():
    result = explain(SGLANG_READY + OOM, "--mem-fraction-static 0.995")
    assert result.predicted.outcome == "warmup"
    assert 0.98 <= float(result.fixes[0].args[1]) < 0.995


def test_started_server_gets_no_fixes_for_a_tight_prediction():
    result = explain(STARTED.replace("58.11 GiB", "1.00 GiB"))
    assert (result.verdict, result.fixes, result.advice) == ("fits", [], [])


def test_contradicted_pessimistic_failure_gives_no_advice():
    text = log("0.30.0", error("profile_run", OOM), model="Qwen/Qwen3-32B-AWQ")
    result = explain(text, gpu="h100", gpu_total="19.4GiB")
    assert result.fixes
    assert [advice.split()[0] for advice in result.advice] == ["Lowering"]  # the log's own advice


@pytest.mark.parametrize(
    ("text", "args"),
    [
        (log("0.30.0", LOADED, READY), "--gpu-memory-utilization 0.1"),
        (SGLANG_READY, "--mem-fraction-static 0.1"),
    ],
    ids=["vllm", "sglang"],
)
def test_started_server_reports_no_contradicted_cache(text, args):
    result = explain(text, args)
    assert (result.verdict, result.predicted.outcome) == ("fits", "kv_cache")
    assert (result.kv_cache, result.fixes, result.advice) == (None, [], [])


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("config", ()),
        ("incomplete", ()),
        ("fails", ("config",)),
        ("load", ("free_memory",)),
        ("mamba_cache", ("profile",)),
        ("warmup", ("mamba_cache",)),
        ("serving", ("warmup",)),
    ],
)
def test_last_passed_phase(outcome, expected):
    assert get_passed_phases(Observed(outcome=outcome))[-1:] == expected


@settings(max_examples=30)
@given(
    outcome=st.sampled_from(sorted(LOGS)),
    flags=st.sets(
        st.sampled_from(
            [
                "--tp 3",
                "--enable-auto-tool-choice",
                "--enable-eplb",
                "--max-model-len 200000",
                "--max-num-batched-tokens 4",
            ]
        ),
        min_size=1,
        max_size=2,
    ),
)
def test_predicted_config_error_never_changes_the_logged_result(outcome, flags):
    result = explain(LOGS[outcome], " ".join(sorted(flags)))
    assert result.observed.outcome == outcome
    assert (result.problem.phase if result.problem else "starts") == outcome
    assert "No flag helps: this needs" not in repr(result)
    assert not (result.predicted.outcome == "config" and result.fixes)


def test_assumed_variable_is_part_of_the_exported_launch():
    result = explain(log("0.30.0", READY, args="'max_model_len': 200000"))
    assert result.launch.env == {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
