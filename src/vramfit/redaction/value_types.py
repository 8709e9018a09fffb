"""The forms that a printable value may have."""

import re
from collections.abc import Callable
from enum import Enum

_BOOLEAN = r"(?i:[01]|true|false|on|off|yes|no|none|null)"
_NUMBER = r"[-+]?(\d{1,15}(\.\d{0,17})?|\.\d{1,17})([eE][-+]?\d{1,3}|[kKmMgGtT]i?[bB]?|m?s)?"
# A space that is followed by a dash would start another flag.
_PATH_CHARACTERS = r"([\w./~+-]| (?=\w))*"
_ROOTED_PATH = rf"(/|~/|\.\.?/){_PATH_CHARACTERS}"
_RELATIVE_FILE = rf"{_PATH_CHARACTERS}\.(jinja2?|j2|tmpl|txt|json|ya?ml|py)"


class ValueType(Enum):
    """What a classified name holds. A value that does not match the pattern is not printed."""

    BOOLEAN = _BOOLEAN
    NUMBER = rf"{_BOOLEAN}|auto|all|{_NUMBER}(, ?{_NUMBER})*,?"
    # A term that the engine or a library defines, or a list of them.
    KEYWORD = r"[\w.,:=^+-]{1,200}"
    # A name that the user chooses, such as a repository ID or an image.
    NAME = r"(?!.*://)[\w./:~+-]{1,300}"
    PATH = rf"{_BOOLEAN}|{_ROOTED_PATH}(:({_ROOTED_PATH})?)*|{_RELATIVE_FILE}"
    LOCAL_ADDRESS = r"0\.0\.0\.0|127\.0\.0\.1|localhost|::1?"
    # A checkpoint's name. It is printed in any form, without a URL's credentials.
    MODEL = r"(?s).*"
    # An object whose members are classified by their own paths. The pattern is its unset value.
    JSON = r"None|null"

    def matches(self, text: str) -> bool:
        return re.fullmatch(self.value, text) is not None


# It takes a long flag, with any JSON keys after dots, and returns None if that is unclassified.
FlagClassifier = Callable[[str], ValueType | None]
