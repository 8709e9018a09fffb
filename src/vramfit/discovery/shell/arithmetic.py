"""Bash's arithmetic, on 64-bit integers."""

import operator
import re
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from vramfit.discovery.shell.scope import Scope
from vramfit.discovery.shell.state import Array, as_given, items_of, open_length
from vramfit.discovery.text import Text, shown

_TOKEN = re.compile(r"\w+(?:#\w+)?|(?:<<|>>|[-+*/%&|^=!<>])=|\+\+|--|\*\*|<<|>>|&&|\|\||\S")
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^=")
_ASSIGNED = re.compile(
    r"([A-Za-z_]\w*)\s*(?:\[[^\]]*\])?\s*(?:(?:<<|>>|[-+*/%&|^])?=(?!=)|\+\+|--)"
    r"|(?:\+\+|--)\s*([A-Za-z_]\w*)"
)
# From the loosest to the tightest.
_LEVELS = (
    (",",), _ASSIGNMENTS, ("?",), ("||",), ("&&",), ("|",), ("^",), ("&",), ("==", "!="),
    ("<", "<=", ">", ">="), ("<<", ">>"), ("+", "-"), ("*", "/", "%"), ("**",),
)  # fmt: skip
_LEVEL = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
_RIGHT_TO_LEFT = (*_ASSIGNMENTS, "**")
MAX_DEPTH = 16


def _quotient(left: int, right: int) -> int:
    """Towards zero, as in C."""
    size = abs(left) // abs(right)
    return size if (left < 0) == (right < 0) else -size


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError(exponent)
    return pow(base, exponent, 2**64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    ",": lambda _, right: right,
    "|": operator.or_, "^": operator.xor, "&": operator.and_,
    "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "<<": lambda left, right: left << (right % 64), ">>": lambda left, right: left >> (right % 64),
    "+": operator.add, "-": operator.sub, "*": operator.mul, "**": _power,
    "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right),
}  # fmt: skip
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.invert,
}  # fmt: skip


class _Operation(Struct, frozen=True):
    sign: str
    operands: tuple[_Term, ...]


_Term = int | str | _Operation  # a `str` is a variable's name


class _Unknown(Exception):
    def __init__(self, *causes: Text) -> None:
        self.causes = causes


def _number(token: str) -> int:
    base, has_base, digits = token.partition("#")
    if has_base:
        return int(digits, int(base))
    if token[:2].lower() == "0x":
        return int(token, 16)
    return int(token, 8 if token.startswith("0") else 10)


def _operand(tokens: list[str]) -> _Term:
    token = tokens.pop()
    if token in _UNARY:
        return _Operation(token, (_operand(tokens),))
    if token in ("++", "--"):
        return _Operation(f"{token[0]}=", (_operand(tokens), 1))
    if token == "(":
        return _closed(tokens, ")")
    if token[0].isdigit():
        return _number(token)
    if not token.isidentifier():
        raise ValueError(token)
    if tokens[-1:] == ["["]:
        tokens.pop()
        return _Operation("[", (token, _closed(tokens, "]")))
    if tokens[-1:] in (["++"], ["--"]):
        step = 1 if tokens.pop() == "++" else -1
        return _Operation("-", (_Operation("+=", (token, step)), step))
    return token


def _closed(tokens: list[str], closing: str) -> _Term:
    term = _expression(tokens, 0)
    if tokens.pop() != closing:
        raise ValueError(closing)
    return term


def _expression(tokens: list[str], lowest: int) -> _Term:
    left = _operand(tokens)
    while tokens and _LEVEL.get(tokens[-1], -1) >= lowest:
        sign = tokens.pop()
        level = _LEVEL[sign]
        if sign == "?":
            left = _Operation(sign, (left, _closed(tokens, ":"), _expression(tokens, level)))
        elif sign in _RIGHT_TO_LEFT:
            left = _Operation(sign, (left, _expression(tokens, level)))
        else:
            left = _Operation(sign, (left, _expression(tokens, level + 1)))
    return left


@lru_cache(maxsize=1024)
def _parse(text: str) -> _Term:
    tokens = _TOKEN.findall(text)[::-1] or ["0"]
    term = _expression(tokens, 0)
    if tokens:
        raise ValueError(text)
    return term


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _value_of(text: Text | None, scope: Scope, depth: int) -> int:
    if text is not None and not isinstance(text, str):
        raise _Unknown(text)
    if depth > MAX_DEPTH:
        raise ValueError(text)
    return _evaluate(_parse(text or "0"), scope, depth + 1)


def _assign(term: _Operation, scope: Scope, depth: int) -> int:
    name, source = term.operands
    if not isinstance(name, str):
        raise _Unknown
    number = _evaluate(source, scope, depth)
    if term.sign != "=":
        old = _value_of(as_given(scope.scalar(name) or ""), scope, depth)
        number = _wrapped(_BINARY[term.sign[:-1]](old, number))
    scope.store(name, str(number))
    return number


def _evaluate(term: _Term, scope: Scope, depth: int) -> int:
    if isinstance(term, int):
        return _wrapped(term)
    if isinstance(term, str):
        return _value_of(scope.scalar(term), scope, depth)
    if term.sign in _ASSIGNMENTS:
        return _assign(term, scope, depth)
    first, *rest = term.operands
    if term.sign == "[":
        array, index = scope.value(str(first)), _evaluate(rest[0], scope, depth)
        if (
            not isinstance(array, Array)
            or array.keyed
            or index < 0
            or open_length(*items_of(array))
        ):
            raise _Unknown(*items_of(array))
        return _value_of(array.items.get(index), scope, depth)
    left = _evaluate(first, scope, depth)
    if not rest:
        return _wrapped(_UNARY[term.sign](left))
    if term.sign == "?":
        return _evaluate(rest[0] if left else rest[1], scope, depth)
    if term.sign == "&&":
        return int(bool(left and _evaluate(rest[0], scope, depth)))
    if term.sign == "||":
        return int(bool(left or _evaluate(rest[0], scope, depth)))
    return _wrapped(_BINARY[term.sign](left, _evaluate(rest[0], scope, depth)))


def calculate(expression: Text, scope: Scope) -> Text:
    """An expression that cannot be worked out leaves unknown all that it assigns."""
    try:
        return str(_value_of(expression, scope, 0))
    except _Unknown as unknown:
        gap = scope.unknown(*unknown.causes)
    except ValueError, IndexError, ZeroDivisionError:
        gap = scope.unknown()
    for names in _ASSIGNED.findall(shown(expression)):
        scope.store("".join(names), gap)
    return gap
