"""Gather a `Case`: the launch, its models and the cards."""

import math
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vramfit.arguments import require_type
from vramfit.discovery.command import Claim
from vramfit.engines.case import Case, CaseOf, Launch, Needs
from vramfit.engines.seam import Engine
from vramfit.errors import InputError
from vramfit.hardware.catalog import counted, named_cards
from vramfit.hardware.gpu import Cards, joined, possible_cards
from vramfit.library import Library
from vramfit.model.dtypes import ASSUMED_SCHEMES
from vramfit.units import MIB, parse_size

Sizes = str | int | Sequence[str | int] | None  # one for all cards, or one for each


class Options(Struct, frozen=True, kw_only=True):
    """vramfit's own options, as the user gave them."""

    vllm: str | None = None
    sglang: str | None = None
    gpu: str | Sequence[str] | None = None  # several names are a machine's cards, in rank order
    gpu_total: Sizes = None
    gpu_used: Sizes = None
    gpu_count: int | None = None
    min_concurrency: float | None = None
    min_kv_tokens: int | None = None
    request_len: int | None = None
    assume_quantization: str | None = None

    def release_for(self, engine: Engine) -> str | None:
        return self.sglang if engine.name == "sglang" else self.vllm

    def __post_init__(self) -> None:
        for name, kind in Options.__annotations__.items():
            if (value := getattr(self, name)) is not None:
                require_type(name, value, kind)


def _selected(cards: Cards, launch: Launch) -> Cards:
    """`--device-ids` picks among the visible cards."""
    if not launch.device_ids:
        return cards
    ids = [int(text) for text in re.findall(r"\b\d{1,4}\b", launch.device_ids)]
    if (
        not re.fullmatch(r"[\d, ]+", launch.device_ids)
        or not ids
        or max(ids) >= min(map(len, cards.possible))
    ):
        raise InputError(
            f"--device-ids must be indices of the {len(cards.gpus)} visible GPUs.",
            "Or use CUDA_VISIBLE_DEVICES.",
        )
    chosen = [tuple(gpus[index] for index in ids) for gpus in cards.possible]
    return possible_cards(chosen, cards.doubt, cards.notes)


def _sizes(given: Sizes, option: str) -> list[int | None]:
    if given is None:
        return [None]
    if isinstance(given, str):
        given = given.split(",")
    elif isinstance(given, int):
        given = [given]
    return [parse_size(size, option) for size in given] or [None]


def card_sizes(options: Options) -> tuple[list[int | None], list[int | None]]:
    """Each `--gpu-total` and `--gpu-used`, in bytes."""
    totals = _sizes(options.gpu_total, "--gpu-total")
    if any(total is not None and total < MIB for total in totals):
        raise InputError("--gpu-total must be at least 1MiB.")
    return totals, _sizes(options.gpu_used, "--gpu-used")


def _for_each_card(sizes: list[int | None], counts: list[int], option: str) -> list[int | None]:
    """`counts` has the number of cards for each name."""
    if len(sizes) == 1:
        return sizes * sum(counts)
    if len(sizes) == sum(counts):
        return sizes
    if len(sizes) == len(counts):
        return [size for size, count in zip(sizes, counts, strict=True) for _ in range(count)]
    raise InputError(
        f"{option} is given {len(sizes)} times, for {sum(counts)} cards.",
        "Give it once for all of them, or once for each.",
    )


def card_names(given: str | Sequence[str] | None) -> list[str]:
    if given is None:
        return []
    if isinstance(given, str):
        given = [given]
    return [name.strip() for names in given for name in re.split(r",|\+(?!me)", names)]


def _named(names: list[str], totals: list[int | None], used: list[int | None]) -> Cards:
    figures = max(len(totals), len(used))
    if len(names) == 1 and figures == 1:
        return named_cards(names[0], totals[0], used[0])
    kinds = [counted(name) for name in names]
    counts = [count or 1 for count, _ in kinds]
    if len(kinds) == 1:  # a figure for each card also says how many there are
        counts = [kinds[0][0] or figures]
    each = [name for (_, name), count in zip(kinds, counts, strict=True) for _ in range(count)]
    totals = _for_each_card(totals, counts, "--gpu-total")
    used = _for_each_card(used, counts, "--gpu-used")
    return joined(list(map(named_cards, each, totals, used, strict=False)))


def _limited(cards: Cards, count: int | None) -> Cards:
    limits = [limit for limit in (cards.limit, count) if limit is not None]
    if not cards.gpus[0].is_slice:
        return replace(cards, limit=min(limits, default=None))
    notes = cards.notes
    if max(limits, default=1) > 1:
        notes += ("A launch can use one MIG slice, as NCCL does not link slices.",)
    return replace(cards, limit=1, notes=notes)


def find_cards(options: Options, launch: Launch, env: Mapping[str, str]) -> Cards:
    totals, used = card_sizes(options)
    if names := card_names(options.gpu):
        cards = _named(names, totals, used)
        if len(cards.gpus) > 1:
            cards = _selected(cards, launch)
        cards = _limited(cards, options.gpu_count)
    else:
        from vramfit.hardware.nvml import adjusted, local_cards

        cards = _selected(local_cards(env), launch)
        counts = [len(cards.gpus)]
        totals = _for_each_card(totals, counts, "--gpu-total")
        cards = adjusted(cards, totals, _for_each_card(used, counts, "--gpu-used"))
    for gpu in cards.gpus:
        if options.gpu_used is not None and gpu.used_bytes > gpu.total_bytes:
            raise InputError(f"--gpu-used is more than the {gpu.short_name} has.")
    return cards


def _devices_of(cards: Cards, devices: Sequence[str]) -> Cards:
    if not all(one.isdecimal() and int(one) < len(cards.gpus) for one in devices):
        raise InputError(
            f"The launch's devices are not all among the {len(cards.gpus)} cards named."
        )
    chosen = [tuple(gpus[int(one)] for one in devices) for gpus in cards.possible]
    return possible_cards(chosen, cards.doubt, cards.notes)


def claimed_cards(claim: Claim, options: Options, launch: Launch, env: Mapping[str, str]) -> Cards:
    """Of the machine's cards, those that the launch gets."""
    if claim.per_node == 0:
        raise InputError("CUDA_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES hides every GPU.")
    if claim.devices:
        env = {**env, "CUDA_VISIBLE_DEVICES": ",".join(claim.devices)}
    cards = find_cards(options, launch, env)
    if options.gpu and claim.devices and len(cards.gpus) > 1 and not launch.device_ids:
        return _devices_of(cards, claim.devices)
    return cards


def _needs(options: Options) -> Needs:
    for name, value in (
        ("--min-concurrency", options.min_concurrency),
        ("--min-kv-tokens", options.min_kv_tokens),
        ("--request-len", options.request_len),
    ):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, not {value}.")
    return Needs(options.min_concurrency or 0, options.min_kv_tokens or 0, options.request_len)


def make_case(launch: Launch, cards: Cards, options: Options, library: Library) -> Case:
    needs = _needs(options)
    if options.assume_quantization not in (None, *ASSUMED_SCHEMES):
        raise InputError(f"--assume-quantization must be one of {', '.join(ASSUMED_SCHEMES)}.")
    model, draft_source = library.model(launch.target_source), launch.draft_source
    return CaseOf(
        launch=launch,
        model=model,
        draft=library.model(draft_source, model) if draft_source else None,
        cards=cards,
        needs=needs,
        assumed_scheme=ASSUMED_SCHEMES.get(options.assume_quantization or ""),
    )
