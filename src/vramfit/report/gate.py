"""A gate's results as a table, JSON, Markdown, JUnit XML or GitHub annotations."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree import ElementTree

from rich.text import Text

from vramfit.quoting import escape_control_characters
from vramfit.report.documents import json_line, json_text
from vramfit.report.lines import plain, table, wrapped
from vramfit.report.terminal import engine_text, fix_lines, note_lines, summary
from vramfit.result import EXIT_CODES, Checked, GateReport

LONG_REPORT = 20  # launches
MAX_ANNOTATIONS = 10  # GitHub shows this many of each level for a step
MAX_SUMMARY_BYTES = 1_000_000  # GitHub drops a job summary over 1 MiB


def _status(one: Checked) -> str:
    return one.result.verdict if one.result else "error"


def _label(one: Checked) -> str:
    return one.name or (one.result and one.result.model) or ""


def _message(one: Checked) -> str:
    if not one.result:
        return " ".join(filter(None, (one.error.message, one.error.tip))) if one.error else ""
    if one.expect == "fails" and one.result.verdict in ("fits", "fails"):
        opening = (
            "Fails as expected."
            if one.exit_code == 0
            else "Expected to fail, and fits: remove `expect`."
        )
        return f"{opening} {summary(one.result)}"
    return summary(one.result)


def _details(one: Checked) -> list[str]:
    if not one.result:
        return [_message(one)]
    return [
        _message(one),
        *(f"Fix: {fix.command} (costs {fix.cost})" for fix in one.result.fixes),
        *one.result.advice,
        *(f"Note: {note}" for note in one.result.notes),
    ]


def _notes(report: GateReport) -> list[str]:
    """Each once, with the launches that it is about."""
    places: dict[str, list[str]] = {}
    for one in report.launches:
        for note in one.result.notes if one.result else ():
            places.setdefault(note, []).append(f"{one.file}:{one.line}")
    notes = []
    for note, (first, *others) in places.items():
        more = f" and {len(others):,} more" if others else ""
        notes.append(f"{note} ({first}{more})")
    return notes


def _tally(one: Checked) -> str:
    if one.expect == _status(one) != "fits":
        return "expected to fail" if one.expect == "fails" else "expected to be unknown"
    return _status(one)


def _needs_attention(one: Checked) -> bool:
    return bool(one.exit_code) or _status(one) == "tight"


def _by_cause(report: GateReport) -> list[list[Checked]]:
    """In a long report, launches whose causes differ only in their figures are one group."""
    groups: dict[object, list[Checked]] = {}
    for index, one in enumerate(filter(_needs_attention, report.launches)):
        cause = _status(one), re.sub(r"(?<![\w./-])\d[\d,.]*", "", _message(one))
        groups.setdefault(cause if len(report.launches) > LONG_REPORT else index, []).append(one)
    return list(groups.values())


def _others(group: list[Checked]) -> list[str]:
    if not group[1:]:
        return []
    places = list(dict.fromkeys(f"{one.file}:{one.line}" for one in group[1:]))
    more = f" and {len(places) - 3:,} more places" if places[3:] else ""
    return [f"{len(group) - 1:,} more with this cause, at {', '.join(places[:3])}{more}."]


def _rows(report: GateReport) -> list[tuple[str, ...]]:
    """In a long report, one for each line and verdict, with the least that any of them holds."""
    if len(report.launches) <= LONG_REPORT:
        return [_row(one) for one in report.launches]
    groups: dict[tuple[str, ...], list[Checked]] = {}
    for one in report.launches:
        groups.setdefault(_row(one)[:3], []).append(one)
    rows = []
    for group in groups.values():
        *start, label = _row(min(group, key=_concurrency))
        rows.append((*start, f"{len(group):,} launches" if group[1:] else label))
    return rows


def _concurrency(one: Checked) -> float:
    cache = one.result and one.result.kv_cache
    return cache.max_concurrency if cache else 0


def _totals(report: GateReport) -> str:
    counts = Counter(map(_tally, report.launches))
    launches = "1 launch" if len(report.launches) == 1 else f"{len(report.launches):,} launches"
    return (
        f"{'The gate fails' if report.exit_code else 'The gate passes'}. {launches}: "
        f"{', '.join(f'{n:,} {status}' for status, n in counts.items())}."
    )


def _row(one: Checked) -> tuple[str, ...]:
    cache = one.result and one.result.kv_cache
    concurrency = f"{cache.max_concurrency:.1f}x" if cache else ""
    return (
        _status(one),
        f"{one.file}:{one.line}",
        engine_text(one.result) if one.result else "",
        concurrency,
        _label(one),
    )


_HEADER = ("Verdict", "Where", "Engine", "Holds", "Launch")


def table_lines(report: GateReport, width: int) -> Iterator[Text]:
    yield from table(_HEADER, _rows(report), right=(3,))
    for group in _by_cause(report):
        one = group[0]
        yield Text()
        yield plain(f"{one.file}:{one.line}: {_label(one)}", "bold")
        yield from wrapped(_status(one).capitalize(), _message(one), width)
        yield from fix_lines(one.result.fixes if one.result else [], width, verbose=True)
        for advice in one.result.advice if one.result else ():
            yield from wrapped("Advice", advice, width)
        for others in _others(group):
            yield from wrapped("Also", others, width)
    yield Text()
    yield from note_lines(_notes(report), width)
    yield plain(_totals(report), "bold")


def _document(one: Checked) -> dict[str, Any]:
    where = {
        "file": one.file,
        "line": one.line,
        "name": one.name,
        "expect": one.expect,
        "passed": not one.exit_code,
    }
    return where | (vars(one.result) if one.result else {"error": one.error})


def _markdown_text(text: str) -> str:
    """Entities, since a backslash does not stop GitHub from linking a URL or a mention."""
    return re.sub(
        r"[\\`*_\[\]<>|&~#!$@]|:(?=//)",
        lambda match: f"&#{ord(match[0])};",
        escape_control_characters(text),
    )


def _markdown(report: GateReport) -> Iterator[str]:
    yield f"### vramfit\n\n{_totals(report)}\n"
    yield f"| {' | '.join(_HEADER)} |\n|---|---|---|--:|---|"
    for row in _rows(report):
        yield f"| {' | '.join(map(_markdown_text, row))} |"
    for group in _by_cause(report):
        one = group[0]
        yield "\n#### " + _markdown_text(f"{one.file}:{one.line}: {_label(one)}")
        yield f"\n{_status(one).capitalize()}: {_markdown_text(_message(one))}"
        for fix in one.result.fixes if one.result else ():
            yield f"\nA fix, which costs {_markdown_text(fix.cost)}:\n"
            # An indented block has no fence to close.
            yield f"    {escape_control_characters(fix.command)}"
        for text in (*(one.result.advice if one.result else ()), *_others(group)):
            yield f"\n{_markdown_text(text)}"
    for note in _notes(report):
        yield f"\nNote: {_markdown_text(note)}"


def _job_summary(report: GateReport) -> Iterator[str]:
    size_bytes = 0
    for part in _markdown(report):
        size_bytes += len(part.encode(errors="replace")) + 1
        if size_bytes > MAX_SUMMARY_BYTES:
            yield "\nThe rest is left out. `--format json` has every launch."
            return
        yield part


def _junit(report: GateReport) -> Iterator[str]:
    errors = len([one for one in report.launches if one.error])
    failures = len([one for one in report.launches if one.exit_code and not one.error])
    counts = {"tests": str(len(report.launches)), "failures": str(failures), "errors": str(errors)}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="vramfit")
    for one in report.launches:
        file, name = (
            escape_control_characters(one.file),
            escape_control_characters(f"{_label(one)} (line {one.line})".strip()),
        )
        case = ElementTree.SubElement(
            suite, "testcase", name=name, classname=file, file=file, line=str(one.line)
        )
        if one.exit_code:
            problem = ElementTree.SubElement(
                case,
                "error" if one.error else "failure",
                type=_status(one),
                message=escape_control_characters(_message(one)),
            )
            problem.text = "\n".join(map(escape_control_characters, _details(one)))
        elif one.result and one.result.notes:
            ElementTree.SubElement(case, "system-out").text = "\n".join(
                map(escape_control_characters, _details(one))
            )
    ElementTree.indent(root)
    yield ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode()


def _annotations(report: GateReport) -> Iterator[str]:
    def escaped(text: str, special: str = "%") -> str:
        return re.sub(
            f"[{special}]", lambda match: f"%{ord(match[0]):02X}", escape_control_characters(text)
        )

    by_level: dict[str, list[list[Checked]]] = {}
    for group in _by_cause(report):
        is_warning = group[0].exit_code in (0, EXIT_CODES["tight"])
        by_level.setdefault("warning" if is_warning else "error", []).append(group)
    for level, groups in by_level.items():
        shown = groups if len(groups) <= MAX_ANNOTATIONS else groups[: MAX_ANNOTATIONS - 1]
        for group in shown:
            one = group[0]
            title = escaped(f"vramfit {_status(one)}: {_label(one)}", "%:,")
            where = f"file={escaped(one.file, '%:,')},line={one.line}"
            lines = map(escaped, [*_details(one), *_others(group)])
            yield f"::{level} {where},title={title}::{'%0A'.join(lines)}"
        if rest := groups[len(shown) :]:
            lines = map(escaped, (f"{x.file}:{x.line}: {_message(x)}" for x, *_ in rest[:20]))
            count = sum(map(len, rest))
            yield f"::{level} title=vramfit%3A {count} more launches::{'%0A'.join(lines)}"
    if notes := _notes(report):
        yield f"::notice title=vramfit notes::{'%0A'.join(map(escaped, notes))}"
    yield _totals(report)


FORMATS: dict[str, Callable[[GateReport], str]] = {
    "json": lambda report: json_text({"launches": [_document(one) for one in report.launches]}),
    "jsonl": lambda report: "\n".join(json_line(_document(one)) for one in report.launches),
    "markdown": lambda report: "\n".join(_job_summary(report)),
    "junit": lambda report: "\n".join(_junit(report)),
    "github": lambda report: "\n".join(_annotations(report)),
}
