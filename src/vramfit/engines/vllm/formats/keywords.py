"""vLLM's engine arguments given by name, as flags."""

from collections.abc import Mapping
from typing import Any

from vramfit.discovery import keywords
from vramfit.discovery.text import Text
from vramfit.engines.vllm.tables import table


def _is_switch(flag: str) -> bool:
    return flag not in table("flags") or table("flags")[flag][1] == "switch"


def flag_words(arguments: Mapping[str, Any]) -> list[Text]:
    return keywords.flag_words(arguments, _is_switch)
