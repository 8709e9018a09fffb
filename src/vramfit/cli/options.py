"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vramfit.errors import InputError
from vramfit.units import parse_tokens

Command = Annotated[
    list[str] | None,
    Argument(
        metavar="MODEL [engine flags]",
        help="A folder, Hub id or snapshot, then vLLM's or SGLang's flags.",
        show_default=False,
    ),
]
Release = Annotated[
    str | None,
    Option(
        "--vllm",
        metavar="RELEASE",
        help="The vLLM release. Default: the installed one, else the newest.",
    ),
]
SglangRelease = Annotated[
    str | None,
    Option("--sglang", metavar="RELEASE", help="The SGLang release. The flags are then SGLang's."),
]
GpuTotal = Annotated[
    str | None,
    Option("--gpu-total", metavar="SIZE", help="The memory that CUDA reports, such as 79.18GiB."),
]
GpuUsed = Annotated[
    str | None, Option("--gpu-used", metavar="SIZE", help="What other processes hold on each card.")
]
GpuNames = Annotated[
    list[str] | None,
    Option(
        "--gpu",
        metavar="NAME",
        help="A card (h100), so many (8xh100), a MIG slice or a cloud instance. Repeat it for "
        "unequal cards, in rank order.",
    ),
]
GpuTotals = Annotated[
    list[str] | None,
    Option(
        "--gpu-total",
        metavar="SIZE",
        help="The memory that CUDA reports, such as 79.18GiB: once, or for each card.",
    ),
]
GpusUsed = Annotated[
    list[str] | None,
    Option("--gpu-used", metavar="SIZE", help="What other processes hold: once, or for each card."),
]
MinConcurrency = Annotated[
    float | None,
    Option(
        "--min-concurrency",
        metavar="N",
        help="Fail unless the whole server runs N requests at once.",
    ),
]
MinKvTokens = Annotated[
    int | None,
    Option("--min-kv-tokens", metavar="N", help="Fail unless the whole server holds N KV tokens."),
]
RequestLen = Annotated[
    int | None,
    Option(
        "--request-len",
        metavar="TOKENS",
        parser=lambda text: parse_tokens(text, "--request-len"),
        help="Count requests of this length, prompt and output together. Default: the context.",
    ),
]
Assumed = Annotated[
    str | None,
    Option(
        "--assume-quantization",
        metavar="SCHEME",
        help="Size the linear layers as nvfp4, int4, fp8 or bf16.",
    ),
]
Snapshots = Annotated[
    Path | None,
    Option(
        "--snapshots",
        metavar="FOLDER",
        help="Where snapshots are kept. Default: vramfit-snapshots.",
    ),
]
Aliases = Annotated[
    list[str] | None,
    Option("--alias", metavar="NAME=MODEL", help="The model that a path or name stands for."),
]
AllowTight = Annotated[bool, Option("--allow-tight", help="Exit with 0 for `tight`.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each item's formula and range.")]


def pairs(given: list[str] | None, option: str) -> dict[str, str]:
    split = [pair.partition("=") for pair in given or ()]
    if not all(name and equals for name, equals, _ in split):
        raise InputError(f"{option} needs NAME=VALUE.")
    return {name: value for name, _, value in split}
