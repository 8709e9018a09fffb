"""Escape users' text for a terminal or a shell."""

import re
import shlex

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with each control character as its escape sequence."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def quote_shell_word(text: str) -> str:
    """Return one word, on one line, that bash reads back as `text`."""
    if not _CONTROL.search(text):
        return shlex.quote(text)

    def escape(match: re.Match[str]) -> str:
        data = match[0].encode(
            errors="surrogateescape" if "\udc80" <= match[0] <= "\udcff" else "replace"
        )
        return "\\n" if data == b"\n" else "".join(f"\\x{byte:02x}" for byte in data)

    escaped = _CONTROL.sub(escape, re.sub(r"['\\]", r"\\\g<0>", text))
    return f"$'{escaped}'"
