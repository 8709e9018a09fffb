"""A GPU as CUDA shows it."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vramfit.units import MIB

_IDLE_BYTES = 64 * MIB  # the driver shows a little in use on a card that nobody holds


class Gpu(Struct, frozen=True):
    name: str
    capability: int  # 10 x major + minor
    multiprocessors: int
    total_bytes: int  # as CUDA reports it: NVML's total less `reserved`
    used_bytes: int = 0
    link: str = "pcie"  # `nvlink` between the cards of a node, or `unified` with the host's memory
    holders: tuple[str, ...] = ()
    total_doubt_bytes: int = 0  # how far an estimated total may be off, either way
    used_doubt_bytes: int = 0

    def shifted(self, luck: int) -> Gpu:
        """With its estimates at their good end for 1, and at their bad end for -1."""
        if not (luck and (self.total_doubt_bytes or self.used_doubt_bytes)):
            return self
        return replace(
            self,
            total_bytes=self.total_bytes + luck * self.total_doubt_bytes,
            used_bytes=self.used_bytes - luck * self.used_doubt_bytes,
        )

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("NVIDIA ").removeprefix("GeForce ")

    @property
    def described(self) -> str:
        return f"the {self.short_name} is sm_{self.capability}"

    @property
    def generation(self) -> int:
        """The major compute capability."""
        return self.capability // 10

    @property
    def is_shared(self) -> bool:
        """With the host, or with another process."""
        return self.link == "unified" or self.used_bytes > _IDLE_BYTES

    @property
    def is_slice(self) -> bool:
        return " MIG " in self.name

    @property
    def is_rack_scale(self) -> bool:
        """Its NVLink spans nodes, through an IMEX channel."""
        return "GB200" in self.name or "GB300" in self.name

    @property
    def is_sm90(self) -> bool:
        """Hopper."""
        return self.capability == 90

    @property
    def is_sm10x(self) -> bool:
        """Data-centre Blackwell. The RTX 50 and RTX PRO cards are sm_12x."""
        return self.generation == 10

    @property
    def is_sm90_or_sm10x(self) -> bool:
        """These two have kernels and libraries of their own."""
        return self.is_sm90 or self.is_sm10x


class Cards(Struct, frozen=True):
    """The GPUs in rank order. Without a `limit` there are as many as a launch needs."""

    gpus: tuple[Gpu, ...]
    limit: int | None = None
    notes: tuple[str, ...] = ()
    alternatives: tuple[tuple[Gpu, ...], ...] = ()  # what the launch may get instead
    doubt: str = ""  # when it does, as the start of a sentence

    @property
    def possible(self) -> tuple[tuple[Gpu, ...], ...]:
        return (self.gpus, *self.alternatives)

    def are_unequal(self, count: int) -> bool:
        """Whether the first so many differ in the room that they have."""
        rooms = [gpu.total_bytes - gpu.used_bytes for gpu in self.gpus[:count]]
        return min(rooms) < 0.95 * max(rooms)

    def of_rank(self, rank: int) -> Gpu:
        return self.gpus[rank % len(self.gpus)]


def possible_cards(
    possible: Iterable[tuple[Gpu, ...]], doubt: str, notes: tuple[str, ...] = ()
) -> Cards:
    """A machine's cards, from the likeliest order on."""
    first, *others = dict.fromkeys(possible)
    return Cards(first, len(first), notes, tuple(others), doubt)


def joined(kinds: Sequence[Cards]) -> Cards:
    """A machine with one card of each of these, in rank order."""
    most = max(len(kind.possible) for kind in kinds)
    possible = [
        tuple(kind.possible[min(choice, len(kind.possible) - 1)][0] for kind in kinds)
        for choice in range(most)
    ]
    doubt = next((kind.doubt for kind in kinds if kind.doubt), "")
    notes = dict.fromkeys(note for kind in kinds for note in kind.notes)
    return possible_cards(possible, doubt, tuple(notes))
