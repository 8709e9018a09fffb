"""A launch as a user typed it: the engine's flags, its whole command, or a container's."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.command import Claim, Command
from vramfit.discovery.single import launch_in
from vramfit.discovery.text import shown
from vramfit.engines.case import Invocation, Launch
from vramfit.engines.registry import EVERY_ENGINE, engine_in, engine_named
from vramfit.engines.seam import Engine
from vramfit.errors import InputError, UnmodelledHardware
from vramfit.hardware.gpu import Cards
from vramfit.request import Options, claimed_cards


class Typed(Struct, frozen=True):
    engine: Engine
    invocation: Invocation
    container: Command | None = None

    @property
    def image(self) -> str:
        return shown(self.container.image or "") if self.container else ""


def engine_for(options: Options, named: str | None) -> Engine:
    """The engine that the command or the log names, else the one whose release is given."""
    given = [name for name in ("vllm", "sglang") if getattr(options, name) is not None]
    if named is None and len(given) > 1:
        raise InputError("--vllm and --sglang name different engines, so give one of them.")
    if named and given and named not in given:
        raise InputError(f"--{given[0]} is given, and the launch is {engine_named(named).label}'s.")
    return engine_named(named or next(iter(given), None))


def typed_launch(
    options: Options,
    words: Sequence[str],
    env: Mapping[str, str],
    aliases: Mapping[str, str] = frozendict(),
) -> Typed:
    with Invocation(tuple(words), env).redact_errors():
        container = launch_in(words, EVERY_ENGINE, env, aliases)
    if container is None:
        engine = engine_for(options, engine_in(words))
        return Typed(engine, engine.invocation(words, env))
    invocation = Invocation.from_command(container)
    invocation.redactor.add_variables(env, is_ambient=True)
    return Typed(engine_for(options, engine_named(container.engine).name), invocation, container)


def parsed(typed: Typed, options: Options) -> tuple[Launch, tuple[str, ...]]:
    """The launch, and notes on what was assumed. An image's release is not the installed one."""
    engine = typed.engine
    release = options.release_for(engine)
    if typed.container is None:
        return engine.parse(typed.invocation, engine.release(release)), ()
    if vendor := typed.container.claim.vendor:
        raise UnmodelledHardware(
            f"The container is for {vendor} hardware, which vramfit does not model."
        )
    notes: tuple[str, ...] = ()
    release = release or typed.container.release or engine.image_release(typed.image)
    if not release:
        release = engine.known_releases()[-1]
        tip = f"--{engine.name} names another."
        notes = (f"The image names no release, so it is taken to be {release}. {tip}",)
    version = engine.release(release)
    if gap := engine.deciding_gap(typed.container, version):
        raise InputError(gap.describe())
    return engine.parse(typed.invocation, version), notes


def cards_for(typed: Typed, options: Options, launch: Launch) -> Cards:
    claim = typed.container.claim if typed.container else Claim()
    if claim.count_gap:
        raise InputError(claim.count_gap.describe())
    options = replace(options, gpu_count=claim.per_node)
    cards = claimed_cards(claim, options, launch, typed.invocation.env)
    if claim.mig is not None and not cards.gpus[0].is_slice:
        raise InputError(
            "The container gets a MIG slice.", "Name it, as in --gpu 'h100 mig 3g.40gb'."
        )
    return cards
