"""Which vLLM wrote a log: its release, and what it was built for."""

import re

from vramfit.engines.vllm.logs.facts import Facts
from vramfit.engines.vllm.releases import NEWEST, OLDEST, release_of, supported_version
from vramfit.version import Version, parse_version

_PLATFORMS = {
    "cpu": "the CPU backend",
    "rocm": "an AMD card (ROCm)",
    "hip": "an AMD card (ROCm)",
    "xpu": "an Intel card (XPU)",
    "hpu": "an Intel Gaudi card",
    "tpu": "a TPU",
    "npu": "an Ascend card",
    "neuron": "an AWS Neuron chip",
}
# setuptools_scm's versions for a checkout without tags
_UNTAGGED = re.compile(r"dev|0\.[01]\.dev.*|0\.0\.0.*|0\.1\.(?:1\.)?dev.*")
# Releases from before the oldest that is modelled have these too.
_LONG_STANDING_FLAGS = frozenset({
    "--max-model-len", "--gpu-memory-utilization", "--max-num-seqs", "--max-num-batched-tokens",
    "--kv-cache-dtype", "--enforce-eager", "--enable-chunked-prefill", "--quantization", "--dtype",
    "--tensor-parallel-size", "--pipeline-parallel-size", "--cpu-offload-gb", "--max-loras",
    "--load-format",
})  # fmt: skip


def other_platform(run: Facts, version: str | None) -> str | None:
    """Such as "the CPU backend", for a log that is not from an NVIDIA card."""
    local_build = re.search(r"[+.](cpu|rocm|xpu)", version or "")
    if local_build:
        return _PLATFORMS[local_build[1]]
    return _PLATFORMS.get((run.platform or "").lower())


def _known(version: str | None) -> Version | None:
    if version is None or _UNTAGGED.fullmatch(version):
        return None
    try:
        return parse_version(version)
    except ValueError:
        return supported_version(version)  # for its error


def _stand_in(run: Facts) -> Version:
    """The newest release that sizes its cache as this log shows."""
    is_extensible = run.extensible or run.after_warmup or run.final_pool_gib is not None
    shows_pool = run.classic or run.kv_cache or run.first_pool_gib is not None
    version = NEWEST
    while shows_pool and not is_extensible and release_of(version).extensible:
        version = Version(version.major, version.minor - 1)
    return version


def modelled_release(version: str | None, run: Facts) -> tuple[Version, str | None]:
    """The release that stands for this version, and a note if they differ."""
    release = _known(version)
    if release is None:
        cause = "The log names no release"
        if version:
            cause = f"vLLM {version} was built from source without its release tags"
        release = _stand_in(run)
        return release, f"{cause}, so {release.series} stands for it. --vllm names another."
    if release < OLDEST:
        return OLDEST, (
            f"vLLM {version} is older than {OLDEST.series}, the oldest release that vramfit "
            f"models. The fixes are those of {OLDEST.series}, anchored on this log's own figures."
        )
    if "dev" in str(release):
        return release, (
            f"vLLM {version} is a source or nightly build between releases. It is modelled as "
            f"{release.series}."
        )
    return release, None


def usable_flags(version: str | None, knows_utilization: bool) -> frozenset[str] | None:
    """The flags that a fix may use, if not all. The default utilization depends on the release."""
    release = _known(version)
    if release is None and not knows_utilization:
        return _LONG_STANDING_FLAGS - {"--gpu-memory-utilization"}
    if release is None or release < OLDEST:
        return _LONG_STANDING_FLAGS
    return None
