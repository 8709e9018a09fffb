"""Redact a JSON flag member by member."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

# It takes a member's dotted path and its text, and returns that text or a placeholder.
MemberRedactor = Callable[[str, str], str]
_KEY = r"[A-Za-z_][\w-]{0,79}"


def _build_object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("The earlier value of a repeated key would be printed unclassified.")
    return members


def _format_node(path: str, node: Any, redact_member: MemberRedactor) -> str:
    if isinstance(node, list):
        items = [_format_node(path, item, redact_member) for item in node]
        return f"[{', '.join(items)}]"
    if isinstance(node, dict) and all(re.fullmatch(_KEY, key) for key in node):
        members = [
            f'"{key}": {_format_node(f"{path}.{key}", value, redact_member)}'
            for key, value in node.items()
        ]
        return f"{{{', '.join(members)}}}"
    if isinstance(node, str):
        return json.dumps(redact_member(path, node), ensure_ascii=False)
    if isinstance(node, bool | None):
        return json.dumps(node)
    # A number, or an object whose keys are data, such as addresses.
    return redact_member(path, json.dumps(node, ensure_ascii=False))


def redact_json(path: str, text: str, redact_member: MemberRedactor) -> str | None:
    """Return the JSON `text` on one line with its members redacted, or None if it is invalid."""
    try:
        document = json.loads(text, object_pairs_hook=_build_object)
        redacted = _format_node(path, document, redact_member)
    except ValueError, RecursionError:
        return None
    if redacted == json.dumps(document, ensure_ascii=False) and "\n" not in text:
        return text
    return redacted
