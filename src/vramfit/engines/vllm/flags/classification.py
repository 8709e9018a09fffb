"""The flags and JSON keys of vLLM whose values are safe to print."""

from vramfit.engines.vllm.tables import Setting, setting
from vramfit.redaction.names import classify_model_config_key, classify_name
from vramfit.redaction.value_types import ValueType

# The variables from which vLLM and the Hub read these flags.
PLACEHOLDER_NAMES = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}

# The settings table gives the numbers, the closed choices and the records. These are the others.
_PATHS = {
    ValueType.MODEL: "--model --spec-model --speculative-config.model",
    ValueType.NUMBER: """
        --api-server-count --compilation-config.compile_sizes
        --compilation-config.cudagraph_capture_sizes --cudagraph-capture-sizes
        --data-parallel-start-rank --device-ids --numa-bind-nodes""",
    ValueType.KEYWORD: """
        --code-revision --compilation-config.backend --compilation-config.custom_ops
        --compilation-config.splitting_ops --config-format --cpu-offload-params
        --distributed-executor-backend --gdn-prefill-backend --kda-decode-backend
        --kda-prefill-backend --kv-transfer-config.kv_buffer_device
        --kv-transfer-config.kv_connector --kv-transfer-config.kv_connector_module_path
        --load-format --lora-target-modules --model-impl --quantization --reasoning-parser
        --safetensors-load-strategy --spec-method --speculative-config.draft_load_config.load_format
        --speculative-config.method --structured-outputs-config.reasoning_parser --tokenizer-mode
        --tool-call-parser""",
    ValueType.NAME: """
        --generation-config --revision --served-model-name --speculative-config.revision
        --tokenizer --tokenizer-revision""",
    ValueType.PATH: """
        --allowed-local-media-path --chat-template --config --download-dir --reasoning-parser-plugin
        --tool-parser-plugin""",
    ValueType.LOCAL_ADDRESS: "--data-parallel-address --host --master-addr",
    ValueType.JSON: "--default-chat-template-kwargs --model-loader-extra-config",
}
_TYPES_BY_PATH = {
    path: value_type for value_type, paths in _PATHS.items() for path in paths.split()
}
# JSON flags whose numbers are sizes or sampling settings, under any key.
_NUMERIC_MAPS = (
    "--hf-overrides", "--limit-mm-per-prompt", "--media-io-kwargs", "--mm-processor-kwargs",
    "--override-generation-config",
)  # fmt: skip
_TYPES_BY_KIND = {
    "int": ValueType.NUMBER,
    "float": ValueType.NUMBER,
    "literal": ValueType.KEYWORD,
    "enum": ValueType.KEYWORD,
    "open": ValueType.KEYWORD,
    "record": ValueType.JSON,
}
# MultiConnector nests whole --kv-transfer-config objects under this key.
_NESTED_CONNECTORS = ".kv_connector_extra_config.connectors"


def _classify_setting(row: Setting | None) -> ValueType | None:
    if row is None:
        return None
    if row.harmless_values:
        return ValueType.KEYWORD
    return _TYPES_BY_KIND.get(row.kind or "")


def classify_flag(path: str) -> ValueType | None:
    """Return what may be printed under `path`, a long flag with any JSON keys after dots."""
    path = path.replace(_NESTED_CONNECTORS, "").removesuffix("+")
    if path in _TYPES_BY_PATH:
        return _TYPES_BY_PATH[path]
    flag, *keys = path.split(".")
    if flag in _NUMERIC_MAPS:
        return classify_model_config_key(keys[-1]) if keys else ValueType.JSON
    row = setting(path)
    if not keys:
        # An unmodelled record may have a numeric secret, as --watermark-config.key is.
        if row and row.kind == "record" and row.effect not in ("modelled", "harmless"):
            return None
        return _classify_setting(row)
    if classify_flag(flag) is not ValueType.JSON:
        return None
    if value_type := _classify_setting(row):
        return value_type
    if row is not None and row.effect == "modelled":
        return ValueType.NUMBER
    return classify_name(keys[-1]) or ValueType.BOOLEAN
