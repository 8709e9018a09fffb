import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import jsonschema
import pytest
from launches import MODELS
from support import KIMI, QWEN, VRAMFIT, config_of, write_config

import vramfit

CHECK = ["check", MODELS / QWEN, "--gpu", "h100"]


def process(*words, **options):
    return subprocess.run([*VRAMFIT, *map(str, words)], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "flags", [[], ["--tp", "3"], ["--use-replayssm"], ["--gpu-total", "18GiB", "--pp", "2"]]
)
def test_documents_follow_the_schema(cli, flags):
    jsonschema.validate(cli(*CHECK, "--json", *flags).json, cli("schema").json)


def test_a_whole_command_after_two_dashes(cli):
    ran = cli(
        "check",
        "--gpu=h100",
        "--json",
        "--tp",
        "2",
        "--",
        "vllm",
        "serve",
        MODELS / QWEN,
        "-cc.mode=3",
        "--gpu-mem",
        "0.7",
    )
    assert (
        ran.json["settings"]["gpu_memory_utilization"],
        ran.json["settings"]["tensor_parallel_size"],
    ) == (0.7, 2)


@pytest.mark.parametrize(
    "words",
    [
        ["check"],
        [*CHECK, "--gpu-total", "80"],
        [*CHECK, "--min-concurrency", "x"],
        [*CHECK, "--min-concurrency", "nan"],
        [*CHECK, "--gpu-used", "1TiB"],
        [*CHECK, "--vllm", "latest"],
        [*CHECK, "--gpu"],
        ["check", "/no/such", "--gpu", "h100"],
        ["explain", "gone.log"],
        ["gate", "--nope"],
        ["nope"],
    ],
)
def test_errors_exit_with_2_in_both_forms(cli, words):
    plain, as_json = cli(*words), cli(*words[:1], "--json", *words[1:])
    assert (plain.code, plain.out, plain.err[:7]) == (2, "", "Error: ")
    assert (as_json.code, list(as_json.json), as_json.err) == (2, ["error"], "")


def test_a_bug_of_ours_is_never_exit_1(cli, monkeypatch):
    monkeypatch.delenv("VRAMFIT_DEBUG")
    monkeypatch.setattr("vramfit.api.advise", lambda *_: 1 / 0)
    ran = cli(*CHECK)
    assert (ran.code, "bug in vramfit" in ran.err) == (2, True)


def test_help_version_and_completion(cli):
    assert cli("--version").out == f"vramfit {vramfit.__version__}\n"
    assert "--install-completion" in cli("--help").out
    assert "vramfit check" in cli("check", "-h").out
    env = os.environ | {
        "_VRAMFIT_COMPLETE": "complete_bash",
        "COMP_WORDS": "vramfit check --gpu-t",
        "COMP_CWORD": "2",
    }
    assert process(env=env).stdout.split() == ["--gpu-total"]


def test_colour_only_where_it_is_wanted(cli, monkeypatch):
    assert "\x1b" not in cli(*CHECK).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1;32mFITS" in cli(*CHECK).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli(*CHECK).out


def test_names_are_not_markup(cli, tmp_path):
    write_config(tmp_path / "[red]x\x1b[2J", config_of(QWEN))
    assert "[red]x\\x1b[2J" in cli("check", "[red]x\x1b[2J", "--gpu", "h100").out


def test_verbose_shows_formulas_and_ranges(cli):
    assert "51 piecewise and 51 full graphs" in cli(*CHECK, "-v").text


def test_an_ascii_terminal():
    done = process(
        "check",
        MODELS / KIMI,
        "--tp",
        "8",
        "--gpu",
        "h100",
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert "####" in done.stdout
    assert "\\u" not in done.stdout


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*VRAMFIT, *map(str, CHECK)], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_and_does_not_keep_a_server_down(guard):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*VRAMFIT, *map(str, CHECK), "--json"], stdout=full, stderr=subprocess.PIPE
        )
        assert (done.returncode, b"No space left" in done.stderr) == (2, True)
        words = "run", "--gpu", "h100", "vllm", "serve", MODELS / QWEN
        assert (
            subprocess.run([*VRAMFIT, *words], stdout=subprocess.PIPE, stderr=full).returncode == 7
        )


def test_a_typo_of_our_own_option_suggests_it(cli):
    assert "The nearest is --min-concurrency" in cli(*CHECK, "--min-concurency", "4").text


def test_ctrl_c_ends_quietly(hub):
    asked, released = threading.Event(), threading.Event()
    hub.intercept = lambda request: asked.set() or released.wait(30)
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    with subprocess.Popen(
        [*VRAMFIT, "check", "a/b", "--gpu", "h100"],
        env=env,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        assert asked.wait(30)
        child.send_signal(signal.SIGINT)
        assert (child.stderr.read().strip(), child.wait()) == (b"", 130)
    released.set()


@pytest.fixture
def guard(tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$PPID"; printf "%s\\n" "$@"; exit 7\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda *words: process(
        "run", "--gpu", "h100", "--vllm", "0.36.0", "--", "vllm", "serve", *words
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([str(MODELS / QWEN), "--api-key", "a b"], "FITS"),
        ([str(MODELS / QWEN)], "Note     No safetensors headers"),
        ([str(MODELS / QWEN), "--use-replayssm"], "UNKNOWN"),
        (["/no/such", "--json"], "Launching unchecked"),
    ],
)
def test_run_becomes_the_unchanged_command(guard, words, said):
    done = guard(*words)
    assert (done.returncode, done.stdout.splitlines()) == (7, [str(os.getpid()), "serve", *words])
    assert said in done.stderr


def test_run_stops_a_launch_that_fails(guard):
    done = guard(MODELS / QWEN, "-tp", "3")
    assert (done.returncode, done.stdout, "Fix 1" in done.stderr) == (1, "", True)


def test_json_is_utf8_in_any_locale(tmp_path):
    folder = tmp_path / "modèle"
    write_config(folder, config_of(QWEN))
    ran = process(
        "check", folder, "--gpu=h100", "--json", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert json.loads(ran.stdout)["model"] == str(folder)
