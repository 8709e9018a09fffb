"""The MoE kernel, where the choice changes memory. Mirrors layers.fused_moe.oracle."""

from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.config.draft import Draft
from vramfit.engines.vllm.flags.record import Case, Launch
from vramfit.engines.vllm.releases import Release
from vramfit.hardware.gpu import Gpu
from vramfit.model.dtypes import FP8, INT4, INT8, MXFP4, NVFP4, Feature, Precision, Scheme
from vramfit.model.record import Model


class Kernel(StrEnum):
    TRITON = auto()
    MXFP4_TRITON = auto()
    MARLIN = auto()
    DEEP_GEMM = auto()
    MEGA = auto()  # DeepGEMM with the all-to-all fused in
    CUTLASS = auto()
    FLASHINFER = auto()
    TRTLLM = auto()


class Named(NamedTuple):
    """What `--moe-backend` can name. Mirrors each oracle's map of backends."""

    kernel: Kernel
    takes: tuple[str, ...]  # families of precision
    capabilities: range = range(130)


_QUANTIZED = ("fp8", "mxfp8", "nvfp4", "mxfp4", "integer")
_SM10X, _SM12X = range(100, 110), range(120, 130)
NAMED = {
    "triton": Named(Kernel.TRITON, ("plain", "fp8", "mxfp8", "mxfp4", "integer")),
    "marlin": Named(Kernel.MARLIN, _QUANTIZED, range(75, 130)),
    "humming": Named(Kernel.MARLIN, _QUANTIZED, range(75, 130)),
    "cutlass": Named(Kernel.CUTLASS, ("fp8", "nvfp4", "mxfp4"), range(90, 130)),
    "deep_gemm": Named(Kernel.DEEP_GEMM, ("fp8", "mxfp8", "mxfp4"), range(90, 130)),
    "deep_gemm_mega_moe": Named(Kernel.MEGA, ("mxfp4", "nvfp4"), _SM10X),
    "flashinfer_trtllm": Named(Kernel.TRTLLM, ("plain", *_QUANTIZED), _SM10X),
    "flashinfer_cutlass": Named(
        Kernel.FLASHINFER, ("plain", "fp8", "nvfp4", "mxfp4"), range(90, 130)
    ),
    "flashinfer_cutedsl": Named(Kernel.FLASHINFER, ("nvfp4", "mxfp8"), _SM10X),
    "flashinfer_b12x": Named(Kernel.FLASHINFER, ("nvfp4",), _SM12X),
    "b12x": Named(Kernel.FLASHINFER, ("nvfp4", "mxfp4"), _SM12X),
}


class Moe(Struct, frozen=True):
    """One model's experts. Without any, `kernel` is None."""

    release: Release
    kernel: Kernel | None = None
    precision: Precision | None = None
    pads_to_blocks: bool = False

    def multiples(self, precision: Precision | None) -> tuple[int, int]:
        if self.pads_to_blocks:
            return 128, 1
        if precision == MXFP4:
            return self._mxfp4_multiples()
        if self.kernel is Kernel.MARLIN and self.release.marlin_pads and precision in (NVFP4, FP8):
            return 64, 1
        if self.kernel in (Kernel.TRTLLM, Kernel.FLASHINFER) and precision:
            return 16, 1
        if self.kernel is Kernel.TRTLLM:
            return 128, 1
        if self.kernel is Kernel.FLASHINFER:
            return 32, 1
        return 1, 1

    def _mxfp4_multiples(self) -> tuple[int, int]:
        if self.kernel is Kernel.MARLIN:
            return 128, 256
        if self.kernel is Kernel.TRTLLM:
            return self.release.trtllm_mxfp4_multiple, 256
        if self.kernel is Kernel.MXFP4_TRITON:
            return 64, self.release.triton_mxfp4_hidden_multiple
        return 128, 128

    @property
    def keeps_float32_bias(self) -> bool:
        return self.kernel is Kernel.MXFP4_TRITON

    @property
    def repacks_plain_weights(self) -> bool:
        return self.kernel is Kernel.TRTLLM

    @property
    def repacks(self) -> bool:
        return self.kernel in (Kernel.MARLIN, Kernel.TRTLLM, Kernel.FLASHINFER)


def named_moe_backends(launch: Launch) -> tuple[str, str]:
    """The target's, and the draft's."""
    target = launch.moe_backend or launch.kernel_config.moe_backend or "auto"
    return target, (launch.draft and launch.draft.moe_backend) or target


def _suits_scheme(kernel: Kernel, model: Model, gpu: Gpu, precision: Precision | None) -> bool:
    if precision == NVFP4 and Feature.WEIGHT_ONLY_NVFP4 in model.quant_features:
        return kernel is Kernel.MARLIN
    if precision == FP8 and kernel is Kernel.TRITON:
        return gpu.capability >= 89
    if precision == FP8 and kernel is Kernel.CUTLASS:
        return model.quant_method != "fp8"
    if precision == INT4 and kernel is Kernel.TRTLLM:
        return model.quant_method == "compressed-tensors"
    return True


