"""`LLM(...)` in Python source, which is parsed and never imported."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from vramfit.discovery.claims import with_environment
from vramfit.discovery.command import Command
from vramfit.discovery.place import Place
from vramfit.discovery.text import Reason, Text, unknown
from vramfit.engines.vllm.formats.keywords import flag_words
from vramfit.errors import InputError

_ENGINE_ARGUMENTS = ("EngineArgs", "AsyncEngineArgs")
_STARTS_A_PROCESS = ("Popen", "run", "call", "check_call", "system", "execvp")


class _Source:
    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = getattr(error, "lineno", None) or 1
            raise InputError(f"Line {line} is not valid Python.", line=line) from None
        self.nodes = list(ast.walk(self.tree))
        self.imported = {
            alias.asname or alias.name: alias.name
            for node in self.nodes
            if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "vllm"
            for alias in node.names
        }
        self._constants = self._assigned_once()

    def _assigned_once(self) -> dict[str, ast.expr]:
        bound = Counter(node.arg for node in self.nodes if isinstance(node, ast.arg))
        bound.update(
            n.id for n in self.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        )
        return {
            target.id: node.value
            for node in self.nodes
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
            for target in node.targets
            if isinstance(target, ast.Name) and bound[target.id] == 1
        }

    def value(self, node: ast.expr) -> Any:
        """Raises ValueError unless it is a literal, or a name that only one constant is given."""
        try:
            return ast.literal_eval(
                self._constants.get(node.id, node) if isinstance(node, ast.Name) else node
            )
        except TypeError:
            raise ValueError(node) from None

    def callee(self, call: ast.Call) -> str | None:
        """Its name, if it is vLLM's."""
        name = ast.unparse(call.func)
        return name.rpartition(".")[2] if name.startswith("vllm.") else self.imported.get(name)

    def environment(self, before_line: int) -> dict[str, Text]:

        env: dict[str, Text] = {}
        for node in self.nodes:
            match node:
                case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], value) | ast.Call(
                    ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), value]
                ) if ast.unparse(owner).endswith("environ") and node.lineno < before_line:
                    try:
                        env[name] = str(self.value(value))
                    except ValueError:
                        env[name] = unknown("", Reason.COMMAND, node.lineno)
        return env


def _launch(call: ast.Call, source: _Source, launch: Command) -> Command:
    arguments: dict[str, Any] = {}
    for name, node in [
        *zip(["model"], call.args, strict=False),
        *((k.arg, k.value) for k in call.keywords),
    ]:
        try:
            arguments |= {name: source.value(node)} if name else source.value(node)
        except ValueError, TypeError:
            return launch.given_up(f"The argument {name or 'after **'} is not a literal value.")
    if call.args[1:]:
        return launch.given_up("Only the model may be given by position.")
    if isinstance(arguments.get("compilation_config"), int):
        arguments["compilation_config"] = {"mode": arguments["compilation_config"]}
    launch = replace(
        launch, words=tuple(flag_words(arguments)), env=source.environment(call.lineno)
    )
    return with_environment(launch)


def python_launches(
    text: str, place: Place, is_mentioned: Callable[[str], bool]
) -> Iterator[Command]:
    source = _Source(text)
    calls = sorted(
        (node for node in source.nodes if isinstance(node, ast.Call)), key=lambda n: n.lineno
    )
    runs_programs = any(
        ast.unparse(call.func).rpartition(".")[2] in _STARTS_A_PROCESS for call in calls
    )
    for call in calls:
        launch = Command(line=call.lineno, place=place, in_process=True, site=(call.lineno,))
        if source.callee(call) == "LLM":
            yield _launch(call, source, launch)
        elif source.callee(call) in _ENGINE_ARGUMENTS:
            yield launch.given_up(
                "vramfit reads `LLM(...)`, and not an engine built from its parts."
            )
    for node in source.nodes if runs_programs else ():
        if not isinstance(node, ast.Assign | ast.Expr) or isinstance(node.value, ast.Constant):
            continue
        if is_mentioned(code := ast.unparse(node)) and not re.match(r"print|log|parser", code):
            yield Command(
                line=node.lineno, unread="vramfit does not follow a command that Python builds."
            )
