"""The local cards, as NVML describes them now."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, permutations
from pathlib import Path
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from vramfit.errors import HardwareError
from vramfit.hardware.catalog import entries_named
from vramfit.hardware.gpu import Cards, Gpu, possible_cards
from vramfit.units import KIB, gib

PROC = Path("/proc")
_NAME_A_CARD = "Name the card instead, as in --gpu h100; `vramfit gpus` lists the names."
_INTEGRATED_CAPABILITIES = (87, 110, 121)
_MOST_ORDERS = 720  # all those of six kinds of card
_CORES_PER_MULTIPROCESSOR = {70: 64, 75: 64, 80: 64}
_CAUSES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA driver and its library are of different versions, which a reboot usually cures"
    ),
    pynvml.NVML_ERROR_GPU_IS_LOST: "a GPU is lost (it fell off the bus) and needs a reset",
    pynvml.NVML_ERROR_NOT_SUPPORTED: (
        "the driver does not support a query for the GPU's memory or type"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "this user has no permission to query the GPU",
}
_UNANSWERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)


def _optional[T](query: Callable[..., T], *args: Any) -> T | None:
    try:
        return query(*args)
    except pynvml.NVMLError as error:
        if error.value in _UNANSWERED:
            return None
        raise


def _host_memory() -> tuple[int, int]:
    """Mirrors utils.mem_utils:MemorySnapshot, which counts the host's available RAM as free."""
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", (PROC / "meminfo").read_text()))
    total_bytes = int(sizes["MemTotal"]) * KIB
    return total_bytes, total_bytes - int(sizes["MemAvailable"]) * KIB


def _holders(handle: Any) -> tuple[str, ...]:
    queries = (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
    )
    held = {
        p.pid: p.usedGpuMemory or 0 for query in queries for p in _optional(query, handle) or ()
    }
    holders = []
    for pid in sorted(held, key=held.__getitem__, reverse=True):
        try:
            name = (PROC / str(pid) / "comm").read_text(errors="replace").strip()
        except OSError:  # in another container, or gone
            name = "a process"
        holders.append(
            f"{name} (pid {pid}, {gib(held[pid])})" if held[pid] else f"{name} (pid {pid})"
        )
    return tuple(holders)


def _describe(handle: Any, parent: Any) -> Gpu:
    """`handle` is the card `parent` itself, or one of its MIG instances."""
    name = pynvml.nvmlDeviceGetName(handle)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(parent)
    capability = 10 * major + minor
    known = [entry.gpu for entry in entries_named(name)]
    link = "nvlink" if handle is parent and major in (9, 10) else "pcie"
    if known:
        link = known[0].link
    if capability in _INTEGRATED_CAPABILITIES:
        (total_bytes, used_bytes), link = _host_memory(), "unified"
    else:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        total_bytes = memory.total - memory.reserved
        used_bytes = max(total_bytes - memory.free, 0)
    if known:
        multiprocessors = known[0].multiprocessors
    else:
        cores = _optional(pynvml.nvmlDeviceGetNumGpuCores, parent) or 128 * 128
        multiprocessors = cores // _CORES_PER_MULTIPROCESSOR.get(capability, 128)
    return Gpu(name, capability, multiprocessors, total_bytes, used_bytes, link, _holders(handle))


def _instances(card: Any) -> list[Any]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    found = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots)
    return [instance for instance in found if instance is not None]


class _Slot(Struct):
    """One card. Without a `gpu`, `fault` says why it cannot be read."""

    gpu: Gpu | None = None  # the card, or its first MIG instance
    by_uuid: dict[str, Gpu] = {}
    fault: str = ""


def _cause(error: Any) -> str:
    return _CAUSES.get(error.value) or f"NVML failed: {error}"


def _slot(index: int) -> _Slot:
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        instances = {
            pynvml.nvmlDeviceGetUUID(one): _describe(one, card) for one in _instances(card)
        }
        gpu = next(iter(instances.values()), None) or _describe(card, card)
        return _Slot(gpu, {pynvml.nvmlDeviceGetUUID(card): gpu, **instances})
    except pynvml.NVMLError as error:
        return _Slot(fault=_cause(error))


def _read_slots() -> list[_Slot]:
    try:
        pynvml.nvmlInit()
        try:
            return [_slot(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise HardwareError(f"Cannot read the local GPUs: {_cause(error)}.", _NAME_A_CARD) from None


def _cuda_orders(slots: list[_Slot]) -> Iterator[list[_Slot]]:
    """By default CUDA puts the kind of card first that it guesses is fastest.

    Cards of one kind keep the order of the bus, which is NVML's.
    """
    kinds = dict.fromkeys(
        (s.gpu.capability, s.gpu.multiprocessors, s.gpu.name) for s in slots if s.gpu
    )
    fastest_first = sorted(kinds, key=lambda kind: kind[:2], reverse=True)
    for order in islice(permutations(name for _, _, name in fastest_first), _MOST_ORDERS):
        readable = (s for name in order for s in slots if s.gpu and s.gpu.name == name)
        yield [next(readable) if slot.gpu else slot for slot in slots]


def _visible(slots: list[_Slot], visible: str | None) -> tuple[Gpu, ...]:
    if visible is None:
        return tuple(slot.gpu for slot in slots if slot.gpu)
    gpus = []
    for entry in dict.fromkeys(entry.strip() for entry in visible.split(",")):
        matches = []
        if entry.isdecimal() and len(entry) < 7 and int(entry) < len(slots):
            slot = slots[int(entry)]
            if not slot.gpu:
                raise HardwareError(f"Cannot read GPU {entry}: {slot.fault}.", _NAME_A_CARD)
            matches = [slot.gpu]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [
                gpu for s in slots for uuid, gpu in s.by_uuid.items() if uuid.startswith(entry)
            ]
        if len(matches) != 1:
            break  # CUDA ignores everything from the first entry that it cannot place
        gpus += matches
    return tuple(gpus)


def local_cards(env: Mapping[str, str]) -> Cards:
    slots, visible = _read_slots(), env.get("CUDA_VISIBLE_DEVICES")
    faults = {index: slot.fault for index, slot in enumerate(slots) if slot.fault}
    orders = [slots] if env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else _cuda_orders(slots)
    possible = [_visible(order, visible) for order in orders]
    if not possible[0] and faults:
        raise HardwareError(f"Cannot read the local GPUs: {faults[min(faults)]}.", _NAME_A_CARD)
    if not possible[0]:
        cause = "NVML lists none" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}"
        raise HardwareError(f"No GPU is visible: {cause}.", _NAME_A_CARD)
    notes = tuple(f"GPU {index} is left out: {fault}." for index, fault in faults.items())
    doubt = "If CUDA numbers the unequal cards otherwise (set CUDA_DEVICE_ORDER=PCI_BUS_ID)"
    return possible_cards(possible, doubt, notes)


def adjusted(cards: Cards, totals: Sequence[int | None], used: Sequence[int | None]) -> Cards:
    """With the user's own figures in bytes, one for each card."""

    def adjust(gpu: Gpu, total_bytes: int | None, used_bytes: int | None) -> Gpu:
        gpu = replace(gpu, total_bytes=total_bytes or gpu.total_bytes)
        return gpu if used_bytes is None else replace(gpu, used_bytes=used_bytes, holders=())

    possible = (tuple(map(adjust, gpus, totals, used, strict=False)) for gpus in cards.possible)
    return possible_cards(possible, cards.doubt, cards.notes)
