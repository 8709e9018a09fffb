"""The commands that change a shell's variables and arguments."""

import re
from collections.abc import Callable, Sequence

from vramfit.discovery.shell.arithmetic import calculate
from vramfit.discovery.shell.conditions import single_brackets, status_of
from vramfit.discovery.shell.disk import Disk
from vramfit.discovery.shell.printf import formatted
from vramfit.discovery.shell.state import (
    Array,
    Doubt,
    Key,
    Status,
    Variable,
    array_of,
    doubt_about,
    open_length,
)
from vramfit.discovery.shell.syntax import Assignment, Literal
from vramfit.discovery.text import Partial, Text, gaps_in, partition, shown

_TARGET = re.compile(r"([A-Za-z_]\w*)(?:\[(.+)\])?(\+)?")


def emit(shell: Disk, text: Text) -> None:
    if shell.is_capturing:
        shell.state.output = (*shell.state.output, text)


def not_modelled(shell: Disk, words: Sequence[Text]) -> Status:
    if shell.is_capturing:
        emit(shell, shell.unknown(*words, shell.state.input or ""))
    return Doubt()


def split_options(
    words: Sequence[Text], with_value: str = ""
) -> tuple[dict[str, Text], list[Text]]:
    """Each option's letter with its value, and the remaining words."""
    options: dict[str, Text] = {}
    rest = list(words)
    while rest and re.match(r"-.", shown(rest[0])):
        letters = shown(rest.pop(0))[1:]
        if letters == "-":
            break
        while letters:
            letter, letters = letters[0], letters[1:]
            options[letter] = ""
            if letter in with_value:
                options[letter], letters = letters or (rest.pop(0) if rest else ""), ""
    return options, rest


def _assignment_in(word: Text) -> Assignment | str | None:
    """A name alone, or None if the name is not known."""
    target, has_value, value = partition(word, "=")
    if not isinstance(target, str):
        return None
    match = _TARGET.fullmatch(target)
    if match and has_value:
        return Assignment(match[1], match[2], bool(match[3]), (Literal(value, quoted=True),))
    return target


def declare(shell: Disk, name: str, words: Sequence[Text | Assignment]) -> Status:
    signed = [word for word in words if isinstance(word, str) and word.startswith(("-", "+"))]
    added = {letter for word in signed if word[0] == "-" for letter in word[1:]}
    removed = {letter for word in signed if word[0] == "+" for letter in word[1:]}
    if name == "local" and not shell.state.hidden:
        return 1
    if added & set("fFp"):
        return 0 if name == "export" else not_modelled(shell, ())
    if name == "export" and "n" in added:
        added, removed = set(), {"x"}
    elif name in ("export", "readonly"):
        added.add("x" if name == "export" else "r")
    for word in words:
        if word in signed:
            continue
        target = word if isinstance(word, Assignment) else _assignment_in(word)
        if target is None or (isinstance(word, Partial) and open_length(word)):
            shell.lose_track(doubt_about(word).choice if isinstance(word, Partial) else None)
            continue
        variable = target.name if isinstance(target, Assignment) else target
        if name not in ("export", "readonly") and "g" not in added:
            shell.make_local(variable)
        shell.mark(variable, added & set("ilux"), removed)
        if added & set("aA") and not isinstance(old := shell.value(variable), Array):
            first: Key = "0" if "A" in added else 0
            shell.store(variable, Array({} if old is None else {first: old}, keyed="A" in added))
        if isinstance(target, Assignment):
            shell.assign(target)
        if added & set("nr"):
            shell.mark(variable, added & set("nr"))
    return 0


def _unset(shell: Disk, words: list[Text]) -> Status:
    options, names = split_options(words)
    for name in names:
        if not isinstance(name, str):
            shell.lose_track(doubt_about(name).choice)
        elif "f" in options:
            shell.state.functions = {k: v for k, v in shell.state.functions.items() if k != name}
        elif (match := _TARGET.fullmatch(name)) and match[2]:
            shell.remove_element(match[1], match[2])
        elif "r" not in shell.state.variables.get(name, Variable(None)).attributes:
            shell.state.variables[shell.target(name)] = Variable(None, line=shell.line)
    return 0


def _set(shell: Disk, words: list[Text]) -> Status:
    rest = list(words)
    while rest and isinstance(rest[0], str) and rest[0].startswith(("-", "+")) and rest[0] != "--":
        letters = shown(rest.pop(0))
        long_name = rest.pop(0) if "o" in letters and rest else ""
        if "a" in letters or long_name == "allexport":
            shell.state.exports_all = letters.startswith("-")
    if rest:
        shell.state.arguments = tuple(rest[1:] if rest[0] == "--" else rest)
        shell.state.has_all_arguments = True
    return 0


