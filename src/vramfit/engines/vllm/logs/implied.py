"""The vLLM settings that an accepted launch implies."""

from collections.abc import Callable, Iterator
from functools import partial

from vramfit.engines.vllm.flags.parse import extend_launch, remove_flag
from vramfit.engines.vllm.flags.record import Launch

_LONG_CONTEXT_VARIABLE = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


def list_candidates(launch: Launch) -> Iterator[tuple[str, Callable[[Launch], Launch]]]:
    """Yield edits that either do not change memory use, or add a flag that another one requires."""
    yield "a tool parser", partial(remove_flag, flag="--enable-auto-tool-choice")
    if launch.attention_config.backend:  # the log repeats the backend of a pasted command
        yield "one attention backend", partial(remove_flag, flag="--attention-backend")
    switches = ["--allow-deprecated-quantization"]
    if launch.enable_eplb:
        switches.insert(0, "--enable-expert-parallel")
    for switch in switches:
        yield switch, partial(extend_launch, words=(switch,), env={})
    yield (
        f"{_LONG_CONTEXT_VARIABLE}=1",
        partial(extend_launch, words=(), env={_LONG_CONTEXT_VARIABLE: "1"}),
    )
