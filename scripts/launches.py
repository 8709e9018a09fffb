"""The launches under fixtures/ whose outcome is known, as cases for the budget."""

import json
from functools import cache
from pathlib import Path

from vramfit.advice.verdict import judge
from vramfit.discovery.place import Place
from vramfit.engines.vllm.calibration import Calibration
from vramfit.engines.vllm.engine import Vllm
from vramfit.engines.vllm.flags.record import Case
from vramfit.library import Library
from vramfit.request import Options, find_cards, make_case
from vramfit.result import Verdict

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODELS = FIXTURES / "models"
REAL = ("founding", "measured", "reported")
_LIBRARY = Library(Place((MODELS,)))


@cache
def load(*names: str) -> list[dict]:
    paths = (FIXTURES / "launches" / f"{name}.jsonl" for name in names)
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def options_of(launch: dict) -> Options:
    sizes = {
        option: f"{launch[field]}GiB"
        for option, field in (("gpu_total", "cuda_total_gib"), ("gpu_used", "others_use_gib"))
        if field in launch
    }
    return Options(vllm=launch["vllm"], gpu=launch["gpu"], **sizes)


def case_of(launch: dict, *more_args: str, **more_env: str) -> Case:
    options = options_of(launch)
    words = [launch["model"], *launch["args"], *more_args]
    engine = Vllm()
    invocation = engine.invocation(words, launch.get("env", {}) | more_env)
    parsed = engine.parse(invocation, engine.release(options.vllm))
    return make_case(parsed, find_cards(options, parsed, {}), options, _LIBRARY)


def verdict_of(launch: dict, calibration: Calibration | None = None) -> Verdict:
    return judge(Vllm(calibration), case_of(launch))[0]


def judges_pool(launch: dict) -> bool:
    """Whether the logged pool is that of a whole first launch with these flags."""
    complete = launch["args_complete"] and launch.get("compile_cache") != "warm"
    return complete and "kv_available_gib" in launch["observed"]


def source_of(launch: dict) -> str:
    """Launches of one source share a machine and a harness, so they are left out together."""
    source = launch["source"]
    if "://" not in source:  # an unnamed source is told by its card
        return "measured" if source == "measured" else f"{source}: {launch['gpu']}"
    host, *path = source.partition("://")[2].split("/")
    if path[2:3] == ["issues"]:  # each has its own reporter
        return "/".join(path[:4])
    return "/".join([host, *path[:2]])
