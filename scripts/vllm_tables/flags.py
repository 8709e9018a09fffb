"""The flags of `vllm serve`, the keys of its JSON flags, and the values that each takes."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from vllm_tables.source import Source, bases_of, fields_of, tree_of

# These lists are given as JSON or by repeating the flag.
SINGLE_WORD_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers", "middleware")
WRAPPERS = ("SkipValidation", "Annotated", "Optional", "Union", "InitVar")
# vLLM fills these in itself, or builds them from a name.
INTERNAL_RECORDS = ("ModelConfig", "ParallelConfig", "QuantKey")
NO_DEFAULT = object()


@dataclass
class Flag:
    names: list[str]
    arity: str  # `switch`, or how many words follow: `one`, `optional` or `many`
    field: ast.AnnAssign | None


@dataclass
class Setting:
    path: str
    kind: str  # `int`, `float`, `literal`, `enum`, `open` (choices or any text), `record`, `other`
    choices: list[str]
    default: object


def arity_of(field: ast.AnnAssign | None) -> str:
    annotation = ast.unparse(field.annotation) if field else ""
    kinds = [kind.strip() for kind in annotation.removeprefix("SkipValidation[").split("|")]
    if "bool" in (kind.rstrip("]") for kind in kinds):
        return "optional" if "str" in kinds else "switch"
    return "many" if any(kind.startswith(("list[", "set[", "tuple[")) for kind in kinds) else "one"


def _config_fields(source: Source) -> dict[tuple[str, str], ast.AnnAssign]:
    paths = sorted(source.package.glob("config/*.py")) or [source.package / "config.py"]
    classes = [n for path in paths for n in tree_of(path).body if isinstance(n, ast.ClassDef)]
    return {(node.name, name): field for node in classes for name, field in fields_of(node)}


def _declared(tree: ast.AST, fields: dict[tuple[str, str], ast.AnnAssign]) -> Iterator[Flag]:
    owners = {  # as in `cache_kwargs = get_kwargs(CacheConfig)`
        ast.unparse(node.targets[0]): ast.unparse(node.value)[len("get_kwargs(") : -1]
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "").endswith("_kwargs")
    }
    for call in ast.walk(tree):
        if not (isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "add_argument"):
            continue
        names = [str(a.value) for a in call.args if isinstance(a, ast.Constant)]
        if not names or not names[0].startswith("--"):
            continue
        options = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
        owner, _, key = options.get(None, "").removeprefix("{**").partition("['")
        key = key.partition("'")[0] or names[0][2:].replace("-", "_")
        namesakes = (field for (_, name), field in fields.items() if name == key)
        field = fields.get((owners.get(owner, ""), key)) or next(namesakes, None)
        if "store_" in options.get("action", "") or "Boolean" in options.get("action", ""):
            yield Flag(names, "switch", field)
        elif "nargs" in options:
            yield Flag(names, "optional" if "?" in options["nargs"] else "many", field)
        else:
            yield Flag(names, arity_of(field) if owner else "one", field)


def flags_of(source: Source) -> Iterator[Flag]:
    yield from _declared(source.tree("engine/arg_utils.py"), _config_fields(source))
    for path in source.package.glob("entrypoints/**/cli_args.py"):
        if "batch" in str(path.relative_to(source.package)):
            continue
        if "FrontendArgs" not in path.read_text() and path.parent.name != "openai":
            continue
        yield from _declared(tree_of(path), {})
        for node in tree_of(path).body:
            for name, field in fields_of(node) if isinstance(node, ast.ClassDef) else ():
                arity = "one" if name in SINGLE_WORD_LISTS else arity_of(field)
                yield Flag(["--" + name.replace("_", "-")], arity, field)


def _members(annotation: ast.expr, source: Source, in_literal: bool = False) -> Iterator[object]:
    """A union's members: literal values as `ast.Constant`, classes, and other types' names."""
    if isinstance(annotation, ast.BinOp):
        yield from _members(annotation.left, source)
        yield from _members(annotation.right, source)
    elif isinstance(annotation, ast.Constant) and annotation.value is None:
        return
    elif isinstance(annotation, ast.Constant) and in_literal:
        yield annotation
    elif isinstance(annotation, ast.Constant):
        yield from _members(ast.parse(annotation.value, mode="eval").body, source)
    elif isinstance(annotation, ast.Subscript):
        outer = ast.unparse(annotation.value)
        inner = getattr(annotation.slice, "elts", [annotation.slice])
        if outer not in ("Literal", *WRAPPERS):
            yield outer
            return
        for item in inner[:1] if outer == "Annotated" else inner:
            yield from _members(item, source, outer == "Literal")
    else:
        name = ast.unparse(annotation).rpartition(".")[2]
        known = source.definition(name)
        if isinstance(known, ast.Subscript | ast.BinOp):
            yield from _members(known, source)
        else:
            yield known if isinstance(known, ast.ClassDef) else name


def _default(field: ast.AnnAssign) -> object:
    value = field.value
    if isinstance(value, ast.Call):
        value = next((word.value for word in value.keywords if word.arg == "default"), None)
    with suppress(ValueError, TypeError):
        return ast.literal_eval(value)
    return NO_DEFAULT


def _enum_choices(node: ast.ClassDef) -> Iterator[str]:
    for member in node.body:
        if isinstance(member, ast.Assign):
            yield ast.unparse(member.targets[0])
            if isinstance(member.value, ast.Constant) and str(member.value.value).isalnum():
                yield str(member.value.value)


def _is_record(node: ast.ClassDef) -> bool:
    decorators = [ast.unparse(one).partition("(")[0] for one in node.decorator_list]
    return not {"config", "dataclass"}.isdisjoint(decorators) and node.name not in INTERNAL_RECORDS


def _inherited_fields(node: ast.ClassDef, source: Source) -> Iterator[tuple[str, ast.AnnAssign]]:
    for base in map(source.definition, bases_of(node)):
        if isinstance(base, ast.ClassDef):
            yield from _inherited_fields(base, source)
    yield from fields_of(node)


def settings_of(path: str, field: ast.AnnAssign | None, source: Source) -> Iterator[Setting]:
    """A flag or key, and the keys below it."""
    if not field:
        yield Setting(path, "other", [], NO_DEFAULT)
        return
    members = list(_members(field.annotation, source))
    classes = [member for member in members if isinstance(member, ast.ClassDef)]
    enums = [node for node in classes if any("Enum" in base for base in bases_of(node))]
    records = list(filter(_is_record, classes))
    choices = [str(member.value) for member in members if isinstance(member, ast.Constant)]
    others = len(members) - len(choices) - len(enums)
    choices += [choice for node in enums for choice in _enum_choices(node)]
    if "dict" in members:  # it takes any key
        records = []
    if records:
        kind = "record"
    elif choices and others:
        kind = "open"
    elif choices:
        kind = "enum" if enums else "literal"
    else:
        kind = members[0] if members in (["int"], ["float"]) else "other"
    yield Setting(path, kind, choices, _default(field))
    for name, child in _inherited_fields(records[0], source) if records else ():
        is_given = "init=False" not in ast.unparse(child) and "ClassVar" not in ast.unparse(child)
        if is_given and not name.startswith("_"):
            yield from settings_of(f"{path}.{name}", child, source)
