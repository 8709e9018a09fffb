"""How a launch is spread over its ranks."""

from msgspec import Struct

from vramfit.model.record import Experts, Model
from vramfit.units import ceil_div


class Parallelism(Struct, frozen=True):
    """What the flags ask for."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    dcp: int = 1  # decode context parallelism, which reuses the TP ranks
    ep: bool = False
    pcp: int = 1  # prefill context parallelism, which adds ranks

    @property
    def replica_gpus(self) -> int:
        return self.tp * self.pcp * self.pp

    @property
    def gpus(self) -> int:
        return self.replica_gpus * self.dp

    def words(self) -> list[str]:
        sizes = {"TP": self.tp, "PP": self.pp, "DP": self.dp, "DCP": self.dcp}
        words = [f"{name} {size}" for name, size in sizes.items() if size > 1]
        if self.ep:
            words.append("EP")
        return words


class Layout(Struct, frozen=True, cache_hash=True):
    """What that comes to for one model."""

    tp: int
    dp: int  # ranks that share the experts; replicas of a dense model are independent, and 1 here
    dcp: int
    ep: bool
    redundant_experts: int
    stages: tuple[range, ...]

    @property
    def sequence_parallel(self) -> bool:
        """The MoE then splits the tokens among the TP ranks, and replicates shared experts."""
        return self.ep and self.tp > 1 and self.dp > 1

    @property
    def expert_ranks(self) -> int:
        return self.tp * self.dp

    @property
    def last_stage(self) -> int:
        return len(self.stages) - 1

    def local_experts(self, experts: Experts) -> int:
        if self.ep:
            return ceil_div(experts.count + self.redundant_experts, self.expert_ranks)
        return experts.count

    def expert_width(self, experts: Experts) -> int:
        if self.ep:
            return experts.width
        return ceil_div(experts.width, self.expert_ranks)

    def kv_heads(self, total: int) -> int:
        return max(total // self.tp, 1)


def context_ways(model: Model, tp: int) -> int:
    """The most decode context parallelism that would shrink each rank's cache."""
    if not model.attentions or any(attention.window for attention in model.attentions):
        return 1
    if model.attentions[0].kv_rank:
        return tp
    return max(tp // model.attentions[0].kv_heads, 1)
