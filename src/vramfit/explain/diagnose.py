"""A log's cause and fixes. Where the log and the prediction disagree, the log is believed."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from msgspec import structs

from vramfit.arguments import aliases_of, path_text, variables_of, words_of
from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.discovery.boundary import find_boundary
from vramfit.discovery.place import Place
from vramfit.engines.case import Case, Invocation
from vramfit.engines.outcome import Unmodelled
from vramfit.engines.registry import engine_of_log
from vramfit.engines.seam import Engine
from vramfit.errors import InputError, ModelError
from vramfit.explain.predict import predict
from vramfit.explain.setting import Log, pasted_launch, with_card
from vramfit.library import Library
from vramfit.redaction.messages import format_value
from vramfit.request import Options, Sizes, card_names, find_cards, make_case
from vramfit.result import Explanation, LoggedLaunch, Observed, Problem, Verdict, releases
from vramfit.typed import engine_for
from vramfit.units import GIB

_TELLING_BYTES = 2**20
_UNDIAGNOSED = ("other_error", "incomplete")


class _Lacks(Exception):
    """The log lacks something that a prediction needs."""


def _observe(options: Options, stream: IO[bytes]) -> tuple[Engine, Log]:
    """The log's start tells its engine, so a pipe is first copied to a file."""
    if not stream.seekable():
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            return _observe(options, copy)
    position = stream.tell()
    named = None if options.vllm else engine_of_log(stream.read(_TELLING_BYTES))
    stream.seek(position)
    engine = engine_for(options, named)
    return engine, engine.observe(stream)


def _read(options: Options, log: str | os.PathLike[str] | IO[bytes]) -> tuple[Engine, Log]:
    if isinstance(log, str | os.PathLike):
        try:
            with Path(log).open("rb") as stream:
                return _observe(options, stream)
        except OSError as error:
            raise InputError(f"Cannot read {log}: {error.strerror}.") from None
        except ValueError:
            raise InputError("The log's path holds a null character.") from None
    if not hasattr(log, "read") or not isinstance(log.read(0), bytes):
        raise InputError(f"`log` must be a path or a binary stream, not {type(log).__name__}.")
    return _observe(options, log)


def _require_startup(log: Log, model: str | None) -> None:
    """A bare out-of-memory error will do, if the user says which model it is about."""
    if log.comes_from_engine or (log.is_memory_failure and model):
        return
    tip = "Give the output of `vllm serve`, from its first line if you can."
    if log.is_memory_failure:
        tip = (
            "It has an out-of-memory error, but nothing in it comes from vLLM. If it is vLLM's, "
            "pass --model and the launch's flags."
        )
    raise InputError("The log holds no vLLM startup, nor one of SGLang.", tip)


def _case(
    engine: Engine, model: str | None, flags: Invocation, options: Options, library: Library
) -> Case:
    needed = {"--model MODEL": model, "--gpu NAME": options.gpu}
    if missing := [option for option, value in needed.items() if not value]:
        raise _Lacks(
            f"For the prediction and checked fixes, pass {' and '.join(missing)}, which the "
            "log does not give."
        )
    whole = structs.replace(flags, words=(model, *flags.words))
    try:
        with whole.redact_errors():
            launch = engine.parse(whole, engine.release(options.release_for(engine)))
            return make_case(launch, find_cards(options, launch, flags.env), options, library)
    except ModelError as error:
        raise _Lacks(
            f"The model could not be read, so nothing is predicted. {error.message} Pass "
            "--model with its folder or Hub id."
        ) from None


def _by_the_log(verdict: Verdict, log: Log, observed: Observed, flags: list[str]) -> Verdict:
    if log.other_platform:
        text = f"The log is from {log.other_platform}, and vramfit models only NVIDIA GPUs."
        return replace(verdict, problem=Problem(None, 0, text))
    verdict = replace(verdict, advice=[*log.corrections(observed, flags), *verdict.advice])
    if observed.outcome == "starts":
        return replace(verdict, verdict="fits", starts=True, problem=None)
    rank = verdict.problem.rank if verdict.problem else 0
    problem = Problem(observed.phase, rank, log.cause(observed, verdict.problem))
    if observed.outcome == "serving":
        problem = replace(problem, phase="serving")
        return replace(verdict, verdict="fails", starts=True, problem=problem)
    if observed.outcome in _UNDIAGNOSED:
        return replace(verdict, verdict="unknown", starts=None, problem=problem)
    return replace(verdict, verdict="fails", starts=False, problem=problem)


