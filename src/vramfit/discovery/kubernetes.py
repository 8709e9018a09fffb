"""The launches in Kubernetes manifests."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.claims import count_of, vendor_in
from vramfit.discovery.command import Claim, Command, Search
from vramfit.discovery.containers import container_command
from vramfit.discovery.documents import at, descendants, items, line_of, scalar, table, untemplated
from vramfit.discovery.place import Place
from vramfit.discovery.shell.reader import launches_in
from vramfit.discovery.text import Gap, Partial, Reason, Text, substituted, unknown

_REFERENCE = re.compile(r"\$\$|\$\(([\w.-]+)\)|\{\{[^{}]*\}\}")
# Node labels that name a card, or an instance that has one.
_CARD_LABEL = re.compile(
    r"nvidia\.com/gpu\.product|(.*/)?(gke-accelerator|instance-gpu-name|instance-type)"
    r"|gpu\.nvidia\.com/(class|model)|k8s\.amazonaws\.com/accelerator|karpenter.*/sku-gpu-name"
)


def claim_of(pod: Any, resources: Mapping[Any, Any]) -> Claim:
    """From a pod's selectors, and what one of its containers asks for."""
    labels = {str(key): [value] for key, value in table(at(pod, "nodeSelector")).items()}
    required = at(pod, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    for term in descendants([required, at(pod, "nodeSelectorTerms")]):
        if at(term, "operator") == "In":
            labels.setdefault(str(term.get("key")), []).extend(items(term.get("values")))
    named = sorted(filter(_CARD_LABEL.fullmatch, labels), key=lambda key: "instance-type" in key)
    claim = Claim(
        kinds=tuple(map(scalar, labels[named[0]])) if named else (),
        mig=next(
            (scalar(labels[key][0]) for key in labels if key.endswith("gpu-partition-size")), None
        ),
        vendor=vendor_in(map(str, resources)),
        is_scheduled=True,
    )
    for name, count in resources.items():
        if str(name).startswith("nvidia.com/mig-"):
            claim = replace(claim, mig=name.removeprefix("nvidia.com/mig-"), per_node=1)
        elif name == "nvidia.com/gpu":
            claim = replace(claim, per_node=count_of(count))
        elif str(name).startswith("nvidia.com/gpumem"):
            claim = replace(claim, mig="")
    return claim


def resources_of(container: Any) -> dict[Any, Any]:
    return table(at(container, "resources", "requests")) | table(
        at(container, "resources", "limits")
    )


class Cluster(Struct, frozen=True):
    """What a container can take from the rest of its file."""

    search: Search
    place: Place
    documents: Sequence[Any] = ()

    def config_map(self, name: Any) -> dict[str, str] | None:
        for one in descendants(list(self.documents)):
            if at(one, "kind") == "ConfigMap" and at(one, "metadata", "name") == name:
                return {str(key): scalar(value) for key, value in table(one.get("data")).items()}
        return None

    def _text(self, value: Any, env: Mapping[str, Text], line: int) -> Text:
        """Kubernetes fills in `$(NAME)` from the container's environment."""
        line = getattr(value, "line", line)

        def expand(match: re.Match[str]) -> Text:
            name = match[1]
            if not name:
                return "$" if match[0] == "$$" else untemplated(match[0], line)
            if name in env or name in self.search.supplied:
                return {**self.search.supplied, **env}[name]
            if name.isupper():  # anything else is more likely a shell's command
                return unknown(name, Reason.UNSET, line)
            return match[0]

        return substituted(_REFERENCE, expand, scalar(value))

    def _environment(self, container: Any, env: dict[str, Text], line: int) -> Gap | None:
        """Fill in `env`, and give what may add more."""
        missing = None
        for source in items(at(container, "envFrom")):
            data = self.config_map(at(source, "configMapRef", "name"))
            if at(source, "secretRef"):
                missing = missing or Gap("", Reason.SECRET, line_of(source))
            elif data is None:
                missing = Gap("", Reason.UNREAD, line_of(source))
            else:
                env |= {f"{at(source, 'prefix') or ''}{key}": value for key, value in data.items()}
        for entry in items(at(container, "env")):
            name, reference = scalar(at(entry, "name")), at(entry, "valueFrom", "configMapKeyRef")
            data = self.config_map(at(reference, "name")) if reference else None
            if data and reference.get("key") in data:
                env[name] = data[reference["key"]]
            elif at(entry, "valueFrom"):
                gap = Partial((Gap(name, Reason.CLUSTER, getattr(entry, "line", line)),))
                env[name] = self.search.supplied.get(name, gap)
            else:
                value = at(entry, "value")
                env[name] = "" if value is None else self._text(value, env, line)
        return missing

    def _mounted_files(self, container: Any, pod: Any) -> Iterator[tuple[str, Text]]:
        maps = {at(one, "name"): at(one, "configMap", "name") for one in items(at(pod, "volumes"))}
        for mount in items(at(container, "volumeMounts")):
            name, folder = maps.get(scalar(at(mount, "name"))), scalar(at(mount, "mountPath"))
            for key, text in ((name and self.config_map(name)) or {}).items():
                if not at(mount, "subPath"):
                    yield posixpath.join(folder, key), text
                elif key == mount["subPath"]:
                    yield folder, text

    def command(self, container: Any, pod: Any, nodes: int | None = None) -> Command:
        """Its words are the container's `args`."""
        line = line_of(container, "args", "command", "image")
        env: dict[str, Text] = {}
        if nodes:  # LeaderWorkerSet gives these to each pod
            env["LWS_GROUP_SIZE"] = str(nodes)
            for name in ("LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX"):
                env[name] = self.search.supplied.get(name, unknown(name, Reason.CLUSTER, line))
        missing = self._environment(container, env, line)
        return Command(
            line=line,
            words=tuple(self._text(word, env, line) for word in items(at(container, "args"))),
            env={**self.search.supplied, **env},
            open_env=missing,
            image=untemplated(scalar(at(container, "image") or ""), line) or None,
            claim=replace(claim_of(pod, resources_of(container)), nodes=nodes),
            place=replace(self.place, written=tuple(self._mounted_files(container, pod))),
            site=(line,),
        )

    def container_launches(
        self, container: Any, pod: Any, nodes: int | None = None
    ) -> list[Command]:
        command, entrypoint = self.command(container, pod, nodes), None
        if at(container, "command"):
            words = items(container["command"])
            entrypoint = [self._text(word, command.env, command.line) for word in words]
        return launches_in(container_command(command, entrypoint, self.search.engine), self.search)

    def launches(self, node: Any, nodes: int | None = None) -> Iterator[Command]:
        """Any workload holds a pod's `containers` somewhere, custom resources too."""
        if group := at(node, "leaderWorkerTemplate"):
            nodes = count_of(at(group, "size")) or 1
        for container in items(at(node, "containers") or at(node, "mainContainer")):
            if isinstance(container, dict):
                yield from self.container_launches(container, node, nodes)
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                yield from self.launches(child, nodes)
