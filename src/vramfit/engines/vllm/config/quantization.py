"""Quantization at load, and what a scheme asks of the card."""

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.releases import Release
from vramfit.engines.vllm.tables import Spans, setting
from vramfit.hardware.gpu import Gpu
from vramfit.model import dtypes
from vramfit.model.dtypes import Dtype, Feature, Scheme
from vramfit.model.record import Model

AT_LOAD = {
    "fp8": dtypes.FP8_SCHEME,
    "fp8_per_tensor": dtypes.FP8_SCHEME,
    "fp8_per_channel": dtypes.FP8_SCHEME,
    "fp8_per_block": dtypes.FP8_SCHEME,
    "mxfp8": dtypes.MXFP8_SCHEME,
    "bitsandbytes": dtypes.NF4_SCHEME,
}
# What `--quantization` may name for each method of a checkpoint. The others override any name.
_NAMES = {
    "awq": ("awq", "awq_marlin", "auto_awq", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"),
    "fp8": ("fp8", "deepseek_v4_fp8"),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "compressed-tensors": ("compressed-tensors",),
    "bitsandbytes": ("bitsandbytes",),
}
_STORED_ONLY = ("awq", "gptq", "auto_", "compressed-tensors", "modelopt", "moe_wna16")


def quantization_names() -> dict[str, Spans]:
    row = setting("--quantization")
    return row.choices if row else {}


def is_modelled(case: Case) -> bool:
    """Of `--quantization`."""
    asked, stored = case.launch.quantization, case.model.quant_method
    if stored:  # these two quantize a stored scheme anew
        return asked != "humming" and (asked, stored) != ("mxfp4", "modelopt")
    return asked in (None, *AT_LOAD)


def requantization(case: Case) -> Scheme | None:
    """The scheme that the linear layers get in place of the checkpoint's own.

    Mirrors config.model:_verify_quantization.
    """
    if case.assumed_scheme:
        return case.assumed_scheme
    asked, stored = case.launch.quantization, case.model.quant_method
    if not asked or asked == "humming":
        return None
    if stored in _NAMES and asked not in _NAMES[stored]:
        message = f"--quantization {asked} does not match the checkpoint's {stored}."
        raise Refusal(Topic.QUANTIZATION, message)
    if not stored and not case.launch.release.is_in(quantization_names().get(asked, "")):
        message = f"vLLM {case.launch.version} has no --quantization {asked}."
        raise Refusal(Topic.QUANTIZATION, message)
    if not stored and asked.startswith(_STORED_ONLY):
        message = f"--quantization {asked} needs a checkpoint that is stored that way."
        raise Refusal(Topic.QUANTIZATION, message)
    return None if stored else AT_LOAD.get(asked)


def _unloadable(case: Case, scheme: Scheme, gpu: Gpu) -> str | None:
    """What no quantization config class of this release loads."""
    model, release, bits = case.model, case.launch.release, scheme.precision.bits
    if Feature.ACT_ORDER in model.quant_features and not release.act_order:
        return "groups in activation order"
    if Feature.SPARSE_2_OF_4 in model.quant_features and not release.sparse_2_of_4:
        return "2:4 sparsity"
    has_w4a8_kernel = gpu.is_sm90 and model.quant_method != "modelopt"
    if Feature.FP8_ON_4_BITS in model.quant_features and not has_w4a8_kernel:
        return "4-bit weights with FP8 activations on this card"
    suits_marlin = bits in (4, 8) and not scheme.zero_points
    if model.quant_method == "gptq" and not (suits_marlin or release.plain_gptq):
        return "GPTQ of 2 or 3 bits, or with zero points"
    if model.quant_method == "awq" and bits != 4:
        return f"AWQ of {bits} bits"
    if model.quant_method == "bitsandbytes" and not release.bitsandbytes:
        return "bitsandbytes checkpoints"
    return None


def _minimum_capability(model: Model, scheme: Scheme, release: Release) -> int:
    """Mirrors each quantization config's get_min_capability."""
    method = model.quant_method if scheme == model.scheme else None
    if method == "modelopt_mixed":
        return release.modelopt_mixed_capability
    if method == "modelopt" and scheme.precision == dtypes.FP8:
        return release.modelopt_fp8_capability
    if scheme.precision == dtypes.MXFP8:
        return release.mxfp8_capability
    if scheme.precision == dtypes.MXFP4 or method == "fbgemm_fp8":
        return 80
    if method == "gptq":
        return 60
    if method == "bitsandbytes":
        return 70
    return 75


def check_quantization(case: Case, gpu: Gpu, dtype: Dtype, requantized: Scheme | None) -> None:
    model, release = case.model, case.launch.release
    scheme = requantized or model.scheme
    if not scheme or not scheme.quantized:
        return
    needed, name = _minimum_capability(model, scheme, release), scheme.precision.label
    if gpu.capability < needed:
        raise Refusal(Topic.GPU, f"{name} weights need sm_{needed}, and {gpu.described}.")
    if not requantized and (what := _unloadable(case, scheme, gpu)):
        raise Refusal(Topic.RELEASE, f"vLLM {case.launch.version} does not load {what}.")
    if model.quant_method == "fbgemm_fp8" and not case.launch.allow_deprecated_quantization:
        raise Refusal(Topic.DEPRECATED, "fbgemm_fp8 needs --allow-deprecated-quantization.")
    accepted = [Dtype.BFLOAT16, Dtype.FLOAT16]
    if model.quant_method == "mxfp4" and not requantized:
        accepted = [Dtype.BFLOAT16]
    elif model.quant_method == "compressed-tensors":
        accepted.append(Dtype.FLOAT32)
    if dtype not in accepted:
        raise Refusal(Topic.DTYPE, f"{name} weights cannot run with the dtype {dtype}.")
