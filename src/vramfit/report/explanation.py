"""An explained log, as terminal text and as a document that is safe to share."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from vramfit.report.lines import table
from vramfit.report.terminal import verdict_lines
from vramfit.result import Explanation

_FIGURES = {
    "outcome": "Outcome",
    "weights_gib": "Weights, GiB",
    "activation_gib": "Activation peak, GiB",
    "cudagraph_gib": "CUDA graphs, GiB",
    "cudagraph_estimate_gib": "Graph estimate, GiB",
    "free_at_start_gib": "Free at the start, GiB",
    "provisional_kv_gib": "Provisional KV pool, GiB",
    "kv_available_gib": "KV pool, GiB",
    "kv_needed_gib": "One request, GiB",
    "kv_tokens": "KV tokens",
    "max_concurrency": "Concurrency",
}
# A URL's scheme and authority, which a command may interrupt with a quoted placeholder.
_URL_HOST = r"""[\w+]+://(?:'?"\$\{\w+:\?\}"'?|[^\s/'"])*"""
# A host without a scheme, as in `//host/share`, `host:/export/model` and `10.0.0.1:9000`.
_BARE_HOST = r"(?<![\w./-])(?://[\w.-]+|[\w.-]+:\d*(?=/)|[\w.-]+\.[\w-]+:\d+\b)"
# The directories of an absolute or relative path. A repository ID has one slash and no root.
_FOLDERS = re.compile(
    r"""(?<![\w./-])(?:~?/|\.{1,2}/|[\w.-]+/(?=[\w.@+-]+/[\w.@+-]))"""
    r"""(?:[^\s/'"]+/)*(?=[^\s/'"])"""
)


def explanation_lines(
    found: Explanation, width: int, verbose: bool, ascii_only: bool
) -> Iterator[Text]:
    sources = [found.observed, *filter(None, [found.predicted])]
    rows = [
        [
            label,
            *("" if (value := getattr(source, name)) is None else str(value) for source in sources),
        ]
        for name, label in _FIGURES.items()
        if getattr(found.observed, name) is not None
    ]
    comparison = table(("", "Logged", "Predicted")[: len(sources) + 1], rows, right=(1, 2))
    yield from verdict_lines(found, width, verbose, ascii_only, [Text(), *comparison])


def _without_folders(value: Any, names: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, names) for item in value]
    if not isinstance(value, str):
        return value
    for name in names:  # whole, since a folder's name may hold spaces
        value = value.replace(name, name.rstrip("/").rpartition("/")[2])
    value = re.sub(_URL_HOST, "/remote", value)
    value = re.sub(_BARE_HOST, "/remote", value)
    return _FOLDERS.sub("", value)


def shareable_document(found: Explanation) -> dict[str, Any]:
    document = asdict(found)
    for key in ("observed", "predicted"):
        document[key] = document[key] and {
            name: value for name, value in document[key].items() if value is not None
        }
    model = found.launch.model or ""
    shared: dict[str, Any] = _without_folders(document, [model] if _FOLDERS.match(model) else [])
    return shared
