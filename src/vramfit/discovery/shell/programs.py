"""Find the launches among the programs that a script starts: in wrappers, containers and shells."""

import itertools
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from vramfit.discovery import claims
from vramfit.discovery.boundary import OutsideRepositoryError
from vramfit.discovery.command import Command, Search
from vramfit.discovery.containers import APPTAINERS, DOCKERS, container_in, mounts_of
from vramfit.discovery.shell.builtins import not_modelled
from vramfit.discovery.shell.interpreter import Interpreter
from vramfit.discovery.shell.scope import EXPORTED
from vramfit.discovery.shell.state import Doubt, State, Variable
from vramfit.discovery.text import Choice, Text, assignments_in, first_gap, gaps_in, joined, shown
from vramfit.redaction.messages import format_program_name

# These start the command that follows them, on the same cards.
_WRAPPERS = re.compile(
    r"env|exec|nohup|sudo|time|timeout|nice|ionice|chrt|numactl|taskset|stdbuf|unbuffer|setsid"
    r"|tini|dumb-init|gosu|uv|uvx|conda|mamba|micromamba|poetry|pipenv|pixi|pdm|nsys|py-spy"
    r"|srun|sbatch|python[\d.]*|docker|podman|nvidia_entrypoint\.sh"
)
_SHELLS = ("sh", "bash", "dash", "zsh")
_ONLY_MENTION = ("pgrep", "pkill", "killall", "type", "logger", "awk", "curl", "ps", "man")
_SCRIPT_ENDINGS = (".sh", ".sbatch", ".slurm")
SHEBANG = re.compile(r"#!.*\b(ba|da|z)?sh\b")


def state_for(command: Command, name: str = "bash", arguments: Sequence[Text] = ()) -> State:
    """A new shell, with only what a process inherits."""
    return State(
        context=replace(command, words=(), env={}, open_env=None),
        variables={name: Variable(value, EXPORTED) for name, value in command.env.items()},
        unread=command.open_env,
        written=dict(command.place.written),
        name=name,
        sources=(name,),
        arguments=tuple(arguments),
    )


def _program_name(word: str) -> str:
    return word.rpartition("/")[2]


def _stops_servers(names: list[str]) -> bool:
    if names[0] in DOCKERS:
        return not {"stop", "rm", "kill", "down", "wait"}.isdisjoint(names[1:3])
    return names[0] in ("kill", "pkill", "killall", "wait", "fuser") and "-0" not in names


def _through_wrappers(command: Command, prefix: Sequence[Text]) -> Command:
    """What the words before a program do to its environment and cards."""
    names = [_program_name(shown(word)) for word in prefix]
    env = dict(command.env)
    keeps_env = "-E" in names or "--preserve-env" in names
    if ("sudo" in names and not keeps_env) or ("env" in names and "-i" in names):
        env = {}
    if names[:1] and names[0] in DOCKERS:
        env = {}
    for option, name in itertools.pairwise(names):
        if option in ("-u", "--unset") and "env" in names:
            env.pop(name, None)
    command = replace(command, env=env | assignments_in(prefix))
    if "srun" in names or "sbatch" in names:
        options = claims.slurm_options(" ".join(map(shown, prefix)))
        place = command.place
        if mounts := options.get("--container-mounts"):
            place = replace(place, mounts=mounts_of(mounts.split(",")))
        image = options.get("--container-image") or command.image
        claim = replace(claims.with_slurm(command.claim, options), is_scheduled=True)
        command = replace(command, claim=claim, image=image, place=place)
    return command


