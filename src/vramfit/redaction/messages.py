"""The part of a user's argument that an error message may quote.

An argument that fails to parse may hold more than its own value, as when a manifest joins a whole
command into one list item.
"""

import re
from collections.abc import Callable
from pathlib import Path
lazy from traceback import extract_tb

_ELLIPSIS = "..."
# What starts another argument: a flag, an assignment, a JSON object or a new line.
_NEXT_ARGUMENT = r"\s+-|\s+\w+=|(?<!\$)\{|[\r\n]"
_REGISTRY_USERINFO = r"^[^/@]+:[^/@]+(?=@[^/]+/)"  # of an image, which has no scheme
_FLAG_NAME = r"--?[A-Za-z]([a-z_-]|\d{1,2}(?![A-Z\d]))*"
_PROGRAM_NAME = r"[\w.+-]+\.(sh|bash|sbatch|slurm|py)|[a-z][a-z_.-]{0,31}[\d.]{0,4}"


def redact_url(text: str, create_placeholder: Callable[[str, str], str]) -> str:
    """Return `text`, with placeholders for the user, password and query if it is a URL."""
    scheme, separator, rest = text.partition("://")
    if not separator:
        return text
    address, *suffix = re.split("([?#])", rest, maxsplit=1)
    if suffix and "@" in suffix[1]:  # the `?` may be part of a password
        return scheme + separator + create_placeholder("URL_ADDRESS", rest)
    userinfo, _, location = address.rpartition("@")
    url = scheme + separator
    if userinfo:
        url += create_placeholder("URL_USERINFO", userinfo) + "@"
    url += location
    if suffix:
        url += suffix[0] + create_placeholder("URL_QUERY", suffix[1])
    return url


def format_value(text: str) -> str:
    """Return the value of a classified name, without further arguments or a URL's credentials."""
    value, *rest = re.split(_NEXT_ARGUMENT, text, maxsplit=1)
    if assignment := re.match(r"[\w-]+=", value):
        return assignment[0] + _ELLIPSIS
    value = redact_url(value, lambda name, _credentials: f"${name}")
    value = re.sub(_REGISTRY_USERINFO, "$URL_USERINFO", value)
    if rest:
        return value + _ELLIPSIS
    return value


def format_flag_name(spelling: str) -> str:
    """Return the start of `spelling` that has the form of a flag. The rest may be a value."""
    match = re.match(_FLAG_NAME, spelling)
    name = match[0] if match else "-"
    if name == spelling:
        return name
    return name + _ELLIPSIS


def format_program_name(word: str) -> str:
    """Return the file name in `word`, unless a misplaced value may have taken its position."""
    first_word = word.strip().partition(" ")[0]
    name = first_word.rpartition("/")[2]
    if "=" in first_word or "://" in first_word or not re.fullmatch(_PROGRAM_NAME, name):
        return "the program"
    return name


def format_internal_error(error: Exception) -> str:
    """Return the type and the source line of `error`. Its own message may quote any value."""
    frame = extract_tb(error.__traceback__)[-1]
    location = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"This is a bug in vramfit: {type(error).__name__} at {location}."
