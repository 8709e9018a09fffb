"""The parts of a parsed script."""

from msgspec import Struct

from vramfit.discovery.text import Text


class Node(Struct, frozen=True, kw_only=True):
    at: int = 0  # its offset in the text, which tells it from its neighbours
    line: int = 0  # 0 in text that is not the gated file's own


class Literal(Struct, frozen=True):
    text: Text
    quoted: bool


class Parameter(Struct, frozen=True):
    """`${<prefix>name[index]<operator>operands}`."""

    name: str
    quoted: bool
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    operands: tuple[Word, ...] = ()


UNMODELLED = Parameter("", quoted=False, operator="@")


class Substitution(Struct, frozen=True):
    body: Node
    quoted: bool


class ProcessSubstitution(Struct, frozen=True):
    body: Node


class Arithmetic(Struct, frozen=True):
    expression: Word
    quoted: bool


Part = Literal | Parameter | Substitution | ProcessSubstitution | Arithmetic
Word = str | tuple[Part, ...]  # a `str` has nothing left to expand


class Element(Struct, frozen=True):
    key: Word | None
    value: Word


class Assignment(Struct, frozen=True):
    name: str
    index: Word | None
    appends: bool
    value: Word | list[Element]


class Redirect(Struct):
    """A here-document's `target` is its text, which follows on later lines."""

    descriptor: str
    operator: str
    target: Word


class Simple(Node, frozen=True):
    assignments: tuple[Assignment, ...]
    words: tuple[Word | Assignment, ...]  # `export` and its kin take assignments


class Redirected(Node, frozen=True):
    body: Node
    redirects: tuple[Redirect, ...]


class Block(Node, frozen=True):
    statements: tuple[Node, ...]
    assigns: frozenset[str] = frozenset()
    starts: tuple[int, ...] = ()  # each statement's offset


class Subshell(Node, frozen=True):
    body: Node
    in_background: bool = False


class Pipeline(Node, frozen=True):
    stages: tuple[Node, ...]


class Not(Node, frozen=True):
    body: Node


class If(Node, frozen=True):
    """`a && b` and `a || b` too. Without a block, a side keeps the condition's status."""

    condition: Node
    then: Block | None
    otherwise: Block | None


class Clause(Node, frozen=True):
    patterns: tuple[Word, ...]
    body: Block
    ending: str  # `;;`, `;&` or `;;&`


class Case(Node, frozen=True):
    subject: Word
    clauses: tuple[Clause, ...]


class For(Node, frozen=True):
    name: str
    words: tuple[Word, ...]
    body: Block


class While(Node, frozen=True):
    condition: Node
    body: Block
    step: Node | None = None


class Calculation(Node, frozen=True):
    expression: Word


class Test(Node, frozen=True):
    """One comparison in `[[ ]]`."""

    operator: str
    operands: tuple[Word, ...]


class Function(Node, frozen=True):
    name: str
    body: Node
    source: str
