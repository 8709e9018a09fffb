"""The dtypes of the model and its cache."""

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.quirks import quirks_of
from vramfit.hardware.gpu import Gpu
from vramfit.memory.kv import KvDtype
from vramfit.model.dtypes import Dtype


def model_dtype(case: Case, gpu: Gpu, pooling: bool) -> Dtype:
    """Mirrors config.model:_get_and_verify_dtype."""
    model, asked = case.model, case.launch.dtype
    takes_float16 = not quirks_of(model).refuses_float16
    has_bfloat16 = gpu.capability >= 80
    if asked is Dtype.BFLOAT16 and not has_bfloat16:
        raise Refusal(Topic.DTYPE, f"BF16 needs sm_80, and {gpu.described}.")
    if asked is Dtype.FLOAT16 and not takes_float16:
        raise Refusal(
            Topic.DTYPE, f"vLLM refuses FP16 for a {model.architecture}, which overflows in it."
        )
    if asked:
        return asked
    if not has_bfloat16:
        return Dtype.FLOAT16 if takes_float16 else Dtype.FLOAT32
    prefers_float16 = model.dtype is Dtype.FLOAT16 or (model.dtype is Dtype.FLOAT32 and pooling)
    return Dtype.FLOAT16 if prefers_float16 and takes_float16 else Dtype.BFLOAT16


def _compressed_kv_dtype(case: Case, gpu: Gpu) -> KvDtype:
    asked = case.launch.kv_cache_dtype
    if asked is KvDtype.AUTO and case.launch.release.compressed_needs_fp8_flag:
        raise Refusal(
            Topic.KV_DTYPE, "In this release, compressed attention needs --kv-cache-dtype fp8."
        )
    if asked.is_packed_latent:
        return asked
    if case.model.shares_compressed_kv and gpu.is_sm10x:
        return KvDtype.NVFP4_DS_MLA
    return KvDtype.FP8_DS_MLA


def _sparse_kv_dtype(case: Case, gpu: Gpu, asked: KvDtype) -> KvDtype:
    if gpu.capability >= 120:
        return KvDtype.FP8_DS_MLA  # the only layout that its kernel reads
    if not asked.is_fp8 or gpu.is_sm10x:
        return asked
    if asked is KvDtype.FP8 and not case.model.attentions[0].shared_key_dim:
        return asked  # the packed layout has a rotary part
    if asked in (KvDtype.FP8, KvDtype.FP8_DS_MLA):
        return KvDtype.FP8_DS_MLA
    if asked is KvDtype.FP8_E4M3 and gpu.is_sm90 and case.launch.release.plain_fp8_sparse_on_hopper:
        return asked
    raise Refusal(
        Topic.KV_DTYPE, f"No sparse attention backend takes a {asked} KV cache on this GPU."
    )


def kv_dtype(case: Case, gpu: Gpu, dtype: Dtype) -> KvDtype:
    """Mirrors utils.torch_utils:resolve_kv_cache_dtype_string."""
    model, launch, asked = case.model, case.launch, case.launch.kv_cache_dtype
    if asked.is_plain and asked not in (KvDtype.AUTO, dtype) and launch.release.float_kv_must_match:
        raise Refusal(Topic.KV_DTYPE, f"A KV cache of {asked} does not go with the dtype {dtype}.")
    if model.has_compressed_attention:
        return _compressed_kv_dtype(case, gpu)
    family_wants_fp8 = quirks_of(model).fp8_kv_on_blackwell and launch.release.fp8_kv_family_default
    if asked is KvDtype.AUTO and model.kv_dtype:
        asked = KvDtype(model.kv_dtype)
    elif asked is KvDtype.AUTO and family_wants_fp8 and gpu.is_sm10x:
        asked = KvDtype.FP8_E4M3
    if model.index_top_k and model.attentions[0].kv_rank:
        return _sparse_kv_dtype(case, gpu, asked)
    return asked
