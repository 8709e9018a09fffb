"""The variables and JSON keys that are safe to print, whichever engine reads them."""

import re

from vramfit.redaction.value_types import ValueType

LIBRARY_PREFIXES = ("VLLM_", "SGL", "NCCL_", "HF_", "CUDA_", "PYTORCH_", "TORCH_", "UCX_")

_TYPES_BY_NAME = {
    "CUDA_DEVICE_ORDER": ValueType.KEYWORD,
    "CUDA_MODULE_LOADING": ValueType.KEYWORD,
    "CUDA_VISIBLE_DEVICES": ValueType.KEYWORD,
    "LANG": ValueType.KEYWORD,
    "LC_ALL": ValueType.KEYWORD,
    "MODEL_ID": ValueType.NAME,
    "MODEL_NAME": ValueType.NAME,
    "MODEL_PATH": ValueType.NAME,
    "NCCL_ALGO": ValueType.KEYWORD,
    "NCCL_DEBUG": ValueType.KEYWORD,
    "NCCL_IB_HCA": ValueType.KEYWORD,
    "NCCL_NET": ValueType.KEYWORD,
    "NCCL_PROTO": ValueType.KEYWORD,
    "NVIDIA_DRIVER_CAPABILITIES": ValueType.KEYWORD,
    "NVIDIA_VISIBLE_DEVICES": ValueType.KEYWORD,
    "PYTHONDONTWRITEBYTECODE": ValueType.BOOLEAN,
    "PYTHONHASHSEED": ValueType.NUMBER,
    "PYTHONNOUSERSITE": ValueType.BOOLEAN,
    "PYTHONPATH": ValueType.PATH,
    "PYTHONUNBUFFERED": ValueType.BOOLEAN,
    "PYTORCH_ALLOC_CONF": ValueType.KEYWORD,
    "PYTORCH_CUDA_ALLOC_CONF": ValueType.KEYWORD,
    "SERVED_MODEL_NAME": ValueType.NAME,
    "TOKENIZERS_PARALLELISM": ValueType.BOOLEAN,
    "TORCH_CUDA_ARCH_LIST": ValueType.KEYWORD,
    "TZ": ValueType.NAME,
    "UCX_NET_DEVICES": ValueType.KEYWORD,
    "UCX_TLS": ValueType.KEYWORD,
    "UID": ValueType.NUMBER,  # bash always sets it, so a placeholder would not stop the command
}
# A number is printed under any name that ends in one of these words, as MAX_MODEL_LEN does.
_QUANTITY_WORDS = """
    BLOCKS BS BYTES CONC CONCURRENCY CONNECTIONS COUNT CTAS CTX DCP DEPTH DP EP FRACTION GB GPUS
    INDEX INTERVAL ISL JOBS LEN LENGTH MB MS NCHANNELS NNODES NODES OSL PARTITION PORT PP RANK RANKS
    RATIO REPLICAS REQUESTS RETRIES SECONDS SEQS SIZE STEPS THREADS THRESHOLD TIMEOUT TP USAGE UTIL
    UTILIZATION WORKERS"""
# TOKENS may be credentials. A count of tokens has one of these words too.
_TOKEN_COUNT_WORDS = {"MAX", "MIN", "NUM", "BATCHED", "KV", "SPEC"}
_BOOLEAN_WORDS = {"ALLOW", "DEBUG", "DISABLE", "ENABLE", "NO", "NOT", "OFFLINE", "SKIP", "USE"}
_CREDENTIAL_NAME = r"TOKEN(?!IZER)|KEY|SECRET|PASS|AUTH|CRED|HEADER|WEBHOOK|(^|_)(PAT|PIN|DSN)(_|$)"
# Text is printed only if every word of the name is known: HF_TOKEN_BACKEND holds a token.
_TEXT_WORDS = {
    ValueType.KEYWORD: "BACKEND BACKENDS DTYPE IFNAME LAYOUT LEVEL METHOD MODE PRECISION",
    ValueType.NAME: "FRAMEWORK GPU IMAGE MODEL RUNNER VERSION",
    ValueType.PATH: "CACHE DIR HOME PATH ROOT",
}
_QUALIFIER_WORDS = """
    ALLREDUCE ASSETS ATTENTION AUTOTUNE COMPILE CONFIG CUDA DATA DATASETS DG DOWNLOAD DRAFT
    FLASHINFER FLOAT32 FP4 GEMM GLOO HF HUB HUGGINGFACE INSTANTTENSOR JIT KV LD LIBRARY LOG LOGGING
    MAMBA MATMUL MODELS MOE MULTIPROC NCCL NVFP4 PROFILER PROMETHEUS SGLANG SOCKET SSM TORCH
    TORCHINDUCTOR TRANSFORMERS TRITON VLLM WORKER XDG"""
_TYPES_BY_TEXT_WORD = {
    word: value_type for value_type, words in _TEXT_WORDS.items() for word in words.split()
}
_KNOWN_WORDS = frozenset([*_TYPES_BY_TEXT_WORD, *_QUALIFIER_WORDS.split()])
_NUMERIC_LAST_WORDS = frozenset(_QUANTITY_WORDS.split())


def split_name(name: str) -> list[str]:
    """Return the upper-case words of `name`: `s3SecretKey` has S3, SECRET and KEY."""
    separated = re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z])", "_", name)
    return re.findall(r"[A-Z\d]+", separated.upper())


def is_credential_name(name: str) -> bool:
    """Return whether `name` says that it holds a credential. That only ever adds redaction."""
    return re.search(_CREDENTIAL_NAME, name.upper()) is not None


def is_printable_name(name: str, value: str) -> bool:
    """Return whether `name` is a variable's name, and no part of a value that contains `=`.

    An unquoted or multi-line value is split there, so its start, or its last line of Base64,
    becomes a name.
    """
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
        return False
    is_padding = not value.strip("=\"' ")
    return not is_padding or name in (name.upper(), name.lower())


def classify_name(name: str) -> ValueType | None:
    """Return what may be printed under the variable or key `name`, or None if nothing may."""
    if name in _TYPES_BY_NAME:
        return _TYPES_BY_NAME[name]
    words = split_name(name)
    if not words:
        return None
    last_word = words[-1]
    if last_word in _NUMERIC_LAST_WORDS:
        return ValueType.NUMBER
    if last_word == "TOKENS" and not _TOKEN_COUNT_WORDS.isdisjoint(words):
        return ValueType.NUMBER
    if last_word in _TYPES_BY_TEXT_WORD and _KNOWN_WORDS.issuperset(words):
        return _TYPES_BY_TEXT_WORD[last_word]
    if is_credential_name(name):
        return None
    if name.startswith(LIBRARY_PREFIXES):
        return ValueType.NUMBER
    if not _BOOLEAN_WORDS.isdisjoint(words):
        return ValueType.BOOLEAN
    return None


# The text members of a model's config.json that a launch may override.
_MODEL_CONFIG_KEYWORDS = {
    "architectures", "dtype", "layer_types", "model_type", "quant_method", "rope_type",
    "torch_dtype", "type",
}  # fmt: skip


def classify_model_config_key(key: str) -> ValueType:
    """Return what may be printed under `key` in a flag that overrides config.json."""
    if key in _MODEL_CONFIG_KEYWORDS:
        return ValueType.KEYWORD
    return ValueType.NUMBER
