"""Save the models that some files launch."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from vramfit.checkpoint.reader import Progress
from vramfit.discovery.command import Command
from vramfit.engines.registry import engine_named
from vramfit.errors import InputError, VramfitError
from vramfit.files import Name
from vramfit.gate.jobs import Job, Reader
from vramfit.gate.setting import Undecided, build_invocation, known, releases_of
from vramfit.library import Library
from vramfit.request import Options


def _release(job: Job, found: Command, given: Options) -> str | None:
    try:
        return releases_of(job, found, given)[-1]
    except Undecided:  # any release reads the model's name
        return None


def _save(
    job: Job,
    found: Command,
    given: Options,
    library: Library,
    directory: Path,
    attempted: set[Hashable],
) -> Iterator[Path | VramfitError]:
    """Only the words that name models are read, so the others may be unknown or wrong."""
    engine = engine_named(found.engine)
    named = replace(found, words=engine.naming_words(found.words), env={})
    for word in named.words:
        known(word)
    invocation = build_invocation(job, named)
    with invocation.redact_errors():
        launch = engine.parse(invocation, engine.release(_release(job, found, given)))
    library = library.moved_to(invocation.place)
    for source in map(library.meant, filter(None, (launch.target_source, launch.draft_source))):
        host_path = library.find_host_path(source, directory)
        key = os.path.abspath(directory), host_path, host_path or source.name, source.revision
        if key in attempted:
            continue
        attempted.add(key)
        try:
            with invocation.redact_errors():
                path = library.save_to_directory(source, directory, host_path)
        except VramfitError as error:
            yield InputError(f"{job.file}:{job.line}: {error}")
        else:
            yield path


def snapshot_files(
    files: Sequence[Name] = (),
    *,
    variables: Mapping[str, str] | None = None,
    aliases: Mapping[str, str] | None = None,
    vllm: str | None = None,
    sglang: str | None = None,
    snapshots: Name | None = None,
    progress: Progress | None = None,
) -> Iterator[Path | VramfitError]:
    """Save every model and draft that these files name, or yield why not."""
    shared = Library(progress=progress)
    attempted: set[Hashable] = set()
    for jobs in Reader(variables or {}, aliases or {}).groups(files):
        for job in jobs:
            try:
                if isinstance(job.found, VramfitError):
                    raise job.found
                for found in (job.found, *job.found.sides):
                    if not (found.unread or found.fault):
                        library = shared.seen_from(None, job.aliases)
                        directory = Path(snapshots or job.snapshots)
                        yield from _save(
                            job,
                            found,
                            Options(vllm=vllm, sglang=sglang),
                            library,
                            directory,
                            attempted,
                        )
            except (VramfitError, Undecided) as error:
                if job.settings.get("expect") != "unknown":
                    yield InputError(f"{job.file}:{job.line}: {error}")
