"""The ways in which a file asks for cards."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from vramfit.discovery.command import Claim, Command
from vramfit.discovery.text import Text, first_gap, shown
from vramfit.units import ceil_div

_OTHER_VENDORS = {
    "AMD": r"rocm|amd\.com|/dev/kfd|amdgpu",
    "Intel": r"xpu|gaudi|habana|intel\.com|ipex",
    "Google": r"(^|[-/])tpu",
    "AWS": r"neuron",
    "Huawei": r"ascend",
    "CPU": r"vllm[\w-]*-cpu|:.*-cpu\b",
}
_SLURM_NAMES = {"-N": "--nodes", "-G": "--gpus"}
_SLURM_OPTION = re.compile(r"(?<!\S)(--[\w-]+|-[NG])[= ]?\s*[\"']?([^\s\"'-][^\s\"']*)")


def count_of(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[1-9]\d{0,3}", str(value)) else None


def vendor_in(names: Iterable[str]) -> str | None:
    """From the names of images, devices and resources."""
    for name in names:
        for vendor, pattern in _OTHER_VENDORS.items():
            if re.search(pattern, name.lower()):
                return vendor
    return None


def first_cards(count: int | None) -> Claim:
    """Docker hands out the first cards of the host."""
    if count is None:
        return Claim()
    return Claim(per_node=count, devices=tuple(map(str, range(count))))


def narrowed(claim: Claim, visible: Text) -> Claim:
    """By a list of devices, whose numbers count among the cards already claimed."""
    if gap := first_gap(visible):
        return replace(claim, count_gap=gap)
    if visible == "all":
        return claim
    devices = []
    for entry in dict.fromkeys(re.split(r"\s*,\s*", shown(visible).strip("\"' "))):
        if entry.startswith(("GPU-", "MIG-")) or re.fullmatch(r"\d+:\d+", entry):
            devices.append(entry)
            if not entry.startswith("GPU-"):
                claim = replace(claim, mig=claim.mig or "")
        elif not re.fullmatch(r"\d{1,4}", entry) or int(entry) >= (claim.per_node or 10_000):
            break  # CUDA ignores everything from the first entry that it cannot place
        else:
            devices.append(claim.devices[int(entry)] if claim.devices else entry)
    return replace(claim, per_node=len(devices), devices=tuple(devices))


def slurm_options(text: str) -> dict[str, str]:
    return {_SLURM_NAMES.get(name, name): value for name, value in _SLURM_OPTION.findall(text)}


def sbatch_options(script: str) -> dict[str, str]:
    """Slurm stops reading them at the first command."""
    header = re.match(r"(?:[ \t]*(?:#.*)?\n)*", script)
    return slurm_options(
        " ".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", header[0] if header else ""))
    )


def with_slurm(claim: Claim, options: Mapping[str, str]) -> Claim:
    nodes = count_of(options.get("--nodes", "").partition("-")[0]) or claim.nodes
    claim = replace(claim, nodes=nodes)
    gres = re.search(r"(?:^|,)(?:gres/)?gpu(?::([^,]*)|,|$)", options.get("--gres", ""))
    asked = (gres[1] or "1") if gres else options.get("--gpus-per-node") or options.get("--gpus")
    if not asked:
        return claim
    kind, _, number = asked.rpartition(":")
    if not (kind or number.isdecimal()):
        kind, number = number, "1"
    count = count_of(number)
    if count and not gres and "--gpus-per-node" not in options:
        count = ceil_div(count, nodes or 1)
    return replace(claim, kinds=(kind,) if kind else claim.kinds, per_node=count, devices=None)


def with_environment(command: Command) -> Command:
    claim = command.claim
    if (visible := command.env.get("CUDA_VISIBLE_DEVICES")) is not None:
        claim = narrowed(claim, visible)
    names: Sequence[str] = [shown(command.image or "")]
    if "HIP_VISIBLE_DEVICES" in command.env and visible is None:
        names = ["rocm"]
    return replace(command, claim=replace(claim, vendor=claim.vendor or vendor_in(names)))
