"""Files of variables, and Compose's `${NAME:-default}`."""

import io
import re
from collections.abc import Iterable, Mapping

from vramfit.discovery.text import Reason, Text, partition, shown, substituted, unknown

_VARIABLE = re.compile(
    r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)"
    r"(?:(:?[-?+])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\})"
)


def interpolate(text: str, variables: Mapping[str, Text], line: int) -> Text:
    """As Compose does. The gate file and Dockerfiles use the same forms."""

    def expand(match: re.Match[str]) -> Text:
        if not (name := match[1] or match[2]):
            return "$"
        value, sign = variables.get(name), match[3] or ""
        is_set = value is not None and bool(value or not sign.startswith(":"))
        if sign.endswith("+"):
            return interpolate(match[4], variables, line) if is_set else ""
        if sign.endswith("-") and not is_set:
            return interpolate(match[4], variables, line)
        return unknown(name, Reason.UNSET, line) if value is None else value

    return substituted(_VARIABLE, expand, text) if "$" in text else text


def dotenv(text: str, outer: Mapping[str, Text], line: int) -> dict[str, Text]:
    """A `.env` file, whose values may use `outer` and each other."""
    from dotenv.parser import parse_stream

    found: dict[str, Text] = {}
    for binding in parse_stream(io.StringIO(text)):
        if binding.key and binding.value is not None:
            is_literal = binding.original.string.partition("=")[2].lstrip().startswith("'")
            found[binding.key] = (
                binding.value
                if is_literal
                else interpolate(binding.value, {**found, **outer}, line)
            )
    return found


def environment_of(entries: Iterable[Text], outer: Mapping[str, Text]) -> dict[str, Text]:
    """A name without a value takes the outer one."""
    env = {}
    for entry in entries:
        name, has_value, value = partition(entry, "=")
        if has_value:
            env[shown(name)] = value
        elif shown(name) in outer:
            env[shown(name)] = outer[shown(name)]
    return env
