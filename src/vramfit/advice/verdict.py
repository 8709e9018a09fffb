"""A case's verdict, before any fixes. The good end decides `fails`, and the bad end `fits`."""

from dataclasses import replace

from msgspec import structs

from vramfit.engines.case import Case
from vramfit.engines.outcome import Outcome, Refusal, Startup, Unmodelled
from vramfit.engines.seam import Engine
from vramfit.hardware.gpu import Cards
from vramfit.memory.ranges import BAD, BEST, GOOD, Scenario
from vramfit.result import Answer, Problem, Verdict, releases
from vramfit.wording import listed


def notes_of(engine: Engine, case: Case, startup: Startup | None) -> list[str]:
    notes = [*case.notes, *case.cards.notes, *case.model.notes]
    if case.draft:
        notes += case.draft.notes
    limit, gpus = case.cards.limit, case.launch.parallelism.gpus
    if startup and limit is not None and gpus > limit:
        notes.append(f"The launch's other {gpus - limit} GPUs are taken to be like these {limit}.")
    if case.assumed_scheme:
        notes.append(
            f"Assumption: the linear layers are sized as {case.assumed_scheme.precision.label}, "
            "not as this checkpoint stores them."
        )
    return notes + engine.notes(case, startup)


def _bare(engine: Engine, case: Case, answer: Answer, problem: Problem) -> Verdict:
    return Verdict(
        verdict=answer,
        starts=False if answer == "fails" else None,
        problem=problem,
        model=case.model.name,
        **releases(engine.name, case.launch.version),
        notes=notes_of(engine, case, None),
    )


def _problem(engine: Engine, startup: Startup, scenario: Scenario) -> Problem:
    run, message = startup.run(scenario), engine.cause(startup, scenario)
    if scenario is not BEST:
        message = f"At the bad end of the ranges, {message[0].lower()}{message[1:]}"
    if run.dies_under_load:
        return Problem("serving", run.rank, message)
    return Problem(run.phase or "kv_cache", run.rank, message)


def _on_likeliest_cards(engine: Engine, case: Case) -> tuple[Verdict, Outcome]:
    outcome: Outcome = engine.start(case)
    if isinstance(outcome, Refusal):
        return _bare(engine, case, "fails", Problem("config", 0, str(outcome))), outcome
    if isinstance(outcome, Unmodelled):
        problem = Problem(None, 0, f"vramfit does not model {listed(outcome.parts)}.")
        return _bare(engine, case, "unknown", problem), outcome
    failing = [scenario for scenario in (BEST, BAD, GOOD) if not outcome.run(scenario).passes]
    answer: Answer = "tight"
    if not failing:
        answer = "fits"
    elif len(failing) == len(Scenario):
        answer = "fails"
    verdict = Verdict(
        verdict=answer,
        starts=outcome.run(BEST).phase is None,
        problem=_problem(engine, outcome, failing[0]) if failing else None,
        model=case.model.name,
        **releases(engine.name, case.launch.version),
        settings=engine.settings(outcome),
        kv_cache=outcome.kv_cache(),
        capacity=outcome.capacity(BEST),
        ranks=engine.ranks(outcome),
        notes=notes_of(engine, case, outcome),
    )
    return verdict, outcome


def alternatives(case: Case) -> list[Case]:
    """The case on each other set of cards that its ranks may get."""
    ranks = case.launch.parallelism.gpus
    distinct = {gpus[:ranks]: gpus for gpus in case.cards.alternatives}
    distinct.pop(case.cards.gpus[:ranks], None)
    return [
        structs.replace(case, cards=Cards(gpus, case.cards.limit)) for gpus in distinct.values()
    ]


def judge(engine: Engine, case: Case) -> tuple[Verdict, Outcome]:
    """The verdict, and what it was drawn from. It must hold on whichever cards the launch gets."""
    verdict, outcome = _on_likeliest_cards(engine, case)
    for other_case in alternatives(case) if verdict.verdict in ("fits", "fails") else ():
        other, _ = _on_likeliest_cards(engine, other_case)
        if other.verdict == verdict.verdict:
            continue
        if verdict.problem:
            problem = replace(
                verdict.problem,
                message=f"{verdict.problem.message} {case.cards.doubt}, it may start.",
            )
        else:
            assert other.problem
            problem = replace(other.problem, message=f"{case.cards.doubt}: {other.problem.message}")
        return replace(verdict, verdict="tight", problem=problem), outcome
    return verdict, outcome
