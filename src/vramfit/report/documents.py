"""Results as JSON."""

import msgspec

from vramfit.errors import VramfitError
from vramfit.result import Failure


def failure_of(error: VramfitError) -> Failure:
    return Failure(error.kind, error.message, error.tip)


def json_text(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document)).decode()


def json_line(document: object) -> str:
    return msgspec.json.encode(document).decode()
