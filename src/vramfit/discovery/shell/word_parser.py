"""Parse words: quotes, `$` expansions and here-documents."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache

from vramfit.discovery.shell import syntax
from vramfit.discovery.shell.printf import unescaped
from vramfit.discovery.shell.syntax import Literal, Node, Parameter, Part, Word
from vramfit.discovery.text import Gap, Text, joined
from vramfit.errors import InputError

WORD_ENDS = " \t\n;&|<>()"
_SHORT_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_LONG_NAME = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@\w?|\*")
_ANSI_QUOTED = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKQUOTED = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_GLOB = re.compile(r"[*?(]|\[.")


@cache
def _plain_run(ends: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(ends)}\\\\'\"$`]+")


def word_of(parts: list[Part]) -> Word:
    texts = []
    for part in parts:
        if not isinstance(part, Literal) or not isinstance(part.text, str):
            return tuple(parts)
        if not part.quoted and _GLOB.search(part.text):
            return tuple(parts)
        texts.append(part.text)
    return "".join(texts)


class WordParser(ABC):
    """`gaps` gives the unknown value that each of some unused characters stands for."""

    def __init__(self, text: str, first_line: int, gaps: Mapping[str, Gap]) -> None:
        self.text, self.at = text, 0
        self.gaps = gaps
        self._first_line = first_line
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    @abstractmethod
    def block_until_parenthesis(self) -> Node: ...

    @abstractmethod
    def nested_script(self, text: str) -> Node: ...

    def line(self, at: int) -> int:
        return self._first_line and self._first_line + bisect_left(self._line_ends, at)

    def error(self, at: int | None = None) -> InputError:
        line = self.line(min(self.at, len(self.text) - 1) if at is None else at)
        message = f"Line {line} is not valid shell syntax, or has an unclosed quote."
        return InputError(message, line=line)

    def sees(self, text: str | tuple[str, ...]) -> bool:
        return self.text.startswith(text, self.at)

    def takes(self, text: str) -> bool:
        found = self.sees(text)
        if found:
            self.at += len(text)
        return found

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def need(self, text: str, opened_at: int | None = None) -> None:
        if not self.takes(text):
            raise self.error(opened_at)

    def literal(self, text: str, quoted: bool) -> Literal:
        whole: Text = text
        if self.gaps:
            whole = joined(self.gaps.get(character, character) for character in text)
        return Literal(whole, quoted)

    def parts(self, ends: str = WORD_ENDS, quoted: bool = False, raw: bool = False) -> list[Part]:
        """Up to one of `ends`. In the `raw` text of a here-document, `"` is a plain character."""
        parts: list[Part] = []
        plain = _plain_run(ends)
        while self.at < len(self.text):
            if run := self.take(plain):
                parts.append(self.literal(run[0], quoted))
                continue
            character, start = self.text[self.at], self.at
            if character in ends:
                break
            if character == "\\":
                parts += self._escape(quoted, "$`\\" if raw else f'$`\\"{ends}')
            elif character == "$":
                parts += self._dollar(quoted)
            elif character == "`":
                parts.append(self._backquoted(quoted))
            elif character == '"' and not raw:
                self.at += 1
                parts += self.parts('"', quoted=True) or [Literal("", quoted=True)]
                self.need('"', start)
            elif character == "'" and not quoted:
                self.at = self.text.find("'", start + 1) + 1
                if not self.at:
                    raise self.error(start)
                parts.append(self.literal(self.text[start + 1 : self.at - 1], quoted=True))
            else:
                self.at += 1
                parts.append(Literal(character, quoted=True))
        return parts

    def enclosed(self, brackets: str, ends: str = "", quoted: bool = True) -> list[Part]:
        """Up to the closing bracket that has no partner, or one of `ends` outside any pair."""
        opening, closing = brackets[0], brackets[1]
        parts = self.parts(brackets + ends, quoted)
        while self.takes(opening):
            parts += [Literal(opening, quoted), *self.enclosed(brackets, "", quoted)]
            self.need(closing)
            parts += [Literal(closing, quoted), *self.parts(brackets + ends, quoted)]
        return parts

    def arithmetic(self) -> Word | None:
        """At `((`. None if that opens two subshells."""
        start = self.at
        self.at += 2
        parts = self.enclosed("()")
        if self.takes("))"):
            return word_of(parts)
        self.at = start
        return None

    def subscript(self) -> Word | None:
        if not self.takes("["):
            return None
        index = word_of(self.enclosed("[]", quoted=False))
        self.need("]")
        return "*" if index == (Literal("*", quoted=False),) else index

    def _escape(self, quoted: bool, special: str) -> list[Part]:
        character = self.text[self.at + 1 : self.at + 2]
        self.at += 2
        if character == "\n":
            return []
        if quoted and character not in special:
            character = "\\" + character
        return [self.literal(character, quoted=True)]

    def _backquoted(self, quoted: bool) -> Part:
        if not (match := self.take(_BACKQUOTED)):
            raise self.error()
        escaped = r'\\([$`\\"])' if quoted else r"\\([$`\\])"
        return syntax.Substitution(self.nested_script(re.sub(escaped, r"\1", match[1])), quoted)

    def _dollar(self, quoted: bool) -> list[Part]:
        if not quoted and (match := self.take(_ANSI_QUOTED)):
            return [self.literal(unescaped(match[1]), quoted=True)]
        self.at += 1
        if name := self.take(_SHORT_NAME):
            return [Parameter(name[0], quoted)]
        if self.takes("{"):
            return [self._parameter(quoted)]
        if self.sees("((") and (expression := self.arithmetic()) is not None:
            return [syntax.Arithmetic(expression, quoted)]
        if self.takes("("):
            return [syntax.Substitution(self.block_until_parenthesis(), quoted)]
        if self.sees("["):
            return [syntax.Arithmetic(self.subscript() or "", quoted)]
        if self.sees('"') and not quoted:
            return []
        return [Literal("$", quoted)]

    def _parameter(self, quoted: bool) -> Part:
        start = self.at
        name = self.take(_LONG_NAME)
        index = self.subscript()
        operator = match[0] if (match := self.take(_OPERATOR)) else ""
        operands: list[Word] = []
        if operator == ":":
            operands.append(word_of(self.parts(":}", quoted=True)))
            if self.takes(":"):
                operands.append(word_of(self.parts("}", quoted=True)))
        elif operator.startswith("/"):
            operands.append(word_of(self.parts("/}")))
            self.takes("/")
            operands.append(word_of(self.parts("}")))
        elif operator.endswith(("-", "=", "+", "?")):
            operands.append(tuple(self.parts("}", quoted)))
        elif rest := self.parts("}"):
            operands.append(word_of(rest))
        self.need("}", start)
        if not name or (operands and not operator):  # bash objects only if it gets this far
            return syntax.UNMODELLED
        return Parameter(name[2], quoted, name[1] or "", index, operator, tuple(operands))