def _with_cards(launch: LoggedLaunch, case: Case) -> LoggedLaunch:
    """As the prediction took them, so that the launch can be checked again without its log."""
    gpu = min(case.cards.gpus, key=lambda gpu: gpu.total_bytes - gpu.used_bytes)
    return replace(
        launch,
        cuda_total_gib=round(gpu.total_bytes / GIB, 2),
        others_use_gib=round(gpu.used_bytes / GIB, 2),
    )


def explain_log(
    log: str | os.PathLike[str] | IO[bytes],
    args: str | Sequence[str] = (),
    *,
    gpu: str | Sequence[str] | None = None,
    gpu_total: Sizes = None,
    gpu_used: Sizes = None,
    vllm: str | None = None,
    sglang: str | None = None,
    env: Mapping[str, str] | None = None,
    aliases: Mapping[str, str] | None = None,
    snapshots: str | os.PathLike[str] = DEFAULT_FOLDER,
) -> Explanation:
    """Explain a startup log, given as a path or a binary stream.

    `args` are the engine's flags that the log lacks, `--model` among them. They win over the log's.
    """
    given = words_of(args)
    library = Library(
        snapshots=Path(path_text("snapshots", snapshots)), aliases=aliases_of(aliases)
    )
    options = Options(vllm=vllm, sglang=sglang, gpu=gpu, gpu_total=gpu_total, gpu_used=gpu_used)
    engine, seen = _read(options, log)
    pasted = pasted_launch(engine, seen)
    env = {**variables_of(env), **pasted.env}
    version = options.release_for(engine) or seen.version or pasted.release
    release, release_note = seen.release(version)
    options, notes = with_card(structs.replace(options, **{engine.name: str(release)}), seen)
    # A log is untrusted input, so only the user may name a --config file elsewhere.
    place = Place(boundary=find_boundary(allowed_files=given))
    invocation = Invocation((*pasted.words, *given), env, place)
    redactor = invocation.redactor
    with invocation.redact_errors():
        model, flags = seen.model_and_flags(release, pasted.words, given)
    _require_startup(seen, model)
    observed, predicted = seen.figures(release, flags), None
    launch = LoggedLaunch(
        engine=engine.name,
        vllm=version if engine.name == "vllm" else None,
        release=None if engine.name == "vllm" else version,
        model=model and format_value(model),
        gpu=", ".join(card_names(options.gpu)) or None,
        cuda_total_gib=seen.total_bytes and round(seen.total_bytes / GIB, 2),
        args=engine.redact_args(flags, release, redactor),
        args_complete=seen.has_all_flags or pasted.is_whole,
        compile_cache=seen.compile_cache,
    )
    verdict = Verdict(verdict="unknown", starts=None, model=launch.model)
    if observed.outcome not in _UNDIAGNOSED and not seen.other_platform:
        notes += seen.notes(flags)
        try:
            logged = structs.replace(invocation, words=tuple(flags))
            case = _case(engine, model, logged, options, library)
        except _Lacks as lack:
            notes.append(str(lack))
            notes += filter(None, [version and release_note])
        else:
            notes += filter(None, [release_note])
            case = structs.replace(case, usable_flags=seen.usable_flags(version, case))
            if not isinstance(engine.start(case), Unmodelled):
                case = seen.completed(case, observed, launch.args_complete)
            verdict, predicted = predict(engine, case, seen, observed)
            # The log shows or implies these variables. The others are the reader's own.
            logged_env = {
                name: redactor.redact_variable(name, value)
                for name, value in case.launch.variables.items()
                if name in pasted.env or name not in env
            }
            launch = _with_cards(replace(launch, env=logged_env), case)
    if predicted and not launch.args_complete:
        notes.append(
            "The log has no whole list of settings, so flags may be missing here. Pass them "
            "after the log's name, and append a fix to your own command."
        )
    verdict = replace(verdict, **releases(engine.name, version), notes=[*verdict.notes, *notes])
    verdict = _by_the_log(verdict, seen, observed, flags)
    return Explanation(**vars(verdict), observed=observed, predicted=predicted, launch=launch)
