"""Parse statements, by the grammar in bash's manual."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypedDict

from msgspec.structs import replace

from vramfit.discovery.shell import syntax
from vramfit.discovery.shell.braces import expand_braces
from vramfit.discovery.shell.syntax import Assignment, Block, If, Literal, Node, Part, Word
from vramfit.discovery.shell.word_parser import WORD_ENDS, WordParser, word_of
from vramfit.discovery.text import Gap, Text, marked
from vramfit.errors import InputError

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_END = r"(?=[\s;&|<>()]|\Z)"
_BLANKS = re.compile(r"(?:[ \t]+|\\\n)*(?:#[^\n]*)?")
_OPENER = re.compile(rf"(if|case|for|select|while|until|function|\{{|\[\[){_END}")
_CLOSER = re.compile(rf"(then|elif|else|fi|do|done|esac|\}}){_END}|;;&?|;&|\)|\Z")
_PREFIX = re.compile(r"(!|time(?: +-p)?)[ \t]+")
_FUNCTION = re.compile(r"([\w:.+@/-]+)[ \t]*\([ \t]*\)")
_NAME = re.compile(r"[\w:.+@/-]+")
_TARGET = re.compile(r"[A-Za-z_]\w*(?=(\[[^\n=;]*\])?\+?=)", re.ASCII)
_KEY = re.compile(r"\[[^=\n]*\]=")
_REDIRECT = re.compile(r"(\d*|\{\w+\})(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_PIPE = re.compile(r"\|(?!\|)&?")
_UNARY = re.compile(r"(-[a-zA-Z])[ \t]+(?!\]\]|[=!]=? )")
_BINARY = re.compile(rf"(=~|[=!]?=|-[a-z][a-z]){_END}|[<>]")
_ALL_ARGUMENTS: Word = (syntax.Parameter("@", quoted=True),)


class _Where(TypedDict):
    at: int
    line: int


class Parser(WordParser):
    def __init__(self, text: str, first_line: int, gaps: Mapping[str, Gap]) -> None:
        super().__init__(text, first_line, gaps)
        self._awaiting_text: list[tuple[syntax.Redirect, str, bool]] = []
        self._assigned: list[str] = []

    def _where(self) -> _Where:
        return {"at": self.at, "line": self.line(self.at)}

    def _skip_lines(self) -> None:
        self.take(_BLANKS)
        while self.takes("\n"):
            self._here_documents()
            self.take(_BLANKS)

    def _here_documents(self) -> None:
        waiting, self._awaiting_text = self._awaiting_text, []
        for redirect, delimiter, is_literal in waiting:
            tabs = r"\t*" if redirect.operator == "<<-" else ""
            closing = re.compile(rf"^{tabs}{re.escape(delimiter)}(\n|(?=\))|\Z)|\Z", re.MULTILINE)
            end = closing.search(self.text, self.at)
            assert end
            text, self.at = re.sub(f"(?m)^{tabs}", "", self.text[self.at : end.start()]), end.end()
            if is_literal:
                redirect.target = (self.literal(text, quoted=True),)
            else:
                redirect.target = tuple(Parser(text, 0, self.gaps).parts("", quoted=True, raw=True))

    def script(self) -> Block:
        block = self._block()
        if self.at < len(self.text):
            raise self.error()
        return block

    def block_until_parenthesis(self) -> Node:
        return self._block_until(")")

    def nested_script(self, text: str) -> Node:
        return Parser(text, self.line(self.at), self.gaps).script()

    def _block(self) -> Block:
        statements, starts, first = [], [], len(self._assigned)
        self._skip_lines()
        while not _CLOSER.match(self.text, self.at):
            starts.append(self.at)
            statement = self._and_or(self._pipeline)
            if self.takes("&"):
                statement = syntax.Subshell(statement, in_background=True, at=statement.at)
            elif not self.sees((";;", ";&")):
                self.takes(";")
            statements.append(statement)
            self._skip_lines()
        return Block(tuple(statements), frozenset(self._assigned[first:]), tuple(starts))

    def _block_until(self, keyword: str) -> Block:
        block = self._block()
        self.need(keyword)
        return block

    def _and_or(self, operand: Callable[[], Node], signs: tuple[str, ...] = ("&&", "||")) -> Node:
        left = operand()
        while self.sees(signs):
            where, sign = self._where(), self.text[self.at]
            self.at += 2
            self._skip_lines()
            first = len(self._assigned)
            right = Block((operand(),), frozenset(self._assigned[first:]))
            left = If(left, right, None, **where) if sign == "&" else If(left, None, right, **where)
        return left

    def _pipeline(self) -> Node:
        where = self._where()
        if prefix := self.take(_PREFIX):
            body = self._pipeline()
            return syntax.Not(body) if prefix[1] == "!" else body
        stages = [self._command()]
        while self.take(_PIPE):
            self._skip_lines()
            stages.append(self._command())
        return syntax.Pipeline(tuple(stages), **where) if stages[1:] else stages[0]

    def _command(self) -> Node:
        where = self._where()
        redirects: list[syntax.Redirect] = []
        node = self._compound(where) or self._simple(where, redirects)
        self.take(_BLANKS)
        while self._redirect(redirects):
            self.take(_BLANKS)
        return syntax.Redirected(node, tuple(redirects), **where) if redirects else node

    def _compound(self, where: _Where) -> Node | None:
        if self.sees("((") and (expression := self.arithmetic()) is not None:
            return syntax.Calculation(expression, **where)
        if self.takes("("):
            return syntax.Subshell(self._block_until(")"), **where)
        if function := self.take(_FUNCTION):
            return self._function(function[1], where)
        if not (opener := self.take(_OPENER)):
            return None
        self.take(_BLANKS)
        match opener[1]:
            case "{":
                return self._block_until("}")
            case "[[":
                test = self._test_any()
                self.need("]]")
                return test
            case "if":
                return self._if(where)
            case "case":
                return self._case(where)
            case "for":
                return self._for(where)
            case "select":  # a loop over what the user picks
                return replace(self._for(where), words=((syntax.UNMODELLED,),))
            case "function":
                function = self.take(_FUNCTION)
                return self._function(function[1] if function else self._name(), where)
        condition: Node = self._block_until("do")
        if opener[1] == "until":
            condition = syntax.Not(condition)
        return syntax.While(condition, self._block_until("done"), **where)

    def _name(self) -> str:
        if not (name := self.take(_NAME)):
            raise self.error()
        return name[0]

    def _function(self, name: str, where: _Where) -> Node:
        self._skip_lines()
        body = self._command()
        return syntax.Function(name, body, self.text[where["at"] : self.at], **where)

    def _if(self, where: _Where) -> Node:
        condition, then = self._block_until("then"), self._block()
        inner, first = self._where(), len(self._assigned)
        if self.takes("elif"):
            otherwise = Block((self._if(inner),), frozenset(self._assigned[first:]))
        else:
            self.takes("else")
            otherwise = self._block_until("fi")
        return If(condition, then, otherwise, **where)

    def _case(self, where: _Where) -> Node:
        subject, clauses = word_of(self.parts()), []
        self._skip_lines()
        self.need("in")
        self._skip_lines()
        while not re.match(rf"esac{_END}", self.text[self.at : self.at + 5]):
            start, patterns = self._where(), list[Word]()
            self.takes("(")
            while not patterns or self.takes("|"):
                self.take(_BLANKS)
                patterns.append(word_of(self.enclosed("()", WORD_ENDS, quoted=False)))
                self.take(_BLANKS)
            self.need(")")
            body = self._block()
            ending = next((sign for sign in (";;&", ";;", ";&") if self.takes(sign)), ";;")
            clauses.append(syntax.Clause(tuple(patterns), body, ending, **start))
            self._skip_lines()
        self.need("esac")
        return syntax.Case(subject, tuple(clauses), **where)

    def _loop_body(self) -> Block:
        self.take(_BLANKS)
        self.takes(";")
        self._skip_lines()
        if self.takes("{"):
            return self._block_until("}")
        self.need("do")
        return self._block_until("done")

    def _for(self, where: _Where) -> Node:
        if self.takes("(("):
            terms = []
            for end in (";", ";", "))"):
                self.take(_BLANKS)
                terms.append(syntax.Calculation(word_of(self.enclosed("()", ";")) or "1", **where))
                self.need(end)
            start, condition, step = terms
            return Block((start, syntax.While(condition, self._loop_body(), step, **where)))
        name, words = self._name(), [_ALL_ARGUMENTS]
        self._skip_lines()
        if self.takes("in"):
            words = []
            while self.take(_BLANKS) and (parts := self.parts()):
                words += map(word_of, expand_braces(parts))
        return syntax.For(name, tuple(words), self._loop_body(), **where)

    def _test_any(self) -> Node:
        return self._and_or(lambda: self._and_or(self._test, ("&&",)), ("||",))

    def _test(self) -> Node:
        self._skip_lines()
        where = self._where()
        test: Node
        if self.takes("! "):
            return syntax.Not(self._test())
        if self.takes("("):
            test = self._test_any()
            self.need(")")
        elif unary := self.take(_UNARY):
            test = syntax.Test(unary[1], (word_of(self.parts()),), **where)
        else:
            left = word_of(self.parts())
            self.take(_BLANKS)
            if binary := self.take(_BINARY):
                self.take(_BLANKS)
                right = tuple(self.enclosed("()", " \t\n;&", quoted=False))
                test = syntax.Test(binary[0], (left, right), **where)
            else:
                test = syntax.Test("-n", (left,), **where)
        self._skip_lines()
        return test

    def _argument(self) -> list[Part]:
        if self.takes("<(") or self.takes(">("):
            return [syntax.ProcessSubstitution(self._block_until(")"))]
        return self.parts()

    def _redirect(self, redirects: list[syntax.Redirect]) -> bool:
        if not (match := self.take(_REDIRECT)):
            return False
        self.take(_BLANKS)
        start = self.at
        if not (parts := self._argument()):
            raise self.error()
        redirects.append(syntax.Redirect(match[1], match[2], word_of(parts)))
        if match[2] in ("<<", "<<-"):
            delimiter = re.sub(r"""['"\\]""", "", self.text[start : self.at])
            is_literal = any(isinstance(part, Literal) and part.quoted for part in parts)
            self._awaiting_text.append((redirects[-1], delimiter, is_literal))
        return True

    def _assignment(self, is_argument: bool) -> Assignment | None:
        if not (target := self.take(_TARGET)):
            return None
        self._assigned.append(target[0])
        index, appends = self.subscript(), self.takes("+")
        self.need("=")
        if not self.takes("("):
            parts = self.parts()
            if is_argument:  # each word that its braces give is assigned in turn
                parts = [[], *expand_braces(parts)][-1]
            return Assignment(target[0], index, appends, word_of(parts))
        elements: list[syntax.Element] = []
        self._skip_lines()
        while not self.takes(")"):
            if _KEY.match(self.text, self.at):
                key = self.subscript()
                self.need("=")
                elements.append(syntax.Element(key, word_of(self.parts())))
            elif parts := self._argument():
                elements += [syntax.Element(None, word_of(one)) for one in expand_braces(parts)]
            else:
                raise self.error(target.start())
            self._skip_lines()
        return Assignment(target[0], index, appends, elements)

    def _simple(self, where: _Where, redirects: list[syntax.Redirect]) -> Node:
        assignments: list[Assignment] = []
        words: list[Word | Assignment] = []
        while self.take(_BLANKS):
            if self._redirect(redirects):
                continue
            if (not words or words[0] in DECLARATIONS) and (
                assignment := self._assignment(bool(words))
            ):
                (words or assignments).append(assignment)
            elif parts := self._argument():
                words += map(word_of, expand_braces(parts))
            else:
                break
        if self.at == where["at"] or self.sees("("):
            raise self.error()
        return syntax.Simple(tuple(assignments), tuple(words), **where)


@lru_cache(maxsize=1024)
def parse(text: Text, first_line: int = 0) -> Block:
    """With no `first_line`, the text is not the gated file's own."""
    source, gaps = marked(text)
    try:
        return Parser(source.replace("\0", ""), first_line, gaps).script()
    except RecursionError:
        raise InputError("The script is nested too deeply.") from None