class Programs(Interpreter):
    def __init__(self, search: Search, state: State, forced: Mapping[Choice, bool]) -> None:
        super().__init__(search, state, forced)
        self.found: list[Command] = []
        self._downloads: Mapping[str, str] = {}

    def _here(self) -> Command:
        return replace(self.state.context, line=self.line, site=self.path)

    def suspect(self, reason: str, *texts: Text) -> None:
        gaps = [gap for gap in gaps_in(*texts) if gap.may_launch]
        if gaps:
            self.found.append(
                replace(self._here(), words=(joined(gaps),), unread=gaps[0].describe())
            )
        elif self.search.engine.is_mentioned(" ".join(map(shown, texts))):
            self.found.append(self._here().given_up(reason))

    def report_outside_script(self, name: Text) -> bool:
        path = self.host_path(name)
        if not (path and path.is_file()) or self.own_path(name) or self.was_written(shown(name)):
            return False
        # The script is searched for an engine's name, and is not interpreted.
        if not self.search.engine.is_worth_reading(self.cached_text(path)):
            return False
        self.found.append(self._here().given_up(str(OutsideRepositoryError(path))))
        return True

    def program(self, words: Sequence[Text]) -> None:
        names = [shown(word) for word in words]
        if self.state.running and _stops_servers(
            names[1:] if names[0] == "sudo" and names[1:] else names
        ):
            self.state.running = ()
        if names[0] in ("hf", "huggingface-cli"):
            self._note_download(words)
        if names[0] not in _ONLY_MENTION and self._may_start_something(names, words):
            env = self.environment()
            self.start(
                replace(self._here(), words=tuple(words), env=env, open_env=self.state.unread)
            )
        else:
            self.state.status = not_modelled(self, ())

    def _may_start_something(self, names: list[str], words: Sequence[Text]) -> bool:
        if gaps_in(words[0]) or "/" in names[0] or self.state.input:
            return True
        if any(gap.may_launch for gap in gaps_in(*words)):
            return True
        return any(map(self._is_entry, names)) or self.search.engine.is_named(" ".join(names))

    @staticmethod
    def _is_entry(word: str) -> bool:
        name = _program_name(word)
        is_script = name.endswith(_SCRIPT_ENDINGS) and not re.search(r"[=\s]", word)
        return is_script or name in _SHELLS or name in DOCKERS or name in APPTAINERS

    def start(self, command: Command) -> None:
        """Look through one program's words."""
        names = [shown(word) for word in command.words]
        self.state.status = Doubt()
        if command.fault:
            self.found.append(command)
            return
        if not names:
            self._opaque(command)
            return
        first = _program_name(names[0])
        if first in DOCKERS + APPTAINERS and self._container(command):
            return
        position = self.search.engine.server_position(names)
        is_wrapper = bool(_WRAPPERS.fullmatch(first) or gaps_in(command.words[0]))
        inner = next(
            (i for i in range(1, position or len(names)) if self._is_entry(names[i])), None
        )
        if first in _SHELLS:
            self._shell(command)
        elif is_wrapper and inner and (first not in DOCKERS or "exec" in names[:inner]):
            command = _through_wrappers(command, command.words[:inner])
            self.start(replace(command, words=command.words[inner:]))
        elif position and (is_wrapper or position <= 2):
            self._launch(_through_wrappers(command, command.words[:position]), position)
        elif first in ("exec", "nohup") and names[1:]:
            self.start(replace(command, words=command.words[1:]))
        elif not self._script(command, needs_shebang=True):
            self._opaque(command)

    def _container(self, command: Command) -> bool:
        if not (container := container_in(command, self.search.engine, self.file_text)):
            return False
        outer = self.in_background
        self.in_background = outer or container.detaches
        self.nested(lambda: self.start(container.command))
        self.in_background = outer
        return True

    def _note_download(self, words: Sequence[Text]) -> None:
        """A folder that the script fills from the Hub is that model, wherever the gate runs."""
        line = " ".join(map(shown, words))
        if match := re.search(r"download (?:-\S+ )*([\w.-]+/[\w.-]+) .*--local-dir[ =](\S+)", line):
            folder = self.state.context.place.paths(match[2])[-1]
            self._downloads = {**self._downloads, str(folder): match[1]}

    def _launch(self, command: Command, position: int) -> None:
        launch = self.search.engine.server_of(claims.with_environment(command), position)
        if launch is None:
            not_modelled(self, ())
            return
        names = [name for name in map(shown, launch.words) if name.endswith((".yaml", ".yml"))]
        here = self.state.context
        self.state.context = launch
        written = tuple((name, self.file_text(name)) for name in names if self.was_written(name))
        self.state.context = here
        beside = () if launch.claim.is_scheduled else self.state.running
        self.found.append(
            replace(
                launch,
                place=replace(
                    launch.place, written=written, downloads=tuple(self._downloads.items())
                ),
                beside=beside,
            )
        )
        if self.in_background and not launch.claim.is_scheduled and launch.site not in beside:
            self.state.running = (*self.state.running, launch.site)
        not_modelled(self, ())

    def _opaque(self, command: Command) -> None:
        """A program that is not followed."""
        engine, names = self.search.engine, [shown(word) for word in command.words]
        program = names[0] if names else ""
        is_script = not names or "/" in program or any(name.endswith(".sh") for name in names[:2])
        is_missing = is_script and not (names and self.host_path(program))
        in_engine_image = engine.is_named(shown(command.image or "")) and (
            is_missing or "--model" in names
        )
        is_engines_script = program.endswith(".sh") and engine.is_named(_program_name(program))
        name = format_program_name(program) if program else "the image"
        reason = f"vramfit cannot see what {name} starts."
        if gap := first_gap(*command.words[:1]):
            reason = gap.describe()
        if in_engine_image or is_engines_script or (gap and names[1:2] == ["serve"]):
            self.found.append(replace(command, words=command.words[:1], unread=reason))
        else:
            self.suspect(reason, *command.words, self.state.input or "")
        not_modelled(self, ())

    def _shell(self, command: Command) -> None:
        rest, letters = list(command.words[1:]), ""
        while rest and re.match(r"[-+]", shown(rest[0])) and rest[0] != "-":
            option = shown(rest.pop(0))
            if not option.startswith("--"):
                letters += option
                rest = rest[1:] if option.endswith(("o", "O")) else rest
        if "n" in letters:
            return
        if "c" in letters and rest:
            self._child(command, rest[0], shown(rest[1]) if rest[1:] else "bash", rest[2:])
        elif "s" in letters or rest[:1] in ([], ["-"]):
            if self.state.input:
                self._child(command, self.state.input, "bash", rest)
        elif not self._script(script := replace(command, words=tuple(rest)), needs_shebang=False):
            self._opaque(script)

    def _script(self, command: Command, needs_shebang: bool) -> bool:
        name, *arguments = command.words
        if needs_shebang and not shown(name).endswith(_SCRIPT_ENDINGS):
            path = self.own_path(name) if "/" in shown(name) else None
            if not (path and path.is_file() and path.stat().st_size < 2**20):
                return False
            if not SHEBANG.match(self.cached_text(path)):
                return False
        here, self.state.context = self.state.context, command
        is_reported = self.report_outside_script(name)
        text, file = self.script_text(name)
        self.state.context = here
        if is_reported:
            not_modelled(self, ())
            return True
        if not isinstance(text, str) and len(text.pieces) == 1:
            return False
        claim = claims.with_slurm(command.claim, claims.sbatch_options(shown(text)))
        self._child(replace(command, claim=claim), text, file, arguments)
        return True

    def _child(self, command: Command, text: Text, name: str, arguments: Sequence[Text]) -> None:
        if not (block := self.parsed(text)):
            not_modelled(self, ())
            return
        child, state = state_for(command, name, arguments), self.state
        child.written, child.running, child.output = state.written, state.running, state.output
        child.functions = state.functions if command.image == state.context.image else {}
        loops, self.loops = self.loops, 0
        self.nested(lambda: self.in_child(lambda: self.run(block), child))
        self.loops = loops
