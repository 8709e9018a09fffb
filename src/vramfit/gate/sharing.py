"""Servers that share a card: what each holds, and shares with which they all start."""

import dataclasses
from collections.abc import Sequence

from msgspec import Struct

from vramfit.advice.fixes import fix_of
from vramfit.advice.probe import Prober
from vramfit.advice.share import least_utilization
from vramfit.advice.verdict import judge
from vramfit.discovery.command import Command
from vramfit.engines.case import Case
from vramfit.engines.registry import engine_named
from vramfit.gate.verdicts import Answer, beside_others, devices_of
from vramfit.result import Fix, Verdict


class Server(Struct, frozen=True, eq=False):
    found: Command
    answer: Answer | None  # None after an error

    @property
    def devices(self) -> Sequence[str]:
        case = self.answer and self.answer.case
        gpus = case.launch.parallelism.gpus if case else self.found.claim.per_node or 1
        return devices_of(self.found, gpus)


def _bytes_by_rank(verdict: Verdict) -> dict[int, int]:
    """At the peak of its last phase, which the allocator keeps."""
    return {
        index: rank.phases[-1].peak_bytes - rank.gpu.used_bytes
        for rank in verdict.ranks
        for index in rank.ranks
    }


def held_before(found: Command, earlier: Sequence[Server]) -> dict[str, int | None]:
    """The bytes on each card when this launch starts, and None where they are unknown."""
    held: dict[str, int | None] = {}
    for server in earlier:
        verdict = server.answer and server.answer.verdict
        if server.found.site not in found.beside or (verdict and verdict.starts is False):
            continue
        if found.claim.count_gap or server.found.claim.count_gap:
            continue  # a script that works out a card's id does so to keep its servers apart
        by_rank = _bytes_by_rank(verdict) if verdict else {}
        for rank, device in enumerate(server.devices):
            before = held.get(device, 0)
            held[device] = None if before is None or rank not in by_rank else before + by_rank[rank]
    return held


def _neighbours(server: Server, servers: Sequence[Server]) -> list[Server]:
    """With every server that it is linked to by shared cards, in start order."""
    group = [server]
    for member in group:
        for other in servers:
            together = (
                other.found.site in member.found.beside or member.found.site in other.found.beside
            )
            if (
                together
                and not set(other.devices).isdisjoint(member.devices)
                and other not in group
            ):
                group.append(other)
    return [one for one in servers if one in group]


def _fixes_with(
    group: Sequence[Server], cases: Sequence[Case], shares: Sequence[float | None]
) -> list[Fix | None] | None:
    """None unless all start. A server with no share has a cache of fixed size, and keeps it."""
    started: list[Server] = []
    fixes: list[Fix | None] = []
    for server, case, share in zip(group, cases, shares, strict=True):
        prober = Prober(
            engine_named(server.found.engine),
            beside_others(case, server.found, held_before(server.found, started)),
        )
        changes = () if share is None else (prober.levers.share_change(share),)
        if not prober.fits(changes):
            return None
        verdict, _ = judge(prober.engine, prober.changed(changes))
        started.append(Server(server.found, Answer(verdict, case)))
        fixes.append(fix_of(prober, changes) if changes else None)
    return fixes


def _joint_fixes(group: Sequence[Server]) -> list[Fix | None] | None:
    """Each gets the least share that it needs, and an equal part of what is left."""
    cases = [one.answer.case for one in group if one.answer and one.answer.case]
    if len(cases) < len(group):
        return None
    least = [
        least_utilization(engine_named(one.found.engine), case)
        for one, case in zip(group, cases, strict=True)
    ]
    if not any(least):
        return None
    needs_by_card: dict[str, list[float]] = {}
    for server, share in zip(group, least, strict=True):
        for device in server.devices:
            needs_by_card.setdefault(device, []).append(share or 0)
    most_spare = min(int(100 * (1 - sum(needs)) / len(needs)) for needs in needs_by_card.values())
    for spare in range(most_spare, -1, -1):
        shares = [share and round(share + spare / 100, 2) for share in least]
        if fixes := _fixes_with(group, cases, shares):
            return fixes
    return None


def with_joint_fixes(servers: Sequence[Server]) -> dict[int, Verdict]:
    """New verdicts, by index, for the servers that collide and could all start."""
    mended: dict[int, Verdict] = {}
    for index, server in enumerate(servers):
        collides = (
            server.found.beside
            and server.answer
            and server.answer.verdict.verdict in ("fails", "tight")
        )
        if index in mended or not collides or len(group := _neighbours(server, servers)) < 2:
            continue
        if not (fixes := _joint_fixes(group)):
            continue
        changes = [
            f"{' '.join(fix.args)} on line {one.found.line}"
            for one, fix in zip(group, fixes, strict=True)
            if fix
        ]
        listed = ", and ".join(changes)
        advice = f"These {len(group)} servers share a card. They all start with {listed}."
        for one, fix in zip(group, fixes, strict=True):
            assert one.answer
            verdict = one.answer.verdict
            fixed = [fix, *verdict.fixes] if fix else verdict.fixes
            mended[servers.index(one)] = dataclasses.replace(verdict, fixes=fixed, advice=[advice])
    return mended
