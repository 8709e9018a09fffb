"""Cards, MIG slices and cloud instances by name."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from vramfit.errors import HardwareError, UnmodelledHardware
from vramfit.files import package_data
from vramfit.hardware.gpu import Cards, Gpu
from vramfit.hardware.names import CardName, card_name, split_count, unmodelled_kind
from vramfit.units import GIB, ceil_div, gib

# On a DGX Spark at rest, the operating system keeps about this much of the shared memory.
HOST_SHARE_BYTES = 8 * GIB
_HOST_SHARE_DOUBT_BYTES = 4 * GIB
_ESTIMATE_DOUBT_SHARE = 0.01
_LEAST_SHARE_OF_SOLD_SIZE = 0.9  # ECC and the driver take the rest
_LONGEST_NAME = 200
# Words that a name may have or lack, where the card is found either way.
_OPTIONAL_WORDS = frozenset({"blackwell", "hopper", "ampere", "ada", "lovelace", "dgx", "nvlink"})
_LABELS = {"nvidia-tesla-a100": "A100 40GB"}  # GKE's other A100 is nvidia-a100-80gb
# What people buy or rent, one for each size and generation.
_COMMON = (
    "T4", "L4", "A10G", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "A100 40GB", "A100 80GB",
    "H100", "RTX PRO 6000", "GB10", "H200", "B200", "B300",
)  # fmt: skip
_SEE_LIST = "`vramfit gpus` lists them all."


class Entry(Struct, frozen=True):
    gpu: Gpu
    measured: bool
    aliases: tuple[str, ...]
    usual: bool = False  # the size that a name of several sizes mostly means


def _rows(file: str) -> Iterator[list[str]]:
    for line in package_data(file).decode().splitlines()[1:]:
        yield line.split("\t")


@cache
def catalog() -> tuple[Entry, ...]:
    entries = []
    for name, capability, multiprocessors, total_gib, measured, link, *rest in _rows("gpus.tsv"):
        usual, aliases, *_ = *rest, "", ""
        gpu = Gpu(name, int(capability), int(multiprocessors), int(float(total_gib) * GIB), 0, link)
        names = tuple(filter(None, aliases.split(",")))
        entries.append(Entry(gpu, measured == "yes", names, usual == "yes"))
    return tuple(entries)


@cache
def slices() -> dict[str, dict[str, Entry]]:
    """For each MIG profile, its slice of each card that has it."""
    cards = {entry.gpu.name: entry.gpu for entry in catalog()}
    found: dict[str, dict[str, Entry]] = {}
    for profile, multiprocessors, total_gib, measured, parents in _rows("mig.tsv"):
        for parent in parents.split(","):
            gpu = Gpu(
                f"{parent} MIG {profile}",
                cards[parent].capability,
                int(multiprocessors),
                int(float(total_gib) * GIB),
            )
            found.setdefault(profile, {})[parent] = Entry(gpu, measured == "yes", ())
    return found


def _instance_key(name: str) -> str:
    return re.sub(r"^ml\.|^standard|[^a-z\d]", "", name.lower())


@cache
def instances() -> dict[str, tuple[int, str]]:
    """Each cloud instance's count and kind of card."""
    rows = _rows("instances.tsv")
    return {name: (int(count), gpu) for gpu, count, names in rows for name in names.split(",")}


def counted(text: str) -> tuple[int | None, str]:
    """How many cards a name stands for, if it says, and their kind."""
    count, name = split_count(text[:_LONGEST_NAME])
    if card_name(name).words in _by_words():
        return count, name
    by_key = {_instance_key(instance): cards for instance, cards in instances().items()}
    if cards := by_key.get(_instance_key(name)):
        return (count or 1) * cards[0], cards[1]
    return count, name


@cache
def _by_words() -> dict[frozenset[str], list[Entry]]:
    index: dict[frozenset[str], list[Entry]] = {}
    for entry in catalog():
        own = card_name(entry.gpu.name).words - {"blackwell"}
        for words in {own, *(card_name(alias).words for alias in entry.aliases)}:
            index.setdefault(words, []).append(entry)
    return index


def _sold_gb(gpu: Gpu) -> int:
    return 2 * ceil_div(gpu.total_bytes, 2 * GIB)


def _is_sold_as(gpu: Gpu, size_gb: int) -> bool:
    return _LEAST_SHARE_OF_SOLD_SIZE * size_gb <= gpu.total_bytes / GIB <= size_gb + 0.01


def _of_words(words: frozenset[str]) -> list[Entry]:
    index = _by_words()
    for spelling in (words, words - {"blackwell", "lovelace"}, words - _OPTIONAL_WORDS):
        if spelling in index:
            return index[spelling]
    return [entry for entry in index.get(words - {"pcie"}, []) if entry.gpu.link == "pcie"]


def _whole_cards(name: CardName) -> list[Entry]:
    entries = _of_words(name.words)
    if name.size_gb is None or not entries:
        return entries
    if sized := [entry for entry in entries if _is_sold_as(entry.gpu, name.size_gb)]:
        return sized
    # The size alone may tell the variant, as in "H100 94GB".
    variants = [*_of_words(name.words | {"nvl"}), *_of_words(name.words | {"3e"})]
    return [entry for entry in variants if _is_sold_as(entry.gpu, name.size_gb)]


