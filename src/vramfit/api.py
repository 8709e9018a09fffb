"""The Python interface. The command line is a thin layer over it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from vramfit.advice.advise import advise
from vramfit.advice.probe import Prober
from vramfit.advice.share import least_utilization
from vramfit.arguments import (
    aliases_of,
    path_text,
    require_callable,
    require_type,
    variables_of,
    words_of,
)
from vramfit.checkpoint.reader import Progress
from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.discovery.boundary import find_boundary
from vramfit.discovery.place import Place
from vramfit.engines.case import Invocation, Source
from vramfit.errors import InputError
from vramfit.files import Name
from vramfit.hardware.catalog import cards_of, catalog, common_cards
from vramfit.library import Library
from vramfit.request import Options, Sizes, card_sizes, find_cards, make_case
from vramfit.result import Check, Placements
from vramfit.typed import Typed, cards_for, parsed, typed_launch

Precision = Literal["nvfp4", "int4", "fp8", "bf16"]


def _typed(
    options: Options,
    model: Name | None,
    args: str | Sequence[str],
    env: Mapping[str, str] | None,
    aliases: Mapping[str, str] | None,
) -> Typed:
    typed = typed_launch(options, words_of(args), variables_of(env), aliases_of(aliases))
    if model is None:
        return typed
    words = path_text("model", model), *typed.invocation.words
    return replace(typed, invocation=replace(typed.invocation, words=words))


def _library(
    typed: Typed,
    aliases: Mapping[str, str] | None,
    snapshots: Name | None,
    progress: Progress | None,
) -> Library:
    require_callable("progress", progress)
    folder = None if snapshots is None else Path(path_text("snapshots", snapshots))
    return Library(typed.invocation.place, folder, progress, aliases_of(aliases))


def check(
    model: Name | None = None,
    args: str | Sequence[str] = (),
    *,
    gpu: str | Sequence[str] | None = None,
    gpu_total: Sizes = None,
    gpu_used: Sizes = None,
    vllm: str | None = None,
    sglang: str | None = None,
    env: Mapping[str, str] | None = None,
    min_concurrency: float | None = None,
    min_kv_tokens: int | None = None,
    request_len: int | None = None,
    assume_quantization: Precision | None = None,
    aliases: Mapping[str, str] | None = None,
    snapshots: Name | None = DEFAULT_FOLDER,
    progress: Progress | None = None,
) -> Check:
    """Whether `vllm serve MODEL ARGS` starts. Raises a `VramfitError` for bad input.

    `args` are vLLM's flags, or SGLang's if `sglang` names its release, as words or as one line.
    They may also be either engine's whole command, or a `docker run` line.
    Sizes are text with a unit, or bytes. `env` is the launch's environment, and defaults
    to this process's. Several names in `gpu` are one machine's cards, in rank order. `progress` is
    called with the number of shards read, and their total.
    """
    options = Options(
        vllm=vllm,
        sglang=sglang,
        gpu=gpu,
        gpu_total=gpu_total,
        gpu_used=gpu_used,
        min_concurrency=min_concurrency,
        min_kv_tokens=min_kv_tokens,
        request_len=request_len,
        assume_quantization=assume_quantization,
    )
    typed = _typed(options, model, args, env, aliases)
    library = _library(typed, aliases, snapshots, progress)
    with typed.invocation.redact_errors():
        launch, assumed = parsed(typed, options)
        cards = cards_for(typed, options, launch)
        case = replace(make_case(launch, cards, options, library), notes=assumed)
        verdict = advise(typed.engine, case)
        startup = Prober(typed.engine, case).startup(()) if verdict.sglang_version else None
        if startup and (window := startup.share_window()):
            verdict = dataclasses.replace(verdict, fraction_window=list(window))
        least = least_utilization(typed.engine, case)
        verdict = dataclasses.replace(verdict, least_utilization=least)
        return Check(**vars(verdict))


def fit(
    model: Name | None = None,
    args: str | Sequence[str] = (),
    *,
    gpus: Sequence[str] = (),
    local: bool = False,
    gpu_total: Sizes = None,
    gpu_used: Sizes = None,
    vllm: str | None = None,
    sglang: str | None = None,
    env: Mapping[str, str] | None = None,
    min_concurrency: float | None = None,
    min_kv_tokens: int | None = None,
    request_len: int | None = None,
    assume_quantization: Precision | None = None,
    aliases: Mapping[str, str] | None = None,
    common: bool = False,
    snapshots: Name | None = DEFAULT_FOLDER,
    progress: Progress | None = None,
) -> Placements:
    """The fewest cards that the launch fits on: for `gpus`, the `local` cards, the `common`
    ones, or else the whole catalog."""
    from vramfit.advice.sizing import placements_of

    options = Options(
        vllm=vllm,
        sglang=sglang,
        gpu_total=gpu_total,
        gpu_used=gpu_used,
        min_concurrency=min_concurrency,
        min_kv_tokens=min_kv_tokens,
        request_len=request_len,
        assume_quantization=assume_quantization,
    )
    require_type("gpus", gpus, str | Sequence[str])
    require_type("local", local, bool)
    names: list[str | None] = [gpus] if isinstance(gpus, str) else [*gpus]
    if local:
        names.append(None)
    if gpu_total is not None and not names:
        raise InputError("--gpu-total describes one card, so it needs --gpu or --local.")
    typed = _typed(options, model, args, env, aliases)
    library = _library(typed, aliases, snapshots, progress)
    with typed.invocation.redact_errors():
        launch, assumed = parsed(typed, options)
        env = typed.invocation.env
        named = [find_cards(replace(options, gpu=name), launch, env) for name in names]
        _, used = card_sizes(options)
        entries = common_cards() if common else catalog()
        kinds = named or [cards_of(entry, None, used[0]) for entry in entries]
        case = replace(make_case(launch, kinds[0], options, library), notes=assumed)
        notes = tuple(note for cards in named for note in cards.notes)
        return placements_of(typed.engine, case, kinds, notes)


def snapshot(
    model: Name,
    output: Name | None = None,
    *,
    revision: str | None = None,
    snapshots: Name = DEFAULT_FOLDER,
    progress: Progress | None = None,
) -> Path:
    """Save what vramfit needs of a model, to `output` or into the folder `snapshots`."""
    name = path_text("model", model)
    require_type("revision", revision, str | None)
    require_callable("progress", progress)
    directory = Path(path_text("snapshots", snapshots))
    source = Source(name=name, revision=revision)
    library = Library(Place(boundary=find_boundary()), progress=progress)
    with Invocation((name,), os.environ).redact_errors():
        if output is not None:
            output_path = Path(path_text("output", output))
            library.save_to_file(source, output_path)
            return output_path
        host_path = None
        if not Path(name).is_absolute():
            host_path = library.find_host_path(source, directory)
        return library.save_to_directory(source, directory, host_path)
