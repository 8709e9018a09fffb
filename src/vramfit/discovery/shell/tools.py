"""The commands that move about the disk, or make text. None of them starts anything."""

import os
import re
from collections.abc import Callable
from functools import partial

from vramfit.discovery.shell import utilities
from vramfit.discovery.shell.arithmetic import calculate
from vramfit.discovery.shell.builtins import emit, not_modelled, number_status, split_options
from vramfit.discovery.shell.conditions import status_of
from vramfit.discovery.shell.disk import Disk
from vramfit.discovery.shell.printf import unescaped
from vramfit.discovery.shell.state import (
    Array,
    Doubt,
    Status,
    array_of,
)
from vramfit.discovery.text import Text, gaps_in, joined, shown
from vramfit.files import find_work_tree


def _expr(shell: Disk, words: list[Text]) -> Status:
    if not re.fullmatch(r"(0|[1-9]\d*)( [-+*/%] (0|[1-9]\d*))*", shown(text := joined(words, " "))):
        return not_modelled(shell, words)
    emit(shell, joined([number := calculate(text, shell), "\n"]))
    return number_status(number)


def _echo(shell: Disk, words: list[Text]) -> Status:
    letters = ""
    while words and isinstance(words[0], str) and re.fullmatch("-[neE]+", words[0]):
        letters += shown(words.pop(0))
    if "e" in letters:
        words = [unescaped(word) if isinstance(word, str) else word for word in words]
    emit(shell, joined([joined(words, " "), "" if "n" in letters else "\n"]))
    return 0


def _cd(shell: Disk, words: list[Text]) -> Status:
    name = words[-1] if words else "~"
    shell.change_folder((shell.scalar("OLDPWD") or shell.unknown()) if name == "-" else name)
    return 0


def _pushd(shell: Disk, words: list[Text]) -> Status:
    stack = shell.value("DIRSTACK")
    folders = list(stack.items.values()) if isinstance(stack, Array) else []
    shell.store("DIRSTACK", array_of([*folders, shell.scalar("PWD") or ""]))
    return _cd(shell, words)


def _popd(shell: Disk, _: list[Text]) -> Status:
    stack = shell.value("DIRSTACK")
    if not isinstance(stack, Array) or not stack.items:
        return 1
    *folders, last = stack.items.values()
    shell.store("DIRSTACK", array_of(folders))
    return _cd(shell, [last])


def _pwd(shell: Disk, _: list[Text]) -> Status:
    emit(shell, joined([shell.scalar("PWD") or "", "\n"]))
    return 0


def _realpath(shell: Disk, words: list[Text]) -> Status:
    if not (words and (path := shell.host_path(words[-1]))):
        return not_modelled(shell, words)
    emit(shell, os.path.realpath(path) + "\n")
    return 0


def _git(shell: Disk, words: list[Text]) -> Status:
    directory = shell.state.context.place.folders[0]
    if words == ["rev-parse", "--show-toplevel"] and (root := find_work_tree(directory)):
        emit(shell, f"{root}\n")
        return 0
    return not_modelled(shell, words)


def which(shell: Disk, words: list[Text]) -> Status:
    """Its folder does not change what a program is."""
    emit(shell, joined([*words[-1:], "\n"]))
    return Doubt()


def _input(shell: Disk) -> Text:
    return shell.unknown() if shell.state.input is None else shell.state.input


def _cat(shell: Disk, words: list[Text]) -> Status:
    texts = [_input(shell) if name == "-" else shell.file_text(name) for name in words or ["-"]]
    emit(shell, joined(texts))
    return Doubt() if gaps_in(*texts) else 0


def _tee(shell: Disk, words: list[Text]) -> Status:
    options, names = split_options(words)
    for name in names:
        shell.write_file(name, joined([shell.file_text(name) if options else "", _input(shell)]))
    return _cat(shell, [])


def _copy(shell: Disk, words: list[Text]) -> Status:
    _, names = split_options(words)
    if len(names) == 2:
        shell.write_file(names[1], shell.file_text(names[0]))
    return Doubt()


def _edit_in_place(shell: Disk, words: list[Text]) -> Status:
    if any(re.match(r"-[a-zA-Z]*i|--in-?place", shown(word)) for word in words):
        shell.write_file(words[-1], shell.unknown())
    return not_modelled(shell, words)


def _utility(name: str, shell: Disk, words: list[Text]) -> Status:
    text = shell.state.input
    if name == "grep" and len(split_options(words)[1]) == 2:
        text = shell.file_text(words.pop())
    output = None
    if name in utilities.SOURCES and not gaps_in(*words):
        output = utilities.SOURCES[name](list(map(shown, words)))
    elif isinstance(text, str) and not gaps_in(*words):
        output = utilities.FILTERS[name](list(map(shown, words)), text)
    if output is None:
        return not_modelled(shell, words)
    emit(shell, output)
    return status_of(output or name != "grep")


TOOLS: dict[str, Callable[[Disk, list[Text]], Status]] = {
    "echo": _echo, "cat": _cat, "tee": _tee, "expr": _expr, "git": _git, "which": which,
    "cd": _cd, "pushd": _pushd, "popd": _popd, "pwd": _pwd,
    "realpath": _realpath, "readlink": _realpath,
    "cp": _copy, "mv": _copy, "sed": _edit_in_place, "yq": _edit_in_place,
    **{name: partial(_utility, name) for name in (*utilities.SOURCES, *utilities.FILTERS)},
}  # fmt: skip
