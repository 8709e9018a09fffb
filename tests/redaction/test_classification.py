"""Whatever decides a verdict is printed, and whatever holds a credential is not."""

import json
import re

import pytest

from vramfit.engines.sglang import classification as sglang_classification
from vramfit.engines.sglang.releases import NEWEST, release_of
from vramfit.engines.vllm.flags import classification as vllm_classification
from vramfit.engines.vllm.tables import setting, setting_paths, table
from vramfit.files import package_data
from vramfit.redaction.names import classify_name
from vramfit.redaction.value_types import ValueType

SGLANG = release_of(NEWEST)
SGLANG_VARIABLES = json.loads(package_data("variables.json", "vramfit.engines.sglang"))
CREDENTIAL_OR_ADDRESS = re.compile(
    r"(?i)(key(_id)?|[-_.]token|password|secret|connection.string|url|uri|endpoint|ip|addr)$"
)


def classify_vllm_setting(path):
    if path.startswith("-"):
        return vllm_classification.classify_flag(path)
    return classify_name(path)


def get_value_types():
    """Return each engine setting that takes a value, with its effect and its value type."""
    switches = {name for name, arity, _ in table("flags").values() if arity == "switch"}
    rows = [
        (path, setting(path).effect, classify_vllm_setting(path))
        for path in setting_paths()
        if path not in switches
    ]
    for flag in SGLANG.keys("flags"):
        _, arity, _, effect = SGLANG.row("flags", flag)
        if arity in ("one", "many", "optional"):
            rows.append((flag, effect, sglang_classification.classify_flag(SGLANG, flag)))
    return rows + [
        (name, runs[-1][2], classify_name(name)) for name, runs in SGLANG_VARIABLES.items()
    ]


def test_every_modelled_setting_but_the_token_is_classified():
    unclassified = [
        name
        for name, effect, value_type in get_value_types()
        if effect == "modelled" and not value_type
    ]
    assert unclassified == ["--hf-token"]


def test_no_credential_or_address_is_classified_as_text():
    text_types = (ValueType.KEYWORD, ValueType.NAME, ValueType.PATH, ValueType.MODEL)
    exposed = [
        name
        for name, _, value_type in get_value_types()
        if CREDENTIAL_OR_ADDRESS.search(name) and value_type in text_types
    ]
    assert exposed == []


def test_numeric_watermark_key_is_not_classified():
    assert vllm_classification.classify_flag("--watermark-config.key") is None


def test_every_listed_vllm_flag_exists():
    assert [path for path in vllm_classification._TYPES_BY_PATH if not setting(path)] == []


@pytest.mark.parametrize(
    ("name", "value", "is_printed"),
    [
        ("MAX_MODEL_LEN", "32k", True),
        ("MAX_MODEL_LEN", "hf_abcdef", False),
        ("MAX_NUM_BATCHED_TOKENS", "8192", True),
        ("API_TOKENS", "123456", False),
        ("VLLM_API_KEY", "123456", False),
        ("VLLM_DISABLE_COMPILE_CACHE", "1", True),
        ("VLLM_ATTENTION_BACKEND", "FLASHINFER", True),
        ("DO_NOT_TRACK", "1", True),
        ("SITE_SETTING", "1", False),
        ("HF_TOKEN_BACKEND", "hf_abcdef", False),
        ("LD_LIBRARY_PATH", "/usr/lib:/opt/lib", True),
        ("WEBHOOK_PATH", "/services/abcdef", False),
        ("MODEL", "Qwen/Qwen3-8B", True),
        ("MODEL", "s3://ann:abcdef@bucket/m", False),
    ],
)
def test_variable_is_printed_by_its_name_and_the_form_of_its_value(name, value, is_printed):
    value_type = classify_name(name)
    assert (value_type is not None and value_type.matches(value)) == is_printed
