"""`docker run`, `apptainer run` and their relatives, as the command that runs inside."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.claims import count_of, first_cards, narrowed, vendor_in
from vramfit.discovery.command import Claim, Command, Recogniser
from vramfit.discovery.envfiles import dotenv, environment_of
from vramfit.discovery.text import (
    Gap,
    Reason,
    Text,
    first_gap,
    gaps_in,
    joined,
    partition,
    shown,
    split,
)

DOCKERS = ("docker", "podman", "nerdctl")
APPTAINERS = ("apptainer", "singularity")
_DOCKER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|init|privileged|detach|interactive|tty|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket)"
)
_APPTAINER_SWITCHES = re.compile(
    r"-[ecCfipuwn]+|--(nv|nvccli|rocm|cleanenv|contain|containall|compat|fakeroot|ipc|pid|net"
    r"|userns|writable|writable-tmpfs|unsquash|disable-cache|no-(home|init|umask|eval|privs))"
)
_LONG_NAMES = {
    "-e": "--env", "-v": "--volume", "-w": "--workdir", "-B": "--volume", "--bind": "--volume",
    "--pwd": "--workdir", "--cwd": "--workdir",
}  # fmt: skip
_Options = defaultdict[str, list[Text]]
ReadFile = Callable[[Text], Text]


class Container(Struct, frozen=True):
    command: Command
    detaches: bool = False


def container_command(
    command: Command, entrypoint: Sequence[Text] | None, engine: Recogniser
) -> Command:
    """An engine's images start its server unless their entry point is replaced."""
    words = list(map(shown, command.words))
    if entrypoint is None:
        entrypoint = engine.image_entrypoint(shown(command.image or ""), words)
        if entrypoint and engine.server_position(words):
            fault = (
                f"The image's entry point is already `{' '.join(entrypoint)}`, so the command "
                "must hold only the model and its flags."
            )
            return replace(command, fault=fault)
    return replace(command, words=(*entrypoint, *command.words))


def mounts_of(volumes: Iterable[Text]) -> tuple[tuple[str, str], ...]:
    """The deepest first."""
    mounts = []
    for volume in volumes:
        outside, *rest = split(volume, ":")
        if rest and isinstance(outside, str):
            mounts.append((shown(rest[0]), outside))
    return tuple(sorted(mounts, key=lambda mount: -len(mount[0])))


def _is_option(rest: list[Text], engine: Recogniser) -> bool:
    """A gap before the engine's image stands for more options."""
    if shown(rest[0]).startswith("-"):
        return True
    if isinstance(rest[0], str) or engine.is_named(shown(rest[0])):
        return False
    return any(engine.image_entrypoint(shown(word), ()) for word in rest)


def _take_options(rest: list[Text], switches: re.Pattern[str], engine: Recogniser) -> _Options:
    """Options that are not known come under the empty name."""
    options: _Options = defaultdict(list)
    while rest and _is_option(rest, engine):
        word = rest.pop(0)
        typed, has_value, value = partition(word, "=")
        name = shown(typed)
        if not name.startswith("-"):
            options[""].append(word)
        elif switches.fullmatch(name):
            options["switches"].append(name)
        else:
            if short := re.match(r"-[dit]*(\w)", name):
                attached = partition(word, short[0])[2]
                name, has_value = f"-{short[1]}", bool(attached)
                value = value if typed == short[0] else attached
            if not has_value and rest:
                value = rest.pop(0)
            options[_LONG_NAMES.get(name, name)].append(value)
    return options


def _volume(mount: Text) -> Text:
    fields = {
        shown(key): value for key, _, value in (partition(one, "=") for one in split(mount, ","))
    }
    source = fields.get("source") or fields.get("src") or ""
    target = fields.get("target") or fields.get("destination") or fields.get("dst") or ""
    return joined([source, target], ":")


def _docker_claim(options: _Options, env: dict[str, Text]) -> Claim:
    devices = [shown(device) for device in options["--device"]]
    claim = Claim()
    if options["--gpus"]:
        asked = options["--gpus"][-1]
        if gap := first_gap(asked):
            claim = Claim(count_gap=gap)
        elif listed := re.search(r"device=([\w:,-]+?)(,\w+=|[\"']|$)", shown(asked)):
            claim = narrowed(claim, listed[1])
        else:
            claim = first_cards(
                count_of(shown(asked).strip("\"'").removeprefix("count=").split(",")[0])
            )
    elif named := [one.partition("=")[2] for one in devices if one.startswith("nvidia.com/gpu=")]:
        claim = narrowed(claim, ",".join(named))
    elif "NVIDIA_VISIBLE_DEVICES" in env:
        claim = narrowed(claim, env["NVIDIA_VISIBLE_DEVICES"])
    return replace(claim, vendor=vendor_in(devices))