def entries_named(text: str) -> list[Entry]:
    name = card_name(_LABELS.get(text.lower(), text))
    if name.profile is None:
        return _whole_cards(name)
    by_parent = slices().get(name.profile, {})
    if not name.words:
        return list(by_parent.values())
    parents = [entry.gpu.name for entry in _whole_cards(name)]
    return [by_parent[parent] for parent in parents if parent in by_parent]


def common_cards() -> list[Entry]:
    return [entries_named(name)[0] for name in _COMMON]


def nearest_in_size(entries: Sequence[Entry], total_bytes: int) -> Entry:
    return min(entries, key=lambda entry: abs(entry.gpu.total_bytes - total_bytes))


def _sizes(entries: Sequence[Entry]) -> str:
    return ", ".join(f"{one.gpu.short_name} ({gib(one.gpu.total_bytes)})" for one in entries)


def _not_found(text: str) -> HardwareError:
    from difflib import get_close_matches

    if kind := unmodelled_kind(text):
        return UnmodelledHardware(
            f"{text!r} is {kind}, which vramfit does not model.",
            "It models vLLM on NVIDIA cards from Turing (sm_75) on.",
        )
    name = card_name(text)
    entries = _of_words(name.words)
    if name.profile:
        parents = {entry.gpu.name for entry in entries}
        known = [one for one, cards in slices().items() if not parents or parents & set(cards)]
        tip = f"The profiles are {', '.join(known)}." if known else "That card has no MIG."
        return HardwareError(f"No MIG slice is named {text!r}.", tip)
    if entries:
        return HardwareError(
            f"No GPU is named {text!r}: the sizes are {_sizes(entries)}.",
            "For another size, name one of these and pass --gpu-total.",
        )
    spelled = {
        " ".join(sorted(words)): found[0].gpu.short_name for words, found in _by_words().items()
    }
    keys = get_close_matches(" ".join(sorted(name.words)), spelled, n=3, cutoff=0.5)
    if longer := [words for words in _by_words() if name.words and name.words < words]:
        keys = [" ".join(sorted(words)) for words in longer[:4]]
    nearest = ", ".join(dict.fromkeys(spelled[key] for key in keys))
    hint = f"The nearest are {nearest}. " if nearest else ""
    return HardwareError(f"No GPU is named {text!r}.", f"{hint}{_SEE_LIST}")


def _meant(text: str, total_bytes: int | None) -> list[Entry]:
    """The card that a name mostly means, then those that it may mean and that hold less."""
    entries = entries_named(text)
    if not entries:
        raise _not_found(text)
    if entries[0].gpu.is_slice:
        kinds = {(one.gpu.capability, one.gpu.total_bytes): one for one in reversed(entries)}
        return sorted(kinds.values(), key=entries.index)
    if total_bytes or len(entries) == 1:
        return [nearest_in_size(entries, total_bytes or 0)]
    usual = next((entry for entry in entries if entry.usual), None)
    if usual is None:
        example = f"{text}-{_sold_gb(entries[-1].gpu)}gb"
        raise HardwareError(
            f"{text!r} comes in several sizes: {_sizes(entries)}.",
            f"Add the size, as in --gpu '{example}', or pass --gpu-total.",
        )
    return [usual, *(one for one in entries if one.gpu.total_bytes < usual.gpu.total_bytes)]


def cards_of(entry: Entry, total_bytes: int | None = None, used_bytes: int | None = None) -> Cards:
    gpu = replace(
        entry.gpu, total_bytes=total_bytes or entry.gpu.total_bytes, used_bytes=used_bytes or 0
    )
    notes = []
    if total_bytes is None and not entry.measured:
        gpu = replace(gpu, total_doubt_bytes=int(_ESTIMATE_DOUBT_SHARE * gpu.total_bytes))
        notes.append(
            f"The {gpu.short_name}'s {gib(gpu.total_bytes)} is estimated from similar cards."
        )
    if used_bytes is None and gpu.link == "unified":
        gpu = replace(gpu, used_bytes=HOST_SHARE_BYTES, used_doubt_bytes=_HOST_SHARE_DOUBT_BYTES)
        notes.append(
            f"The host is assumed to use about {gib(HOST_SHARE_BYTES)} of the unified memory "
            "(--gpu-used)."
        )
    return Cards((gpu,), notes=tuple(notes))


def _doubt(usual: Gpu, other: Gpu) -> str:
    if usual.is_slice:
        return "On this slice of another card (name the card, as in 'h100 mig 3g.40gb')"
    if other.total_bytes > _LEAST_SHARE_OF_SOLD_SIZE * usual.total_bytes:
        return f"With ECC on, the {usual.short_name} has {gib(other.total_bytes)} (see --gpu-total)"
    short = usual.short_name.lower().removeprefix("rtx ").replace(" ", "")
    sized = f"{short}-{_sold_gb(usual)}gb"
    return f"On the {_sold_gb(other)} GB card of this name (--gpu {sized} rules it out)"


@cache
def named_cards(text: str, total_bytes: int | None = None, used_bytes: int | None = None) -> Cards:
    """One kind of card. A count or an instance's name sets the `limit`."""
    count, name = counted(text)
    cards, *others = (cards_of(one, total_bytes, used_bytes) for one in _meant(name, total_bytes))
    cards = replace(cards, limit=count)
    if not others:
        return cards
    alternatives = tuple(other.gpus for other in others)
    return replace(cards, alternatives=alternatives, doubt=_doubt(cards.gpus[0], others[0].gpus[0]))
