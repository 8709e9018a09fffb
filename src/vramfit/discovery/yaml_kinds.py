"""Tell one kind of YAML file from another."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vramfit.discovery.command import Command, Search
from vramfit.discovery.documents import at, descendants, table
from vramfit.discovery.kubernetes import Cluster
from vramfit.discovery.place import Place

_KINDS = {
    "jobs": "a CI workflow", "stages": "a CI pipeline", "repos": "a pre-commit config",
    "model_list": "a LiteLLM config", "scrape_configs": "a Prometheus config",
    "services": "a Compose file", "kind": "a Kubernetes manifest", "appVersion": "a Helm chart",
}  # fmt: skip


def kind_of(documents: Sequence[Any]) -> str:
    keys = table(documents[0]) if documents else {}
    return next((kind for key, kind in _KINDS.items() if key in keys), "YAML of another kind")


def _in_strings(document: Any, path: Path, search: Search, place: Place) -> Iterator[Command]:
    """A guide is read. Any other launch lacks the setting that its file's format gives it."""
    reason = f"This launch is in {kind_of([document])}, in a place that vramfit does not read."
    for value in descendants(document):
        line, words = getattr(value, "line", 1), []
        if isinstance(value, str):
            words = value.replace("\\\n", " ").split()
        elif isinstance(value, list):
            words = [word for word in value if isinstance(word, str)]
        if isinstance(value, str) and "\n```" in value:
            from vramfit.discovery.markdown import markdown_launches

            yield from markdown_launches("\n" * (line - 1) + value, path, search, place)
        elif search.engine.server_position(words):
            yield Command(line=line, unread=reason)


def yaml_launches(
    documents: Sequence[Any], path: Path, search: Search, place: Place
) -> list[Command]:
    found: list[Command] = []
    cluster = Cluster(search, place, documents)
    for document in documents:
        if (own := search.engine.own_launches(document, path, cluster)) is not None:
            found += own
        elif isinstance(at(document, "services"), dict) or isinstance(
            at(document, "include"), list
        ):
            from vramfit.discovery.compose import compose_launches

            found += compose_launches(document, path, search, place)
        elif at(document, "kind") or at(document, "apiVersion"):
            found += cluster.launches(document)
    if not found:
        for document in documents:
            found += _in_strings(document, path, search, place)
    return found
