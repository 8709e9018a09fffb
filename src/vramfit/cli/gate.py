"""The commands that take files of launches: gate and snapshot."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vramfit import api
from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.cli import options as o
from vramfit.cli.output import emit, header_progress, show, show_error, width
from vramfit.errors import InputError, VramfitError
from vramfit.gate.runner import check_files
from vramfit.gate.snapshots import snapshot_files
from vramfit.report.gate import FORMATS, table_lines
from vramfit.report.lines import plain
from vramfit.result import EXIT_CODES

Variables = Annotated[
    list[str] | None,
    Option("--var", metavar="NAME=VALUE", help="Supply a variable. Repeat it for more."),
]


def gate(
    files: Annotated[
        list[str] | None,
        Argument(
            help="Gate files, other files of launches, or folders. Default: vramfit.yaml.",
            show_default=False,
        ),
    ] = None,
    var: Variables = None,
    alias: o.Aliases = None,
    vllm: Annotated[
        str | None,
        Option(metavar="RELEASE", help="Override every vLLM release, to try an upgrade."),
    ] = None,
    sglang: Annotated[
        str | None, Option(metavar="RELEASE", help="The same for SGLang's launches.")
    ] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="The card, for launches that name none.")
    ] = None,
    gpu_total: o.GpuTotal = None,
    gpu_used: o.GpuUsed = None,
    min_concurrency: o.MinConcurrency = None,
    min_kv_tokens: o.MinKvTokens = None,
    request_len: o.RequestLen = None,
    snapshots: o.Snapshots = None,
    allow_tight: o.AllowTight = False,
    output_format: Annotated[
        str, Option("--format", metavar="FORMAT", help=f"table, {', '.join(FORMATS)}.")
    ] = "table",
    as_json: o.AsJson = False,
) -> int:
    """Check every launch in a repository. The exit code is the worst of theirs."""
    if output_format not in ("table", *FORMATS):
        raise InputError(f"--format must be one of table, {', '.join(FORMATS)}.")
    with header_progress() as progress:
        report = check_files(
            files or (),
            variables=o.pairs(var, "--var"),
            aliases=o.pairs(alias, "--alias"),
            gpu=gpu,
            gpu_total=gpu_total,
            gpu_used=gpu_used,
            vllm=vllm,
            sglang=sglang,
            min_concurrency=min_concurrency,
            min_kv_tokens=min_kv_tokens,
            request_len=request_len,
            allow_tight=allow_tight,
            snapshots=snapshots,
            progress=progress,
        )
    if render := FORMATS.get("json" if as_json else output_format):
        emit(render(report))
    else:
        show(table_lines(report, width()))
    return report.exit_code


def _holds_launches(path: Path) -> bool:
    """A folder with a config file is a model."""
    is_model = any(os.path.exists(path / name) for name in ("config.json", "params.json"))
    return os.path.isfile(path) or (os.path.isdir(path) and not is_model)


def snapshot(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL | FILE]...",
            help="Models, or files of launches. Default: vramfit.yaml.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Where to save a single model.")
    ] = None,
    revision: Annotated[
        str | None, Option(help="A branch, tag or commit of the models named.")
    ] = None,
    var: Variables = None,
    alias: o.Aliases = None,
    vllm: o.Release = None,
    sglang: o.SglangRelease = None,
    snapshots: o.Snapshots = None,
) -> int:
    """Save what vramfit needs of a model, so that checks need no network or token."""
    files = [name for name in names or () if _holds_launches(Path(name))]
    models = [name for name in names or () if name not in files]
    if output and (files or len(models) != 1):
        raise InputError("--output takes a single model.", "Use --snapshots FOLDER for several.")
    code = 0
    with header_progress() as progress:
        for model in models:
            path = api.snapshot(
                model,
                output,
                revision=revision,
                snapshots=snapshots or DEFAULT_FOLDER,
                progress=progress,
            )
            show([plain(f"Saved {path}")])
        for result in (
            snapshot_files(
                files,
                variables=o.pairs(var, "--var"),
                aliases=o.pairs(alias, "--alias"),
                vllm=vllm,
                sglang=sglang,
                snapshots=snapshots,
                progress=progress,
            )
            if files or not models
            else ()
        ):
            if isinstance(result, VramfitError):
                code = EXIT_CODES["error"]
                show_error(result)
            else:
                show([plain(f"Saved {result}")])
    return code
