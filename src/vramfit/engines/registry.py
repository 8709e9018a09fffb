"""The engines that vramfit models. Nothing else imports one."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit.discovery.command import Command, Recogniser
from vramfit.discovery.place import Place
from vramfit.engines.seam import Engine
from vramfit.engines.sglang.recognition import Recognition as SglangRecognition
from vramfit.engines.vllm.engine import Vllm

if TYPE_CHECKING:
    from vramfit.discovery.kubernetes import Cluster

DEFAULT_ENGINE: Engine = Vllm()
_SGLANG = SglangRecognition()
_RECOGNISERS: tuple[Recogniser, ...] = DEFAULT_ENGINE, _SGLANG
# Engines that are not modelled, by the words that start them.
_OTHERS = {
    "trtllm-serve": "TensorRT-LLM", "dynamo.trtllm": "TensorRT-LLM", "tritonserver": "Triton",
    "text-generation-launcher": "Text Generation Inference", "llama-server": "llama.cpp",
    "lmdeploy serve": "LMDeploy", "ollama serve": "Ollama", "aphrodite run": "Aphrodite",
}  # fmt: skip
_OTHER_NAMES = "|".join(map(re.escape, _OTHERS))


@cache
def engine_named(name: str | None) -> Engine:
    if name != _SGLANG.name:
        return DEFAULT_ENGINE
    from vramfit.engines.sglang.engine import Sglang

    return Sglang()


def engine_in(words: Sequence[str]) -> str | None:
    """The engine whose server this command starts."""
    return next((one.name for one in (DEFAULT_ENGINE, _SGLANG) if one.server_position(words)), None)


def engine_of_log(start: bytes) -> str | None:
    return _SGLANG.name if _SGLANG.is_own_log(start) else None


def _other_engine(words: Sequence[str]) -> tuple[int, str] | None:
    for index, word in enumerate(words[:8]):
        program = word.rpartition("/")[2]
        if name := _OTHERS.get(program) or _OTHERS.get(
            " ".join([program, *words[index + 1 : index + 2]])
        ):
            return index + 1, name
    return None


class EveryEngine:
    """A `Recogniser` of all the engines, and of those that are only known by name."""

    def server_position(self, words: Sequence[str]) -> int | None:
        for one in _RECOGNISERS:
            if position := one.server_position(words):
                return position
        return other[0] if (other := _other_engine(words)) else None

    def server_of(self, command: Command, position: int) -> Command | None:
        start = [word if isinstance(word, str) else "" for word in command.words[: position + 1]]
        if other := _other_engine(start):
            return command.given_up(f"vramfit does not model {other[1]}.")
        is_sglang = _SGLANG.server_position(start) == position
        return (_SGLANG if is_sglang else DEFAULT_ENGINE).server_of(command, position)

    def image_entrypoint(self, image: str, arguments: Sequence[str]) -> tuple[str, ...]:
        return () if _SGLANG.is_named(image) else DEFAULT_ENGINE.image_entrypoint(image, arguments)

    def is_mentioned(self, text: str) -> bool:
        return any(one.is_mentioned(text) for one in _RECOGNISERS) or bool(
            re.search(_OTHER_NAMES, text)
        )

    def is_named(self, text: str) -> bool:
        return any(one.is_named(text) for one in _RECOGNISERS) or bool(
            re.search(_OTHER_NAMES, text)
        )

    def is_worth_reading(self, text: str) -> bool:
        return (
            any(one.is_worth_reading(text) for one in _RECOGNISERS)
            or "trtllm" in text
            or self.is_named(text)
        )

    def variable_matters(self, name: str) -> bool:
        return any(one.variable_matters(name) for one in _RECOGNISERS)

    def pinned_release(self, text: str) -> str | None:
        return next(filter(None, (one.pinned_release(text) for one in _RECOGNISERS)), None)

    def own_launches(self, document: Any, path: Path, cluster: Cluster) -> Iterable[Command] | None:
        from vramfit.discovery.srt_slurm import workers

        for one in _RECOGNISERS:
            if (found := one.own_launches(document, path, cluster)) is not None:
                return found
        others = workers(document, "trtllm_config", cluster.place)
        return [
            one.command.given_up("vramfit does not model TensorRT-LLM.") for one in others
        ] or None

    def python_launches(self, text: str, place: Place) -> Iterable[Command]:
        return [found for one in _RECOGNISERS for found in one.python_launches(text, place)]


EVERY_ENGINE: Recogniser = EveryEngine()
