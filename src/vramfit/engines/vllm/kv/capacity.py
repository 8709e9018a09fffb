"""How many requests a whole server runs at once."""

from msgspec.structs import replace

from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.kv.cache import Cache
from vramfit.result import Capacity
from vramfit.units import ceil_div


def engine_count(plan: Plan) -> int:
    """With --data-parallel-rank, the other engines are servers of their own."""
    if plan.launch.data_parallel_rank is not None:
        return 1
    return plan.launch.data_parallel_size


def _decoding_requests(plan: Plan, cache: Cache, blocks: int, length: int) -> float:
    """The worst case gives every request a whole batch of new tokens, and a state's copies. Only
    the requests in that batch hold those."""
    steady = cache
    if cache.options.state_mode == "align":
        steady = replace(cache, options=replace(cache.options, checkpoints=False))
    request_blocks = steady.request_blocks(length, 1 + plan.draft.tokens)
    batch_blocks = sum(
        table.groups * ceil_div(plan.batch.in_flight_tokens, table.block)
        for table in cache.tables
        if table.window
    )
    return (blocks - batch_blocks) / request_blocks


def capacity_of(plan: Plan, cache: Cache, blocks: int, length: int) -> Capacity:
    """For `blocks` on each engine, and a context of `length`."""
    engines, batch = engine_count(plan), plan.batch
    request_len = min(plan.case.needs.request_tokens or length, length)
    if not cache.tables:
        return Capacity(
            engines, request_len, engines * batch.seqs, engines * batch.seqs, None, True
        )
    held = cache.concurrency(blocks, request_len, batch.in_flight_tokens)
    decoding = max(held, _decoding_requests(plan, cache, blocks, request_len))
    longest_held = cache.concurrency(blocks, length, batch.in_flight_tokens)
    return Capacity(
        engines=engines,
        request_len=request_len,
        requests=round(engines * min(held, batch.seqs), 4),
        decoding_requests=round(engines * min(decoding, batch.seqs), 4),
        tokens=engines * int(min(longest_held, batch.seqs) * length),
        capped_by_max_num_seqs=held > batch.seqs,
    )
