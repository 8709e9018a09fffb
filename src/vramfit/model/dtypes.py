"""The types that a model computes in, and those that its weights are stored in."""

from enum import Enum, StrEnum, auto

from msgspec import Struct


class Dtype(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @property
    def size_bytes(self) -> int:
        return 4 if self is Dtype.FLOAT32 else 2

    @property
    def label(self) -> str:
        return {Dtype.FLOAT32: "FP32", Dtype.FLOAT16: "FP16", Dtype.BFLOAT16: "BF16"}[self]


class Precision(Struct, frozen=True):
    """How one stored value is encoded."""

    name: str
    bits: int
    is_integer: bool = False

    @property
    def label(self) -> str:
        return self.name.upper()


def integer(bits: int) -> Precision:
    return Precision(f"int{bits}", bits, is_integer=True)


FP32 = Precision("fp32", 32)
BF16 = Precision("bf16", 16)
FP8 = Precision("fp8", 8)
MXFP8 = Precision("mxfp8", 8)
NVFP4 = Precision("nvfp4", 4)
MXFP4 = Precision("mxfp4", 4)
NF4 = Precision("nf4", 4, is_integer=True)  # an index into a table of sixteen values
INT4 = integer(4)
INT8 = integer(8)


class Feature(Enum):
    """What a quantization config asks for beyond its schemes, and only some kernels have."""

    ACT_ORDER = auto()
    SPARSE_2_OF_4 = auto()
    FP8_ON_4_BITS = auto()
    WEIGHT_ONLY_NVFP4 = auto()


class Scheme(Struct, frozen=True):
    """A precision, with the layout of its scales."""

    precision: Precision
    group: int = 0  # input columns to a scale; 0 for a scale a row or a tensor
    block_rows: int = 1
    zero_points: bool = False

    @property
    def quantized(self) -> Precision | None:
        """None where the weights take the model's dtype."""
        return None if self.precision == BF16 else self.precision


FP8_SCHEME = Scheme(FP8)
MXFP8_SCHEME = Scheme(MXFP8, 32)
NVFP4_SCHEME = Scheme(NVFP4, 16)
MXFP4_SCHEME = Scheme(MXFP4, 32)
NF4_SCHEME = Scheme(NF4, 64)
# What `--assume-quantization` can name.
ASSUMED_SCHEMES = {
    "nvfp4": NVFP4_SCHEME,
    "int4": Scheme(INT4, 128),
    "fp8": FP8_SCHEME,
    "bf16": Scheme(BF16),
}