def _inside(outer: Command, options: _Options, image: Text, words: Sequence[Text]) -> Command:
    volumes = [*options["--volume"], *map(_volume, options["--mount"])]
    place = replace(outer.place, mounts=mounts_of(volumes))
    for folder in options["--workdir"][-1:]:
        place = replace(place, folders=tuple(place.paths(shown(folder))))
    return replace(outer, words=tuple(words), image=image, place=place)


def _env_files(names: list[Text], read: ReadFile, line: int) -> tuple[list[str], Gap | None]:
    texts = [read(name) for name in names]
    missing = Gap("", Reason.UNREAD, line) if gaps_in(*texts) else None
    return [text for text in texts if isinstance(text, str)], missing


def _docker(
    outer: Command, rest: list[Text], engine: Recogniser, read: ReadFile
) -> Container | None:
    options = _take_options(rest, _DOCKER_SWITCHES, engine)
    if not rest:
        return None
    texts, missing = _env_files(options["--env-file"], read, outer.line)
    lines = [line.lstrip() for text in texts for line in text.splitlines()]  # quotes stay as typed
    entries = [line for line in lines if line and not line.startswith("#")]
    env = environment_of([*entries, *options["--env"]], outer.env)
    passes_on = any("=" not in shown(entry) for entry in options["--env"])
    claim = _docker_claim(options, env)
    command = replace(
        _inside(outer, options, rest[0], rest[1:]),
        env=env,
        open_env=missing or first_gap(*options[""]) or (outer.open_env if passes_on else None),
        claim=replace(
            claim, kinds=outer.claim.kinds, per_node=claim.per_node or outer.claim.per_node
        ),
    )
    entrypoint = None
    if options["--entrypoint"]:
        entrypoint = [word for word in options["--entrypoint"][-1:] if word]
    detaches = any(re.fullmatch(r"-\w*d\w*|--detach", shown(one)) for one in options["switches"])
    return Container(container_command(command, entrypoint, engine), detaches)


def _apptainer(
    outer: Command, rest: list[Text], engine: Recogniser, read: ReadFile
) -> Container | None:
    is_instance = rest[0] == "instance"
    action, *rest = rest[1:] if is_instance and rest[1:] else rest
    options = _take_options(rest, _APPTAINER_SWITCHES, engine)
    if action not in ("run", "exec", "start") or not rest:
        return None
    switches = " ".join(map(shown, options["switches"]))
    is_clean = re.search(r"(?<!-)-\w*[eC]|--(cleanenv|containall|compat)", switches)
    env = {} if is_clean else dict(outer.env)
    for name, value in outer.env.items():
        if prefixed := re.fullmatch(r"(?:APPTAINER|SINGULARITY)ENV_(\w+)", name):
            env[prefixed[1]] = value
    texts, missing = _env_files(options["--env-file"], read, outer.line)
    for text in texts:
        env |= dotenv(text, {}, outer.line)
    for listed in options["--env"]:
        entries = split(listed, ",")
        env |= environment_of(entries if all("=" in shown(x) for x in entries) else [listed], {})
    options["--volume"] = [one for listed in options["--volume"] for one in split(listed, ",")]
    command = replace(
        _inside(outer, options, rest[0], rest[2:] if is_instance else rest[1:]),
        env=env,
        open_env=missing or first_gap(*options[""]) or outer.open_env,
        claim=replace(outer.claim, vendor=vendor_in([switches])),
    )
    return Container(
        container_command(command, () if action == "exec" else None, engine), is_instance
    )


def container_in(command: Command, engine: Recogniser, read: ReadFile) -> Container | None:
    program, *rest = command.words
    if shown(program).rpartition("/")[2] in APPTAINERS:
        return _apptainer(command, rest, engine, read) if rest else None
    for index, word in enumerate(rest[:4]):
        if word in ("compose", "exec"):
            break
        if word in ("run", "create"):
            return _docker(command, rest[index + 1 :], engine, read)
    return None
