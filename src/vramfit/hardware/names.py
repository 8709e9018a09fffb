"""What a typed name of a card says, whatever its word order, case and punctuation."""

import re

from msgspec import Struct

from vramfit.errors import HardwareError

MOST_CARDS = 4096
_COUNT_FIRST = re.compile(r"(?P<count>\d{1,6})\s*(?!xtx?\b)[x\u00d7*][\s_-]*(?P<name>\S.*)", re.I)
_COUNT_LAST = re.compile(r"(?P<name>.*\S)(?<![rg]t)[\s_-]?[x\u00d7*:]\s*(?P<count>\d{1,3})", re.I)
_PROFILE = re.compile(r"(?<!\d)(\d)g[._ -](\d{1,3})gb(\+me|\.me)?")
_SIZE = re.compile(r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?(?![a-z\d])|(?<=\d00)(\d{2,3})gi?b")
_FILLER = re.compile(r"nvidia(\.com/)?|geforce|tesla|quadro|gpu|rtx|mig|shared|hbm\de?|\b480 ?gb")
_WORD = re.compile(
    r"sxm\d?|pcie|nvl|ti|super|pro|ada|3e"
    r"|[a-z]{0,2}\d+(?:[sg](?![a-z]))?"  # h100, 4090, l40s, a10g
    r"|[a-z]+"
)
# Words that some people add, and that tell no two cards apart.
_IDLE_WORDS = re.compile(r"sxm\d?|generation|edition|workstation|ac|hgx|tensor|core|fe|oc")
_SYNONYMS = {
    "mobile": "laptop",
    "maxq": "max q",
    "nvl72": "",
    "pci-e": "pcie",
    "pci express": "pcie",
}
_OTHER_MAKERS = {
    "an AMD card": (
        r"amd|radeon|instinct|rocm|strix|\bmi ?\d{2,3}|\brx ?\d{4}|\d{4} ?xtx?\b|\b[rw][79]\d00\b"
    ),
    "an Intel card": r"intel|gaudi|habana|\barc\b|\bxpu\b|\b[ab][57][578]0\b",
    "a Google TPU": r"tpu|trillium",
    "an AWS Neuron chip": r"neuron|trainium|inferentia|\b(trn|inf)\d",
    "an Apple chip": r"apple|\bmac|\bm[1-9]\b",
    "a Huawei Ascend card": r"ascend|huawei|\b910[abc]\b|\bnpu\b",
    "the CPU backend": r"\bcpu\b",
    "an NVIDIA card older than Turing": (
        r"\b(v100s?|p100|p40?|k80|m[46]0)\b|(\b|gtx)10[5-8]0 ?(ti)?\b|\bp3(dn)? \d"
    ),
}


class CardName(Struct, frozen=True):
    words: frozenset[str]
    size_gb: int | None = None
    profile: str | None = None  # of a MIG slice


def card_name(text: str) -> CardName:
    text = text.lower()
    for typed, meant in _SYNONYMS.items():
        text = text.replace(typed, meant)
    text = re.sub(r"(\d0[6-8]0)s\b", r"\1 super", text)
    profile = size_gb = None
    if match := _PROFILE.search(text):
        profile = f"{match[1]}g.{match[2]}gb"
    text = _FILLER.sub(" ", _PROFILE.sub(" ", text).replace("_", " "))
    if match := _SIZE.search(text):
        size_gb = int(match[1] or match[2])
    words = _WORD.findall(_SIZE.sub(" ", text))
    kept = frozenset(word for word in words if not _IDLE_WORDS.fullmatch(word))
    return CardName(kept, size_gb, profile)


def split_count(text: str) -> tuple[int | None, str]:
    """`8xh100`, `h100 x8` and `h100:8` are eight cards."""
    text = text.strip()
    match = _COUNT_FIRST.fullmatch(text) or _COUNT_LAST.fullmatch(text)
    if not match:
        return None, text
    if not 0 < int(match["count"]) <= MOST_CARDS:
        raise HardwareError(f"{text!r} must count from 1 to {MOST_CARDS:,} cards.")
    return int(match["count"]), match["name"]


def unmodelled_kind(text: str) -> str | None:
    """Such as "an AMD card", for hardware whose startup vramfit does not model."""
    spaced = re.sub(r"[^a-z\d]+", " ", text.lower())
    for kind, pattern in _OTHER_MAKERS.items():
        if re.search(pattern, spaced):
            return kind
    return None