def _shift(shell: Disk, words: list[Text]) -> Status:
    count, arguments = shown(words[0]) if words else "1", shell.state.arguments
    if not re.fullmatch(r"\d{1,9}", count) or open_length(*arguments[: int(count)]):
        shell.state.arguments = (shell.unknown(*words, *arguments, splits=True),)
        return Doubt()
    if int(count) > len(arguments):
        return 1
    shell.state.arguments = arguments[int(count) :]
    return 0


def _next_line(shell: Disk, ending: str) -> tuple[Text, Status]:
    text = shell.state.input
    if text is None:
        return shell.unknown(), Doubt()
    line, has_ending, rest = partition(text, ending)
    if not isinstance(line, str):
        return shell.unknown(line), doubt_about(line)
    shell.state.input = rest
    return line, status_of(has_ending)


def _read(shell: Disk, words: list[Text]) -> Status:
    options, rest = split_options(words, "adinNptu")
    names = [shown(name) for name in rest] or ["REPLY"]
    line, status = _next_line(shell, shown(options.get("d", "\n"))[:1] or "\0")
    ifs, fields = shown(shell.separators()), None
    has_escapes = "r" not in options and "\\" in shown(line)
    if isinstance(line, str) and options.keys().isdisjoint("nNu") and not has_escapes:
        line = line.strip("".join(filter(str.isspace, ifs)))
        if "a" in options:
            fields = shell.split(line)
        else:
            fields = shell.split(line, len(names) - 1) if names[1:] else [line]
    if "a" in options and fields is None:
        shell.store(shown(options["a"]), array_of([shell.unknown(line, splits=True)]))
    elif "a" in options and fields is not None:
        shell.store(shown(options["a"]), array_of(list(fields if fields[-1] else fields[:-1])))
    else:
        for index, name in enumerate(names):
            shell.store(
                name, shell.unknown(line) if fields is None else "".join(fields[index : index + 1])
            )
    return status


def _mapfile(shell: Disk, words: list[Text]) -> Status:
    options, names = split_options(words, "dnOsuCc")
    text = shell.state.input
    lines: list[Text] = [shell.unknown(text or "", splits=True)]
    if isinstance(text, str) and options.keys() <= {"t"}:
        lines = list(text.splitlines(keepends="t" not in options))
    shell.store(shown(names[0]) if names else "MAPFILE", array_of(lines))
    return 0


def _getopts(shell: Disk, words: list[Text]) -> Status:
    """Options that share one word are not modelled."""
    known, name = (shown(word) for word in [*words, "", ""][:2])
    arguments, position = tuple(words[2:]) or shell.state.arguments, shell.scalar("OPTIND")
    done = int(position) - 1 if isinstance(position, str) and position.isdecimal() else 0
    word, value, *_ = [*arguments[done:], "", ""]
    is_open = open_length(*arguments) or (
        gaps_in(position or "") and "OPTIND" in shell.state.variables
    )
    if isinstance(word, str) and not is_open:
        if word == "--" or not re.match("-.", word):
            shell.store("OPTIND", str(done + (2 if word == "--" else 1)))
            return 1
        takes_value = f"{word[1]}:" in known
        if word[1] in known and (takes_value or not word[2:]):
            shell.store(name, word[1])
            shell.store("OPTARG", word[2:] or value if takes_value else None)
            shell.store("OPTIND", str(done + (3 if takes_value and not word[2:] else 2)))
            return 0
    for variable in (name, "OPTARG", "OPTIND"):
        shell.store(variable, shell.unknown(*arguments))
    return Doubt()


def number_status(number: Text) -> Status:
    return status_of(number != "0") if isinstance(number, str) else doubt_about(number)


def _let(shell: Disk, words: list[Text]) -> Status:
    return number_status(["0", *(calculate(word, shell) for word in words)][-1])


def _printf(shell: Disk, words: list[Text]) -> Status:
    name = None
    if words[:1] == ["-v"] and words[1:]:
        name, words = shown(words[1]), words[2:]
    template, *values = (words[1:] if words[:1] == ["--"] else words) or [""]
    text = None
    if isinstance(template, str) and not open_length(*values):
        text = formatted(template, values)
    if text is None:
        text = shell.unknown(*words)
    if name:
        shell.store(name, text)
    else:
        emit(shell, text)
    return 0


def _shopt(shell: Disk, words: list[Text]) -> Status:
    if any(word in ("nocasematch", "expand_aliases", "lastpipe") for word in words):
        shell.lose_track()
    return 0


BUILTINS: dict[str, Callable[[Disk, list[Text]], Status]] = {
    ":": lambda *_: 0, "true": lambda *_: 0, "false": lambda *_: 1, "trap": lambda *_: 0,
    "sleep": lambda *_: 0, "mkdir": lambda *_: 0,
    "[": lambda shell, words: single_brackets(shell, words[:-1]), "test": single_brackets,
    "unset": _unset, "set": _set, "shift": _shift, "shopt": _shopt, "let": _let,
    "read": _read, "mapfile": _mapfile, "readarray": _mapfile, "getopts": _getopts,
    "printf": _printf,
}  # fmt: skip
