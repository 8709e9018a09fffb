"""A checkpoint's quantization config: which scheme each module is stored in."""

import fnmatch
import re
from collections.abc import Iterable
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from vramfit.checkpoint.record import Json
from vramfit.errors import ModelError
from vramfit.model.config import Config
from vramfit.model.dtypes import (
    FP8,
    FP8_SCHEME,
    INT4,
    INT8,
    MXFP4_SCHEME,
    MXFP8_SCHEME,
    NF4_SCHEME,
    NVFP4_SCHEME,
    Feature,
    Scheme,
    integer,
)

_MODELOPT_ALGORITHMS = {
    "NVFP4": NVFP4_SCHEME,
    "MXFP4": MXFP4_SCHEME,
    "MXFP8": MXFP8_SCHEME,
    "FP8_PB": Scheme(FP8, 128, 128),
    "FP8": FP8_SCHEME,
}
_MODELOPT_FEATURES = {
    "W4A8_NVFP4_FP8": Feature.FP8_ON_4_BITS,
    "W4A8_MXFP4_FP8": Feature.FP8_ON_4_BITS,
    "W4A16_NVFP4": Feature.WEIGHT_ONLY_NVFP4,
}
# The same module is written with any of these in front, depending on who saved the list.
_ROOT = re.compile(r"^((model|language_model|backbone|llm|transformer|thinker)\.)+")
_ROOTS = ("", "model.", "language_model.model.", "model.language_model.", "backbone.")


def _bare(name: str) -> str:
    return _ROOT.sub("", name)


class Names:
    """Module names, parents, globs and `re:` expressions, as quantizers list them."""

    def __init__(self, patterns: Iterable[object]) -> None:
        self._exact: set[str] = set()
        prefixes, expressions = [], []
        for pattern in map(str, patterns):
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in (bare := _bare(pattern))[:-1]:
                expressions += [fnmatch.translate(bare), fnmatch.translate(f"{bare}.*")]
            elif bare.endswith("*"):
                prefixes.append(bare[:-1])
            else:
                self._exact.add(bare)
        self._prefixes = tuple(prefixes)
        try:
            self._expressions = [re.compile(expression) for expression in expressions]
        except (re.error, RecursionError, OverflowError) as error:
            raise ModelError(
                f"The quantization config has a bad regular expression: {error}."
            ) from None

    def __contains__(self, module: str) -> bool:
        if module.startswith(self._prefixes):
            return True
        if self._exact:
            parts = module.split(".")
            parents = accumulate(parts, "{}.{}".format)
            # A draft's `mtp.layers.0.x` must not pass for the target's `layers.0.x`.
            tail = parts[2:] if parts[0] == "mtp" else parts
            endings = accumulate(reversed(tail), "{1}.{0}".format)
            if not self._exact.isdisjoint((*parts, *parents, *endings)):
                return True
        return any(e.match(root + module) for e in self._expressions for root in _ROOTS)


class Quantization(Struct, frozen=True, kw_only=True):
    method: str | None = None
    default: Scheme | None = None  # for the linear layers that no rule names
    experts: Scheme | None = None  # the default for routed experts, where it differs
    rules: tuple[tuple[Names, Scheme | None], ...] = ()  # the first that matches decides
    kv_dtype: str | None = None
    features: frozenset[Feature] = frozenset()
    unmodelled: bool = False

    def scheme_of(self, module: str, by_default: bool = True) -> Scheme | None:
        module = _bare(module).replace(".*.", ".0.")
        for names, scheme in self.rules:
            if module in names:
                return scheme
        if not by_default:
            return None
        if self.experts and ".experts." in module:
            return self.experts
        return self.default

    @property
    def main_scheme(self) -> Scheme | None:
        return self.experts or self.default or next((s for _, s in self.rules if s), None)


def _integer(bits: int, config: Config, group_field: str, zero_points: bool) -> Scheme:
    if config.get(group_field) in (None, -1):  # a scale for each row
        return Scheme(integer(bits), zero_points=zero_points)
    return Scheme(integer(bits), config.size(group_field), zero_points=zero_points)


def _block_fp8(config: Config, field: str) -> Scheme:
    if not (block := config.items(field)):
        return FP8_SCHEME
    return Scheme(FP8, config.whole(field, block[-1], 1), config.whole(field, block[0], 1))


def _modelopt_scheme(algorithm: str) -> Scheme | None:
    return next((s for name, s in _MODELOPT_ALGORITHMS.items() if name in algorithm.upper()), None)


def _listed_layers(config: Config) -> list[tuple[Names, Scheme | None]]:
    layers = config.table("quantized_layers")
    by_algorithm: dict[str, list[str]] = {}
    for name in layers.fields:
        by_algorithm.setdefault(layers.table(name).text("quant_algo"), []).append(name)
    return [
        (Names(names), _modelopt_scheme(algorithm)) for algorithm, names in by_algorithm.items()
    ]


