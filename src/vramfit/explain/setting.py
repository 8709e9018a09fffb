"""The launch, release and cards that a log was written by."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.text import is_flag, split_line
from vramfit.engines.seam import Engine, Observation
from vramfit.errors import VramfitError
from vramfit.hardware.catalog import catalog, common_cards, entries_named, nearest_in_size
from vramfit.request import Options, card_names
from vramfit.typed import typed_launch
from vramfit.units import GIB, MAX_SIZE_BYTES, MIB

_SAME_CARD_SHARE = 0.01
_LEFT_OPEN = re.compile(r"\$|\.\.\.|--config\b")
Log = Observation[Any]


class Pasted(Struct, frozen=True):
    """The command that a log's writer put beside it."""

    words: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    release: str | None = None  # its image's
    is_whole: bool = False


def pasted_launch(engine: Engine, log: Log) -> Pasted:
    for command in log.commands:
        with suppress(VramfitError):
            typed = typed_launch(Options(), split_line(command), {})
            words, env = typed.invocation.words, typed.invocation.own_env
            # Prose may go on from the program's name, as in "vllm serve crashes".
            if words and ("/" in words[0] or any(map(is_flag, words[:2]))):
                known = {name: text for name, text in env.items() if "$" not in text}
                is_whole = not _LEFT_OPEN.search(command)
                return Pasted(words, known, engine.image_release(typed.image), is_whole)
    return Pasted()


def _named_card(text: str | None) -> str | None:
    """The longest run of the first words that is a card's name."""
    words = (text or "").split()
    names = (" ".join(words[:count]) for count in range(len(words), 1, -1))
    return next((entries[0].gpu.name for name in names if (entries := entries_named(name))), None)


def with_card(options: Options, log: Log) -> tuple[Options, list[str]]:
    total_bytes = log.total_bytes
    if not options.gpu and (named := _named_card(log.gpu_name)):
        options = replace(options, gpu=named)
    is_one_kind = len(card_names(options.gpu)) <= 1
    if (
        options.gpu_total
        or not is_one_kind
        or not total_bytes
        or not MIB < total_bytes < MAX_SIZE_BYTES
    ):
        return options, []
    options = replace(options, gpu_total=total_bytes)
    # Nothing in a log tells cards of one size apart, so the commonest stands for them.
    nearest = nearest_in_size(catalog(), total_bytes).gpu
    likeliest_first = (*common_cards(), *sorted(catalog(), key=lambda entry: not entry.measured))
    alike = next(
        entry.gpu
        for entry in likeliest_first
        if abs(entry.gpu.total_bytes - nearest.total_bytes) < GIB / 50
    )
    if options.gpu or abs(alike.total_bytes - total_bytes) > _SAME_CARD_SHARE * total_bytes:
        return options, []
    note = f"From its size, the card is taken to be the {alike.short_name}. --gpu names another."
    return replace(options, gpu=alike.name), [note]
