"""The commands that take a launch: check, fit and run."""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

from rich.text import Text
from typer import Context, Option

from vramfit import api
from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.cli import options as o
from vramfit.cli.output import ascii_only, emit, header_progress, show, width
from vramfit.discovery.single import launch_in
from vramfit.engines.registry import EVERY_ENGINE, engine_in
from vramfit.errors import InputError, OutputError, VramfitError
from vramfit.redaction.messages import format_internal_error, format_program_name
from vramfit.report.documents import json_text
from vramfit.report.lines import wrapped
from vramfit.report.terminal import headline, note_lines, verdict_lines
from vramfit.result import exit_code


def check(
    context: Context,
    _command: o.Command = None,
    vllm: o.Release = None,
    sglang: o.SglangRelease = None,
    gpu: o.GpuNames = None,
    gpu_total: o.GpuTotals = None,
    gpu_used: o.GpusUsed = None,
    min_concurrency: o.MinConcurrency = None,
    min_kv_tokens: o.MinKvTokens = None,
    request_len: o.RequestLen = None,
    alias: o.Aliases = None,
    assume_quantization: o.Assumed = None,
    snapshots: o.Snapshots = None,
    allow_tight: o.AllowTight = False,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> int:
    """Say whether a launch starts, and with how much KV cache.

    Exits with 0 (fits), 1 (fails), 2 (error) or 3 (tight, unknown).
    Takes any `vllm serve` flag, and --tp, --pp, --dp and --spec-config for short.
    With --sglang, the flags are SGLang's.
    A whole server command or `docker run` line can follow `--`.
    Without --gpu, the local cards are read.
    """
    assumed: Any = assume_quantization
    with header_progress() as progress:
        verdict = api.check(
            args=context.obj,
            gpu=gpu,
            gpu_total=gpu_total,
            gpu_used=gpu_used,
            vllm=vllm,
            sglang=sglang,
            min_concurrency=min_concurrency,
            min_kv_tokens=min_kv_tokens,
            request_len=request_len,
            aliases=o.pairs(alias, "--alias"),
            assume_quantization=assumed,
            snapshots=snapshots or DEFAULT_FOLDER,
            progress=progress,
        )
    if as_json:
        emit(json_text(verdict))
    else:
        show(verdict_lines(verdict, width(), verbose, ascii_only()))
    return exit_code(verdict.verdict, allow_tight)


def fit(
    context: Context,
    _command: o.Command = None,
    vllm: o.Release = None,
    sglang: o.SglangRelease = None,
    gpu: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only these cards: repeat it, or use commas.")
    ] = None,
    local: Annotated[bool, Option("--local", help="Only the cards of this machine.")] = False,
    every_card: Annotated[
        bool, Option("--all", help="The whole catalog, not only the common cards.")
    ] = False,
    gpu_total: o.GpuTotal = None,
    gpu_used: o.GpuUsed = None,
    min_concurrency: o.MinConcurrency = None,
    min_kv_tokens: o.MinKvTokens = None,
    request_len: o.RequestLen = None,
    alias: o.Aliases = None,
    assume_quantization: o.Assumed = None,
    snapshots: o.Snapshots = None,
    as_json: o.AsJson = False,
) -> int:
    """The fewest cards of each kind that this launch fits on."""
    from vramfit.report.tables import placement_lines

    assumed: Any = assume_quantization
    names = [name for names in gpu or () for name in names.split(",")]
    is_short = not (names or local or every_card or as_json)
    with header_progress() as progress:
        found = api.fit(
            args=context.obj,
            gpus=names,
            local=local,
            common=is_short,
            gpu_total=gpu_total,
            gpu_used=gpu_used,
            vllm=vllm,
            sglang=sglang,
            min_concurrency=min_concurrency,
            min_kv_tokens=min_kv_tokens,
            request_len=request_len,
            aliases=o.pairs(alias, "--alias"),
            assume_quantization=assumed,
            snapshots=snapshots or DEFAULT_FOLDER,
            progress=progress,
        )
    if as_json:
        emit(json_text(found))
    else:
        show(placement_lines(found, width(), is_short))
    return exit_code(found.verdict)


def _tell(lines: Iterable[Text]) -> None:
    """On standard error, if there is one that can be written."""
    if sys.stderr:
        with suppress(OutputError):
            show(lines, sys.stderr)


def _replace_process(command: list[str]) -> None:
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        program = format_program_name(command[0])
        raise InputError(f"Cannot run {program}: {error.strerror}.") from None


def run(
    context: Context,
    _command: o.Command = None,
    vllm: o.Release = None,
    sglang: o.SglangRelease = None,
    gpu: o.GpuNames = None,
    gpu_total: o.GpuTotals = None,
    gpu_used: o.GpusUsed = None,
    min_concurrency: o.MinConcurrency = None,
    min_kv_tokens: o.MinKvTokens = None,
    request_len: o.RequestLen = None,
    alias: o.Aliases = None,
) -> int:
    """Guard a launch. It stops on `fails`, and else becomes the command."""
    command: list[str] = context.obj
    if not command:
        raise InputError(
            "There is no command to run.", "Write: vramfit run -- vllm serve MODEL ..."
        )
    try:
        aliases = o.pairs(alias, "--alias")
        if not (engine_in(command) or launch_in(command, EVERY_ENGINE, aliases=aliases)):
            raise InputError("The command is not `vllm serve`, nor SGLang's server.")
        with header_progress() as progress:
            verdict = api.check(
                args=command,
                gpu=gpu,
                gpu_total=gpu_total,
                gpu_used=gpu_used,
                vllm=vllm,
                sglang=sglang,
                min_concurrency=min_concurrency,
                min_kv_tokens=min_kv_tokens,
                request_len=request_len,
                aliases=aliases,
                snapshots=None,
                progress=progress,
            )
    except Exception as error:  # no fault of ours may keep a server down
        cause = format_internal_error(error)
        if isinstance(error, VramfitError):
            cause = error.message
        _tell(wrapped("vramfit:", f"Launching unchecked. {cause}", width(), indent=0))
    else:
        if verdict.verdict == "fails":
            _tell(verdict_lines(verdict, width(), ascii_only=ascii_only(sys.stderr)))
            return exit_code("fails")
        _tell(chain(headline(verdict, width()), note_lines(verdict.notes, width())))
    _replace_process(command)
    return 0
