"""The explain command."""

import sys
from typing import Annotated

from typer import Argument, Context

from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.cli import options as o
from vramfit.cli.output import ascii_only, emit, show, width
from vramfit.discovery.text import is_flag
from vramfit.errors import InputError
from vramfit.explain.diagnose import explain_log
from vramfit.report.documents import json_text
from vramfit.report.explanation import explanation_lines, shareable_document
from vramfit.result import exit_code


def explain(
    context: Context,
    _log: Annotated[
        list[str] | None,
        Argument(
            metavar="LOG [engine flags]",
            help="A file, or - for standard input. Then any flags that it lacks, such as --model.",
            show_default=False,
        ),
    ] = None,
    vllm: o.Release = None,
    sglang: o.SglangRelease = None,
    gpu: o.GpuNames = None,
    gpu_total: o.GpuTotals = None,
    gpu_used: o.GpusUsed = None,
    alias: o.Aliases = None,
    snapshots: o.Snapshots = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> int:
    """Give the cause and the fix for a vLLM or SGLang startup log."""
    words: list[str] = context.obj
    at = -1 if words and is_flag(words[0]) else 0
    if not words or is_flag(words[at]):
        raise InputError("No log is named.", "Give a file, or - for standard input.")
    log = words.pop(at)
    found = explain_log(
        sys.stdin.buffer if log == "-" else log,
        words,
        gpu=gpu,
        gpu_total=gpu_total,
        gpu_used=gpu_used,
        vllm=vllm,
        sglang=sglang,
        aliases=o.pairs(alias, "--alias"),
        snapshots=snapshots or DEFAULT_FOLDER,
    )
    if as_json:
        emit(json_text(shareable_document(found)))
    else:
        show(explanation_lines(found, width(), verbose, ascii_only()))
    return exit_code(found.verdict)