def _splits_blocks(launch: Launch, model: Model) -> bool:
    """Whether a rank's share of an FP8 expert ends inside a block of scales."""
    if launch.enable_expert_parallel or not (model.experts and model.scheme):
        return False
    ranks = launch.tensor_parallel_size * launch.data_parallel_size
    return model.experts.width // ranks % model.scheme.block_rows != 0


def _named_kernel(name: str, model: Model, gpu: Gpu, precision: Precision | None) -> Kernel:
    named, family = NAMED[name], "plain"
    if precision:
        family = "integer" if precision.is_integer else precision.name
    if family not in named.takes or not _suits_scheme(named.kernel, model, gpu, precision):
        label = precision.label if precision else "16-bit"
        raise Refusal(Topic.MOE_BACKEND, f"The MoE backend {name} takes no {label} experts here.")
    if gpu.capability not in named.capabilities:
        raise Refusal(Topic.MOE_BACKEND, f"The MoE backend {name} cannot run: {gpu.described}.")
    if named.kernel is Kernel.TRITON and precision == MXFP4:
        return Kernel.MXFP4_TRITON
    return named.kernel


def _kernel_by_variable(launch: Launch, gpu: Gpu, precision: Precision | None) -> Kernel | None:
    """Early releases choose by variables."""
    env = launch.env
    if precision and (env.test_force_fp8_marlin or (precision == MXFP4 and env.mxfp4_use_marlin)):
        return Kernel.MARLIN
    wants_flashinfer = {
        None: env.use_flashinfer_moe_fp16,
        FP8: env.use_flashinfer_moe_fp8,
        NVFP4: env.use_flashinfer_moe_fp4,
        INT4: env.use_flashinfer_moe_int4,
    }.get(precision)
    if wants_flashinfer is None:
        return None
    if precision == INT4:
        return Kernel.TRTLLM if wants_flashinfer and gpu.is_sm10x else None
    if not wants_flashinfer:
        lacks_fp8 = precision == FP8 and gpu.capability < 89
        return Kernel.MARLIN if precision == NVFP4 or lacks_fp8 else Kernel.TRITON
    if gpu.is_sm10x and env.flashinfer_moe_backend == "latency":
        return Kernel.TRTLLM
    return Kernel.FLASHINFER if gpu.capability >= 90 else None


def _usual_kernel(launch: Launch, model: Model, gpu: Gpu, precision: Precision | None) -> Kernel:
    if precision == INT8 or (precision == FP8 and _splits_blocks(launch, model)):
        return Kernel.TRITON
    if precision and precision.is_integer:
        return Kernel.MARLIN
    if gpu.is_sm10x:
        return Kernel.TRTLLM
    if precision == MXFP4:
        is_gpt_oss_format = model.quant_method == "mxfp4"
        return Kernel.MXFP4_TRITON if gpu.is_sm90 and is_gpt_oss_format else Kernel.MARLIN
    if precision == NVFP4:
        return Kernel.FLASHINFER if gpu.capability >= 110 else Kernel.MARLIN
    if precision and gpu.capability < 89:
        return Kernel.MARLIN
    if precision:
        in_blocks = model.scheme is not None and model.scheme.block_rows > 1
        prefers_flashinfer = in_blocks and launch.enable_expert_parallel
    else:
        prefers_flashinfer = launch.release.flashinfer_moe_on_hopper
    return Kernel.FLASHINFER if gpu.is_sm90 and prefers_flashinfer else Kernel.TRITON


def _moe(launch: Launch, model: Model, gpu: Gpu, precision: Precision | None, named: str) -> Moe:
    is_passed_over = not precision and named in launch.release.quantized_only_backends
    if named in NAMED and not is_passed_over:
        kernel = _named_kernel(named, model, gpu, precision)
        pads = precision == FP8 and kernel is not Kernel.TRITON and _splits_blocks(launch, model)
        return Moe(launch.release, kernel, precision, pads_to_blocks=pads)
    chosen = _kernel_by_variable(launch, gpu, precision)
    return Moe(launch.release, chosen or _usual_kernel(launch, model, gpu, precision), precision)


def target_moe(case: Case, gpu: Gpu, requantized: Scheme | None) -> Moe:
    stored = case.model.expert_precisions
    if "target" not in stored:
        return Moe(case.launch.release)
    precision = requantized.quantized if requantized else stored["target"]
    return _moe(case.launch, case.model, gpu, precision, named_moe_backends(case.launch)[0])


def draft_moe(case: Case, gpu: Gpu, requantized: Scheme | None, draft: Draft) -> Moe:
    launch = case.launch
    _, named = named_moe_backends(launch)
    if case.draft and "target" in case.draft.expert_precisions:
        return _moe(launch, case.draft, gpu, case.draft.expert_precisions["target"], named)
    if not case.draft and draft.layers and "mtp" in case.model.expert_precisions:
        precision = requantized.quantized if requantized else case.model.expert_precisions["mtp"]
        return _moe(launch, case.model, gpu, precision, named)
    return Moe(launch.release)
