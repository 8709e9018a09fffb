"""The workers of an srt-slurm recipe. Mirrors srtctl.core.config and srtctl.core.topology."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from vramfit.discovery.claims import count_of
from vramfit.discovery.command import Claim, Command
from vramfit.discovery.documents import at, descendants, items, line_of, scalar, table, variables_in
from vramfit.discovery.place import Place
from vramfit.units import ceil_div
from vramfit.yamlfile import plain

_ROLES = {"prefill": "prefill", "decode": "decode", "aggregated": "agg"}


class Worker(Struct, frozen=True):
    role: str
    model: str
    settings: dict[str, Any]  # by flag, without its dashes
    backend: Any
    command: Command  # with no words yet


def _overridden(base: Any, override: Any, index: int | None) -> Any:
    """With an `index`, each list in the override has a value for each variant."""
    if isinstance(override, dict):
        return table(base) | {
            key: _overridden(at(base, key), value, index) for key, value in override.items()
        }
    if isinstance(override, list) and override and index is not None:
        return override[min(index, len(override) - 1)]
    return override


def _variants(document: Any) -> Iterator[tuple[str, Any]]:
    base = at(document, "base")
    overrides = {
        str(key): value for key, value in table(document).items() if "override_" in str(key)
    }
    if not (base and overrides):
        yield "", base or document
    for name, override in overrides.items() if base else ():
        if not name.startswith("zip_"):
            yield name, _overridden(base, override, None)
            continue
        lengths = [len(value) for value in descendants(override) if isinstance(value, list)]
        for index in range(len(items(at(override, "name"))) or max(lengths, default=1)):
            yield f"{name}[{index}]", _overridden(base, override, index)


def _claim(resources: dict[str, Any], short: str) -> Claim:
    per_node, nodes, workers, count = (
        count_of(resources.get(key))
        for key in ("gpus_per_node", f"{short}_nodes", f"{short}_workers", f"gpus_per_{short}")
    )
    if not count and per_node and nodes:
        count = per_node * nodes // (workers or 1)
    kinds = tuple(map(scalar, items(resources.get("gpu_type"))))
    if not (count and per_node):
        return Claim(kinds=kinds, per_node=count)
    return Claim(kinds=kinds, per_node=min(count, per_node), nodes=ceil_div(count, per_node))


def workers(document: Any, config_key: str, place: Place) -> Iterator[Worker]:
    for variant, recipe in _variants(document):
        backend = at(recipe, "backend")
        config = table(at(backend, config_key))
        for role in filter(config.__contains__, _ROLES):
            command = Command(
                line=line_of(config, role),
                name=f"{variant} {role}".strip(),
                env=variables_in(backend.get(f"{role}_environment"), recipe.get("environment")),
                image=scalar(at(recipe, "model", "container") or "") or None,
                claim=_claim(table(recipe.get("resources")), _ROLES[role]),
                place=place,
            )
            settings = {key.replace("_", "-"): x for key, x in plain(table(config[role])).items()}
            model = scalar(at(recipe, "model", "path")).removeprefix("hf:")
            yield Worker(role, model, settings, backend, command)
