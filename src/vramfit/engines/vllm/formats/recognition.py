"""vLLM's side of `discovery.command.Recogniser`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit.discovery.command import Command
from vramfit.discovery.place import Place
from vramfit.engines.vllm import releases
from vramfit.engines.vllm.flags import recognise
from vramfit.result import EngineName

if TYPE_CHECKING:
    from vramfit.discovery.kubernetes import Cluster

_MENTION = (
    r"""vllm[\s\\,"']+serve\b|vllm\.entrypoints\.(openai\.api_server|grpc_server|cli)"""
    r"""|-m[\s,"']+dynamo\.vllm|\brun\b.*vllm-openai"""
)
_CLUES = (
    r"(?i)vllm|max.model.len|gpu.memory.util|tensor.parallel|model_loading_config|serving\.kserve"
)


class Recognition:
    name: EngineName = "vllm"
    label = "vLLM"
    server_position = staticmethod(recognise.server_position)
    server_of = staticmethod(recognise.server_of)
    naming_words = staticmethod(recognise.naming_words)
    image_entrypoint = staticmethod(recognise.image_entrypoint)

    def is_mentioned(self, text: str) -> bool:
        return "vllm" in text and re.search(_MENTION, text) is not None

    def is_named(self, text: str) -> bool:
        return recognise.NAME.search(text) is not None

    def is_worth_reading(self, text: str) -> bool:
        return re.search(_CLUES, text) is not None

    def variable_matters(self, name: str) -> bool:
        return name.startswith(("VLLM_", "PYTORCH_", "NCCL_", "CUDA_", "TORCH"))

    def pinned_release(self, text: str) -> str | None:
        pin = re.search(r"\binstall\b.*\bvllm(?:\[[\w,]+\])?==(\d+\.\d+\.\d+)", text)
        return pin[1] if pin else None

    def known_releases(self) -> list[str]:
        return [f"0.{minor}.0" for minor in range(releases.OLDEST.minor, releases.NEWEST.minor + 1)]

    def own_launches(self, document: Any, path: Path, cluster: Cluster) -> Iterable[Command] | None:
        from vramfit.engines.vllm.formats.documents import own_launches

        return own_launches(document, path, cluster)

    def python_launches(self, text: str, place: Place) -> Iterable[Command]:
        from vramfit.engines.vllm.formats.python import python_launches

        return python_launches(text, place, self.is_mentioned)
