"""SGLang's side of `discovery.command.Recogniser`. Every check imports it, so it stays small."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from vramfit.discovery.command import Command
from vramfit.discovery.dynamo import without_dynamo_flags
from vramfit.discovery.place import Place
from vramfit.discovery.text import Text, flag_groups, shown
from vramfit.result import EngineName
lazy from vramfit.engines.logs.filtering import remove_request_text

if TYPE_CHECKING:
    from vramfit.discovery.kubernetes import Cluster

_DYNAMO = "dynamo.sglang"
_MENTION = r"""sglang[\s\\,"']+serve\b|sglang\.launch_server|-m[\s,"']+dynamo\.sglang"""
_NAMING_FLAGS = (
    "--model",
    "--model-path",
    "--revision",
    "--config",
    "--speculative-algorithm",
    "--speculative-draft-model-path",
)


class Recognition:
    name: EngineName = "sglang"
    label = "SGLang"

    def server_position(self, words: Sequence[str]) -> int | None:
        for index, word in enumerate(words[1:], 1):
            before = words[index - 1]
            is_module = before == "-m" and word in ("sglang.launch_server", _DYNAMO)
            if is_module or (word == "serve" and before.rpartition("/")[2] == "sglang"):
                return index + 1
        return None

    def server_of(self, command: Command, position: int) -> Command | None:
        words = command.words[position:]
        if "-h" in words or "--help" in words:
            return None
        launch = replace(command, words=words, engine=self.name)
        return without_dynamo_flags(launch) if command.words[position - 1] == _DYNAMO else launch

    def image_entrypoint(self, image: str, arguments: Sequence[str]) -> tuple[str, ...]:
        return ()  # its images start a shell

    def image_release(self, image: str) -> str | None:
        match = re.search(
            r"(?:^|[/+#])sglang[:_+-]v?([01]\.\d+\.\d+(?:\.post\d+|rc\d+)?)(?:[-@+_]|\.s|$)", image
        )
        return match[1] if match else None

    def naming_words(self, words: Sequence[Text]) -> tuple[Text, ...]:
        model, *flags = flag_groups(words)
        named = (group[:2] for group in flags if shown(group[0]).partition("=")[0] in _NAMING_FLAGS)
        return (*model[:1], *(word for group in named for word in group))

    def is_mentioned(self, text: str) -> bool:
        return "sglang" in text and re.search(_MENTION, text) is not None

    def is_named(self, text: str) -> bool:
        return "sglang" in text and re.search(r"sglang(?![\w-]*(router|gateway))", text) is not None

    def is_worth_reading(self, text: str) -> bool:
        return "sglang" in text

    def is_own_log(self, text: bytes) -> bool:
        marks = (
            rb"server_args=|Load weight (begin|end)\. |sglang/srt/|sglang\.launch_server|"
            rb"mem-fraction-static|max_total_num_tokens="
        )
        return re.search(marks, remove_request_text(text)) is not None

    def variable_matters(self, name: str) -> bool:
        return name.startswith("SGL")

    def pinned_release(self, text: str) -> str | None:
        pin = re.search(r"\binstall\b.*\bsglang(?:\[[\w,]+\])?==(\d+\.\d+\.\d+)", text)
        return pin[1] if pin else None

    def own_launches(self, document: Any, path: Path, cluster: Cluster) -> Iterable[Command] | None:
        from vramfit.discovery.keywords import flag_words
        from vramfit.discovery.srt_slurm import workers

        found = []
        for worker in workers(document, "sglang_config", cluster.place):
            settings = {
                **worker.settings,
                "model-path": worker.model,
                "nnodes": worker.command.claim.nodes,
            }
            if worker.role != "aggregated":
                settings["disaggregation-mode"] = worker.role
            launch = replace(worker.command, words=tuple(flag_words(settings)), engine=self.name)
            found.append(without_dynamo_flags(launch))
        if not found and isinstance(document, dict) and "model-path" in document:
            line, env = getattr(document, "line", 1), cluster.search.supplied
            found = [
                Command(
                    line=line,
                    words=("--config", path.name),
                    env=env,
                    place=cluster.place,
                    engine=self.name,
                )
            ]
        return found or None

    def python_launches(self, text: str, place: Place) -> Iterable[Command]:
        reason = "vramfit does not read an SGLang engine that Python starts."
        return [
            Command(line=number, unread=reason, engine=self.name)
            for number, line in enumerate(text.splitlines(), 1)
            if re.match(
                r"""[^#]*(\b(sgl|sglang)\.(Engine|Runtime)\(|["']sglang\.launch_server)""", line
            )
        ]
