"""vramfit.yaml: its schema, and its matrix."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.errors import error_at


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value


Scalar = Annotated[
    str,
    BeforeValidator(_as_text),
    WithJsonSchema({"type": ["string", "number", "boolean", "null"]}),
]
Text = Annotated[str, WithJsonSchema({"type": ["string", "number"]})]
Row = dict[str, Scalar | Annotated[list[Scalar], Field(min_length=1)]]


Rows = Annotated[list[Row], Field(min_length=1)]


class Shared(BaseModel):
    """What a launch may set, or take from `defaults`. Text may hold `${NAME}`."""

    model_config = ConfigDict(extra="forbid")

    gpu: Text | None = Field(default=None, description="A card from `vramfit gpus`.")
    gpu_total: str | None = Field(
        default=None, description="The memory that CUDA reports, such as 79.18GiB."
    )
    gpu_used: str | None = Field(
        default=None, description="What other processes hold on each card."
    )
    gpu_count: Text | None = Field(default=None, description="How many cards the launch may use.")
    vllm: Text | None = Field(default=None, description="The vLLM release.")
    sglang: Text | None = Field(default=None, description="The SGLang release.")
    image: str | None = Field(
        default=None, description="An engine's image, whose tag gives the release."
    )
    min_concurrency: Text | None = Field(
        default=None, description="Requests of full length that must fit at once."
    )
    min_kv_tokens: Text | None = Field(
        default=None, description="Tokens that the KV cache must hold."
    )
    expect: str | None = Field(
        default=None, description="`fits`, `fails` for a known failure, or `unknown`."
    )
    request_len: Text | None = Field(default=None, description="Tokens in a typical request.")
    aliases: dict[str, Text] = Field(
        default={},
        description="The model, or the file, that a path or name in a launch stands for.",
    )
    args: list[Scalar] | None = Field(default=None, description="A script's arguments.")
    vars: dict[str, Scalar] = Field(
        default={}, description="Variables, exported to the command or script."
    )
    matrix: Row | Rows | str = Field(
        default={},
        description=(
            "Variables with several values each, a list of such rows, or a JSON or JSON Lines "
            "file of them. Each combination is a launch."
        ),
    )


class Entry(Shared):
    name: Text | None = None
    command: str | None = Field(default=None, description="A `vllm serve` or `docker run` line.")
    script: str | None = Field(
        default=None, description="Any file of launches, such as a script or a manifest."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.command is None) == (self.script is None):
            raise ValueError("give either `command` or `script`")
        return self


class GateFile(BaseModel):
    """Launches for `vramfit gate`. Paths start from this file's folder."""

    model_config = ConfigDict(extra="forbid")

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)] = 1
    snapshots: str = Field(default=DEFAULT_FOLDER, description="The folder of snapshots.")
    defaults: Shared = Shared()
    launches: list[Entry] = Field(min_length=1)


def line_at(document: Any, *path: int | str) -> int:
    """The line of the deepest key on this path that exists."""
    line = getattr(document, "line", 1)
    for step in path:
        if isinstance(document, dict) and step in document:
            line, document = (
                getattr(next(key for key in document if key == step), "line", line),
                document[step],
            )
        elif isinstance(document, list) and isinstance(step, int) and step < len(document):
            line, document = getattr(document[step], "line", line), document[step]
    return int(line)


def validate(document: Any, path: Path) -> GateFile:
    try:
        return GateFile.model_validate(document)
    except ValidationError as invalid:
        error = max(invalid.errors()[:8], key=lambda error: error["type"] == "extra_forbidden")
        line = line_at(document, *error["loc"])
        keys = [
            step
            for step in error["loc"]
            if isinstance(step, str) and step.replace("-", "_").isidentifier() and step != "str"
        ]
        if error["type"] != "extra_forbidden":
            raise error_at(
                path,
                line,
                f"{keys[-1] if keys else 'the file'}: "
                f"{error['msg'].removeprefix('Value error, ')}.",
            ) from None
        from difflib import get_close_matches

        known = GateFile.model_fields if len(error["loc"]) == 1 else Entry.model_fields
        nearest = get_close_matches(str(error["loc"][-1]), known, n=1, cutoff=0)[0]
        raise error_at(
            path, line, f"there is no key {error['loc'][-1]!r}.", f"The nearest is {nearest}."
        ) from None
