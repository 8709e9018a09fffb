"""What a config does not say about its family, as data. Keys are `model_type`s."""

from msgspec import Struct


class Family(Struct, frozen=True, kw_only=True):
    # Names in the checkpoint, which quantization lists refer to
    attention_name: str = "self_attn"
    state_name: str = "linear_attn"
    mlp_name: str = "mlp"
    moe_name: str = "mlp"
    shared_name: str = "shared_experts"
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    mtp_apart: bool = False  # under `mtp.`, not after the last layer
    # Shape
    unstated_mtp: str | None = None  # the kind of the one MTP layer that no field announces
    mtp_like_last_layer: bool = False  # where a list by layer ends before the MTP layers
    cross_attention: bool = False  # to an audio encoder that the same config describes
    gated_mlp: bool = True
    gated_attention: bool = False
    attention_sinks: bool = False
    mlp_share: float = 1.0  # of `intermediate_size`
    mlp_beside_experts: bool = False
    shared_expert_like_routed: bool = False
    state_beside_attention: bool = False
    float32_router: bool = False
    float32_rope: bool = False
    local_rope: bool = False  # sliding layers have their own table; length ignores the factor
    learned_positions: bool = False
    encoder: bool = False
    state_dtype: str | None = None
    unmodelled: str | None = None

    @property
    def mlp_inputs(self) -> int:
        """The projections into an MLP: up, and a gate."""
        return 2 if self.gated_mlp else 1


_NUMBERED = ("w1", "w3", "w2")
_SPARSE = Family(moe_name="block_sparse_moe", expert_names=_NUMBERED)
_PLAIN_MLP = Family(gated_mlp=False)
_GPT2 = Family(gated_mlp=False, learned_positions=True)
_BERT = Family(gated_mlp=False, learned_positions=True, encoder=True)
_QWEN_HYBRID = Family(
    gated_attention=True, unstated_mtp="full", shared_name="shared_expert", mtp_apart=True
)
_COMPRESSED = Family(
    attention_name="attn", moe_name="ffn", expert_names=_NUMBERED, mtp_apart=True, float32_rope=True
)
_LFM = Family(state_name="conv", mlp_name="feed_forward", moe_name="feed_forward")

_ORDINARY = (
    "llama", "mistral", "ministral3", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen2_vl",
    "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "gemma", "granite", "smollm3", "deepseek_v2",
    "deepseek_v3", "deepseek_v32", "kimi_k2", "glm", "glm4v", "minicpmv", "nemotron-nas",
    "olmo", "olmo2", "olmo3", "olmoe", "cohere", "cohere2", "exaone", "exaone4",
    "ernie4_5", "ernie4_5_moe", "internlm3", "seed_oss", "stablelm", "granitemoeshared",
    "gemma2", "glm4", "glm_moe_dsa", "qwen2_5_omni",
)  # fmt: skip

# For a family that is not listed, tensors derived from the config get a wide range.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(_ORDINARY, Family()),
    **dict.fromkeys(("arcee", "jais2", "gpt_neox", "gptj", "phi", "starcoder2"), _PLAIN_MLP),
    **dict.fromkeys(("apertus", "nemotron", "falcon", "bloom"), _PLAIN_MLP),
    **dict.fromkeys(("gpt2", "gpt_bigcode", "opt"), _GPT2),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    **dict.fromkeys(("mixtral", "phimoe", "granitemoe"), _SPARSE),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN_HYBRID),
    **dict.fromkeys(("glm4_moe", "glm4v_moe"), Family(float32_router=True)),
    **dict.fromkeys(("deepseek_v4", "deepseek_v41"), _COMPRESSED),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM),
    **dict.fromkeys(("mimo_v2_flash", "mimo_v2"), Family(mtp_apart=True, unstated_mtp="sliding")),
    "mamba2": Family(state_name="mixer"),
    "qwen": Family(mlp_share=0.5),
    "qwen2_moe": Family(shared_name="shared_expert"),
    "gemma3": Family(local_rope=True),
    "gemma4": Family(mlp_beside_experts=True, moe_name="moe"),
    "gemma4_unified": Family(),
    "gemma3n": Family(local_rope=True),
    "glm5_next": Family(state_name="self_attn", float32_router=True),
    "laguna": Family(shared_name="shared_expert"),
    "muse_glimmer": Family(gated_attention=True),
    "muse_spark": Family(gated_attention=True, float32_router=True),
    "whisper": Family(gated_mlp=False, learned_positions=True, cross_attention=True),
    "minimax_m3_vl": Family(
        moe_name="block_sparse_moe",
        expert_names=_NUMBERED,
        float32_router=True,
        mtp_apart=True,
        unstated_mtp="full",
        mtp_like_last_layer=True,
    ),
    "glm4_moe_lite": Family(float32_router=True),
    "gpt_oss": Family(attention_sinks=True, float32_rope=True),
    "minimax_m2": Family(moe_name="block_sparse_moe", expert_names=_NUMBERED, float32_router=True),
    "kimi_linear": Family(
        moe_name="block_sparse_moe", expert_names=_NUMBERED, state_name="self_attn"
    ),
    "llama4": Family(
        mlp_name="feed_forward",
        moe_name="feed_forward",
        shared_name="shared_expert",
        shared_expert_like_routed=True,
    ),
    "nemotron_h": Family(
        attention_name="mixer",
        state_name="mixer",
        mlp_name="mixer",
        moe_name="mixer",
        gated_mlp=False,
        mtp_apart=True,
        state_dtype="float32",
    ),
    "granitemoehybrid": Family(state_name="mamba", moe_name="block_sparse_moe"),
    "falcon_h1": Family(state_name="mamba", mlp_name="feed_forward", state_beside_attention=True),
    "modernbert": Family(encoder=True),
    "nomic_bert": Family(encoder=True),
    "jamba": Family(unmodelled="Mamba-1 layers"),
    "zamba2": Family(unmodelled="attention blocks shared between layers"),
    "zaya": Family(unmodelled="convolutional attention"),
    "hrm": Family(unmodelled="layers that run more than once"),
    **dict.fromkeys(
        ("minicpm3", "sarvam_mla"), Family(unmodelled="latent attention with a full cache")
    ),
    "longcat_flash": Family(unmodelled="two attention blocks in a layer"),
}


def family_name(*model_types: str) -> str:
    """The first of these that is listed, or nothing."""
    names = (model_type.removesuffix("_text") for model_type in model_types)
    return next((name for name in names if name in FAMILIES), "")
