"""`printf`, and the backslash escapes that it shares with `echo -e` and `$'...'`."""

import re
from collections.abc import Sequence

from vramfit.discovery.text import Text, joined

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|0?[0-7]{1,3}|.)", re.DOTALL)
_LETTERS = dict(zip("abeEfnrtv\\'\"", "\a\b\x1b\x1b\f\n\r\t\v\\'\"", strict=True))
_CONVERSION = re.compile(r"(%[-+ 0#]*\d{0,3}(?:\.\d{0,3})?.?)", re.DOTALL)
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"[-+]?(\d{1,15}\.?\d*|\.\d+)")


def _character(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "xu" and code[1:]:
        return chr(int(code[1:], 16))
    if code[0] in "01234567":
        return chr(int(code, 8))
    return _LETTERS.get(code, match[0])


def unescaped(text: str) -> str:
    return _ESCAPE.sub(_character, text)


def requoted(text: str) -> str:
    """As `%q`."""
    if "\n" in text or "\t" in text:
        escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t"}
        return f"$'{text.translate(str.maketrans(escapes))}'"
    return re.sub(r"([^\w@%+=:./-])", r"\\\1", text) or "''"


def _converted(conversion: str, value: Text) -> Text | None:
    if conversion == "%s":
        return value
    if not isinstance(value, str):
        return value if conversion in ("%q", "%d") else None
    kind = conversion[-1]
    if kind == "s":
        return conversion % value
    if conversion == "%b":
        return unescaped(value)
    if conversion == "%q":
        return requoted(value)
    if kind in "di" and _INTEGER.fullmatch(value or "0"):
        return conversion % int(value or "0")
    if kind in "xo" and _INTEGER.fullmatch(value) and value.isdecimal():
        return conversion % int(value)
    if kind in "feg" and _DECIMAL.fullmatch(value or "0"):
        return conversion % float(value or "0")
    return None


def formatted(template: str, values: Sequence[Text]) -> Text | None:
    """None for a conversion that is not modelled."""
    pieces = _CONVERSION.split(template)
    output: list[Text] = []
    used = 0
    while True:
        for piece in pieces:
            if piece == "%%":
                output.append("%")
            elif not piece.startswith("%"):
                output.append(unescaped(piece))
            else:
                text = _converted(piece, values[used] if used < len(values) else "")
                if text is None:
                    return None
                output.append(text)
                used += 1
        if not used or used >= len(values):
            return joined(output)