def _kv_dtype(config: Config) -> str | None:
    """Mirrors utils.torch_utils:get_kv_cache_quant_algo_string."""
    stated = config.get("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(stated, dict):
        stated = {"8": "fp8", "4": "nvfp4"}.get(str(stated.get("num_bits")))
    return {"fp8": "fp8_e4m3", "nvfp4": "nvfp4"}.get(str(stated).lower())


def _modelopt(config: Config) -> Quantization:
    algorithm, listed = config.text("quant_algo"), _listed_layers(config)
    default, layers = _modelopt_scheme(algorithm), config.table("quantized_layers")
    named = {algorithm, *(layers.table(name).text("quant_algo") for name in layers.fields)}
    return Quantization(
        method="modelopt_mixed" if listed else "modelopt",
        default=default,
        rules=((Names(config.items("exclude_modules", "ignore")), None), *listed),
        kv_dtype=_kv_dtype(config),
        features=frozenset(
            _MODELOPT_FEATURES[name] for name in named if name in _MODELOPT_FEATURES
        ),
        unmodelled=not (default or listed) or any(scheme is None for _, scheme in listed),
    )


def _compressed_tensors(config: Config) -> Quantization:
    rules: list[tuple[Names, Scheme | None]] = [(Names(config.items("ignore")), None)]
    default = None
    groups, features = config.table("config_groups"), set()
    if config.table("sparsity_config").text("sparsity_structure") == "2:4":
        features.add(Feature.SPARSE_2_OF_4)
    for group in map(groups.table, groups.fields):
        if not (weights := group.table("weights")).fields:
            continue
        bits = weights.required("num_bits", high=16)
        if weights.text("type") != "float":
            scheme = _integer(bits, weights, "group_size", weights.get("symmetric") is False)
        elif bits == 4 and weights.get("group_size") == 32:
            scheme = MXFP4_SCHEME
        elif bits == 4:
            scheme = NVFP4_SCHEME
        else:
            scheme = _block_fp8(weights, "block_structure")
        if weights.get("actorder") in ("group", "dynamic", True):
            features.add(Feature.ACT_ORDER)
        if scheme.precision == INT4 and group.table("input_activations").get("type") == "float":
            features.add(Feature.FP8_ON_4_BITS)
        if "Linear" in group.items("targets"):
            default = scheme
        rules.append((Names(group.items("targets")), scheme))
    return Quantization(
        method="compressed-tensors",
        default=default,
        rules=tuple(rules),
        kv_dtype=_kv_dtype(config),
        features=frozenset(features),
        unmodelled=bool(config.table("sparsity_config").text("format").startswith("sparse")),
    )


def _module_rules(config: Config, usual: Scheme) -> list[tuple[Names, Scheme | None]]:
    """GPTQ's `dynamic` and AutoRound's `extra_config` give some modules other bits."""
    patterns: dict[Scheme | None, list[str]] = {}
    for field in ("dynamic", "extra_config"):
        for name in config.table(field).fields:
            own = config.table(field).table(name)
            bits = own.size("bits", default=usual.precision.bits, high=32)
            scheme: Scheme | None = replace(usual, precision=integer(bits))
            if own.get("group_size"):
                scheme = _integer(bits, own, "group_size", usual.zero_points)
            if bits >= 16 or name.startswith("-:"):
                scheme = None
            if field == "dynamic" or "*" in name:
                name = f"re:{name.removeprefix('+:').removeprefix('-:')}"
            patterns.setdefault(scheme, []).append(name)
    return [(Names(names), scheme) for scheme, names in patterns.items()]


def _parse(method: str, config: Config, fp4_experts: bool) -> Quantization:
    if method.startswith("modelopt"):
        return _modelopt(config)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(config)
    skipped = config.items("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
    rules: list[tuple[Names, Scheme | None]] = [(Names(skipped), None)]
    features = set()
    default = experts = None
    if method in ("fp8", "fbgemm_fp8"):
        default = _block_fp8(config, "weight_block_size")
        if fp4_experts or config.get("expert_dtype") == "fp4":
            experts = MXFP4_SCHEME
        rules += _listed_layers(config)
    elif method in ("awq", "gptq", "auto-round"):
        bits = config.size("bits", "w_bit", default=4, high=16)
        zero_points = method == "awq" or config.get("sym") is False
        default = _integer(
            bits, config, "group_size" if config.get("group_size") else "q_group_size", zero_points
        )
        if method == "gptq" and config.get("lm_head") is not True:  # whatever `dynamic` lists
            rules.append((Names(["lm_head"]), None))
        rules += _module_rules(config, default)
        if method == "gptq" and config.get("desc_act") and default.group:
            features.add(Feature.ACT_ORDER)
        if config.get("lm_head") is True:
            rules.append((Names(["lm_head"]), default))
    elif method == "mxfp8":
        default = MXFP8_SCHEME
    elif method == "mxfp4":
        experts = MXFP4_SCHEME
    elif method == "bitsandbytes":
        default = NF4_SCHEME if config.get("load_in_4bit") else Scheme(INT8)
    return Quantization(
        method=method,
        default=default,
        experts=experts,
        rules=tuple(rules),
        features=frozenset(features),
        unmodelled=not (default or experts),
    )


def read_quantization(top: Config, text: Config, files: dict[str, Json]) -> Quantization:
    config = top.table("quantization_config", "compression_config")
    if not config.fields:
        config = text.table("quantization_config")
    method = config.text("quant_method").lower()
    if top.table("quantization").get("bits") and not method:
        raise ModelError(
            f"{top.where} describes an MLX checkpoint, which no CUDA engine loads.",
            "Give the original repository.",
        )
    modelopt = top.beside(files, "hf_quant_config.json").table("quantization")
    if config.get("quantization"):
        config, method = config.table("quantization"), "modelopt"
    elif not method and config.get("quant_algo"):
        method = "modelopt"
    elif not method and modelopt.get("quant_algo"):
        config, method = modelopt, "modelopt"
    elif not method:
        for name, implied in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
            if name in files:
                config = top.beside(files, name)
                method = config.text("quant_method") or implied
    if not method:
        return Quantization()
    return _parse(method, config, fp4_experts=text.get("expert_dtype") == "fp4")
