"""Check every launch in some files, reading each model once."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vramfit.checkpoint.reader import Progress
from vramfit.discovery.command import Command
from vramfit.discovery.text import first_gap, shown
from vramfit.errors import InputError, VramfitError
from vramfit.files import Name
from vramfit.gate.jobs import Job, Reader
from vramfit.gate.sharing import Server, held_before, with_joint_fixes
from vramfit.gate.verdicts import Checker
from vramfit.library import Library
from vramfit.redaction.messages import format_internal_error
from vramfit.redaction.names import is_credential_name
from vramfit.redaction.redactor import Redactor
from vramfit.request import Options, Sizes
from vramfit.result import EXIT_CODES, Checked, Failure, GateReport, Verdict, exit_code


def _expectation(job: Job) -> str:
    text = job.settings.get("expect") or "fits"
    if gap := first_gap(text):
        raise InputError(gap.describe())
    expect = shown(text).lower()
    if expect not in ("fits", "fails", "unknown"):
        raise InputError(f"expect must be fits, fails or unknown, not {expect!r}.")
    return expect


def _exit_code(verdict: Verdict, expect: str, allow_tight: bool) -> int:
    if verdict.verdict == expect:
        return EXIT_CODES["fits"]
    if expect == "fails" and verdict.verdict == "fits":  # so that its mark is removed
        return EXIT_CODES["fails"]
    return exit_code(verdict.verdict, allow_tight)


def _is_row_value_printable(name: str, job: Job, redactor: Redactor) -> bool:
    value = job.variables[name]
    if redactor.is_redacted_by_flag(value):
        return False
    is_setting = value in job.settings.values() and not is_credential_name(name)
    if is_setting or redactor.is_printed_by_flag(value):
        return True
    return redactor.redact_variable(name, value) == value


def _format_label(job: Job, redactor: Redactor) -> str | None:
    """Return the launch's name and its matrix row."""
    names = [job.name, job.found.name if isinstance(job.found, Command) else None]
    words = [name for name in names if name]
    redacted_names = [name for name in job.row if not _is_row_value_printable(name, job, redactor)]
    for name in job.row:
        value = f"${name}" if name in redacted_names else job.variables[name]
        words.append(f"{name}={value}")
    if redacted_names:
        words.append(f"(row {job.row_number})")
    return " ".join(words) or None


def _check(job: Job, checker: Checker, servers: list[Server], allow_tight: bool) -> Checked:
    """`servers` are the earlier ones of its file, and it joins them."""
    expect, answer, failure, code = "fits", None, None, EXIT_CODES["error"]
    try:
        expect = _expectation(job)
        if isinstance(job.found, VramfitError):
            raise job.found
        checker.held_bytes = held_before(job.found, servers)
        answer = checker.answer(job.found)
        code = _exit_code(answer.verdict, expect, allow_tight)
    except VramfitError as error:
        failure = Failure(error.kind, error.message, error.tip)
    except Exception as error:  # one bad launch does not stop the others, even through our bug
        failure = Failure("error", format_internal_error(error))
    if isinstance(job.found, Command):
        servers.append(Server(job.found, answer))
    return Checked(
        file=job.file,
        line=job.line,
        name=_format_label(job, checker.redactor),
        expect=expect,
        exit_code=code,
        result=answer.verdict if answer else None,
        error=failure,
    )


def _ambiguous_names(jobs: Iterator[Job]) -> set[str]:
    """The paths in launches that lead to different places on the host."""
    places: dict[str, set[tuple[Path, ...]]] = {}
    for found in (job.found for job in jobs if isinstance(job.found, Command)):
        for name in (shown(word).rpartition("=")[2] for word in found.words):
            if name.startswith(("/", ".")):
                places.setdefault(name, set()).add(tuple(found.place.paths(name)))
    return {name for name, paths in places.items() if len(paths) > 1}


def check_files(
    files: Sequence[Name] = (),
    *,
    variables: Mapping[str, str] | None = None,
    aliases: Mapping[str, str] | None = None,
    gpu: str | Sequence[str] | None = None,
    gpu_total: Sizes = None,
    gpu_used: Sizes = None,
    vllm: str | None = None,
    sglang: str | None = None,
    min_concurrency: float | None = None,
    min_kv_tokens: int | None = None,
    request_len: int | None = None,
    allow_tight: bool = False,
    snapshots: Name | None = None,
    progress: Progress | None = None,
) -> GateReport:
    """Check the launches in gate files, scripts, manifests and the like, or in folders of them.

    The default file is vramfit.yaml. `vllm` overrides every release. `gpu` and the minimums hold
    for the launches that give none.
    """
    given = Options(
        vllm=vllm,
        sglang=sglang,
        gpu=gpu,
        gpu_total=gpu_total,
        gpu_used=gpu_used,
        min_concurrency=min_concurrency,
        min_kv_tokens=min_kv_tokens,
        request_len=request_len,
    )
    shared, launches = Library(progress=progress), []
    groups = list(Reader(variables or {}, aliases or {}).groups(files))
    ambiguous = _ambiguous_names(job for jobs in groups for job in jobs)
    for jobs in groups:
        servers: list[Server] = []
        for job in jobs:
            library = shared.seen_from(Path(snapshots or job.snapshots), job.aliases, ambiguous)
            launches.append(_check(job, Checker(job, given, library), servers, allow_tight))
        for index, verdict in with_joint_fixes(servers).items():
            position = index - len(servers)  # a group is either one error, or all launches
            launches[position] = dataclasses.replace(launches[position], result=verdict)
    return GateReport(launches)
