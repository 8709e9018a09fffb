"""The release, cards and options that one launch of a gate is checked under."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from vramfit.discovery.command import Claim, Command
from vramfit.discovery.text import Text, first_gap, shown
from vramfit.engines.case import Invocation, Launch
from vramfit.engines.registry import engine_named
from vramfit.errors import HardwareError, InputError, UnmodelledHardware
from vramfit.gate.jobs import Job
from vramfit.hardware.catalog import counted, entries_named, named_cards
from vramfit.hardware.gpu import Cards
from vramfit.redaction.names import LIBRARY_PREFIXES
from vramfit.request import Options, card_names, claimed_cards
from vramfit.units import whole_number


class Undecided(Exception):
    """The file leaves open something that decides the verdict."""


def known(text: Text) -> str:
    if gap := first_gap(text):
        raise Undecided(gap.describe())
    return shown(text)


def releases_of(job: Job, found: Command, given: Options) -> Sequence[str | None]:
    """Every release, for an image that names none. None is the installed one."""
    engine = engine_named(found.engine)
    in_launch = found.release or engine.image_release(shown(found.image or ""))
    if release := given.release_for(engine) or in_launch:
        return [release]
    if engine.name in job.settings:
        return [known(job.settings[engine.name])]
    image = job.settings.get("image") or found.image
    if release := engine.image_release(shown(image or "")):
        return [release]
    if engine.name in job.default_releases:
        return [known(job.default_releases[engine.name])]
    if not image:
        return [None]
    known(image)
    return engine.known_releases()


def _kind(named: str, given: str | None) -> str:
    """`--gpu` tells which, of the cards that a file's name may mean."""
    try:
        meant = {entry.gpu.name for entry in entries_named(named)}
        if given and len(card_names(given)) == 1 and named_cards(given).gpus[0].name in meant:
            return given
        named_cards(named)
    except UnmodelledHardware:
        raise
    except HardwareError as error:
        raise Undecided(
            f"{error.message} Name this file's card with `gpu` in the gate file."
        ) from None
    return named


def _claimed_names(claim: Claim, kind: str | None, given: str | None) -> str | None:
    if claim.mig == "":
        raise Undecided(
            "The launch gets a part of a card: name its size with `gpu` in the gate file."
        )
    name = _kind(kind, given) if kind else given
    if not claim.mig:
        return name
    on_this_card = f"{counted(name)[1]} mig {claim.mig}" if name else ""
    return on_this_card if name and entries_named(on_this_card) else f"mig-{claim.mig}"


def options_of(job: Job, found: Command, kind: str | None, given: Options) -> Options:
    """`kind` is one of the cards that the launch's file names."""

    def setting(key: str) -> str | None:
        return known(job.settings[key]) if key in job.settings else None

    def number(key: str) -> int | None:
        return None if (text := setting(key)) is None else whole_number(text, key, 1, 2**50)

    try:
        concurrency = float(text) if (text := setting("min_concurrency")) else given.min_concurrency
    except ValueError:
        raise InputError(f"min_concurrency must be a number, not {text!r}.") from None
    claim, given_gpu = found.claim, ",".join(card_names(given.gpu)) or None
    gpu = setting("gpu")
    if not gpu:
        gpu = _claimed_names(claim, kind, given_gpu)
    elif claim.mig and "mig" not in gpu.lower():
        gpu = _claimed_names(claim, None, gpu)
    is_given_card = gpu == given_gpu and "gpu" not in job.settings
    return Options(
        gpu=gpu,
        gpu_total=setting("gpu_total") or (given.gpu_total if is_given_card else None),
        gpu_used=setting("gpu_used") or given.gpu_used,
        gpu_count=claim.per_node or number("gpu_count"),
        min_concurrency=concurrency,
        min_kv_tokens=number("min_kv_tokens") or given.min_kv_tokens,
        request_len=number("request_len") or given.request_len,
    )


def cards_for(claim: Claim, options: Options, launch: Launch) -> Cards:
    if claim.count_gap and launch.parallelism.gpus > 1:
        raise Undecided(claim.count_gap.describe())
    return claimed_cards(claim, options, launch, os.environ)


def build_invocation(job: Job, found: Command) -> Invocation:
    """Leave the gate's own variables out of a fix, except those that a library reads."""
    invocation = Invocation.from_command(found)
    invocation.redactor.add_variables(os.environ, is_ambient=True)  # a CI runner's secrets
    invocation.redactor.add_variables(job.variables)
    own_env = {
        name: value
        for name, value in invocation.env.items()
        if job.variables.get(name) != value or name.startswith(LIBRARY_PREFIXES)
    }
    place = replace(invocation.place, boundary=job.boundary)
    return replace(invocation, own_env=own_env, place=place)
