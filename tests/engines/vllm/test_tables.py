"""Whatever a release reads has a class, and `modelled` means that a record holds it."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import QWEN, check
from vllm_tables.classes import classes

from vramfit import InputError
from vramfit.engines.vllm import tables
from vramfit.engines.vllm.architectures import support_of
from vramfit.engines.vllm.flags import environment, options
from vramfit.engines.vllm.flags.parse import FLAG_FIELDS, RECORDS
from vramfit.engines.vllm.releases import NEWEST, release_of

SETTINGS = {path: tables.setting(path) for path in tables.setting_paths()}


def keys_of(flag, record):
    for field in msgspec.structs.fields(record):
        yield f"{flag}.{field.name}"
        if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct):
            yield from keys_of(f"{flag}.{field.name}", field.type)


def test_everything_is_classed_as_the_list_says():
    assert [path for path, row in SETTINGS.items() if row.effect == "unclassed"] == []
    assert {path: row.effect for path, row in SETTINGS.items()} == {
        path: row["class"] for path, row in classes().items()
    }


def test_every_flag_of_a_modelled_release_has_a_row():
    flags = tables.table("flags").values()
    assert {
        name for name, _, releases in flags if releases[-4:] >= "0.19" and releases[-4] == "0"
    } <= SETTINGS.keys()


def test_modelled_means_held_by_a_record():
    held = {f"--{field.replace('_', '-')}" for field in FLAG_FIELDS}
    for field, record in (RECORDS | {"speculative_config": options.Speculation}).items():
        if record is not options.PromptLimits:
            held |= set(keys_of(f"--{field.replace('_', '-')}", record))
    held |= {*environment.VLLM_VARIABLES, *environment.LOADER_VARIABLES}
    held |= {"--config", environment.ALLOCATOR, "PYTORCH_ALLOC_CONF"}
    assert held == {path for path, row in SETTINGS.items() if row.effect == "modelled"}


def test_a_flag_without_a_class_gives_unknown(monkeypatch):
    unclassed = tables.Setting("unclassed", "0.19-0.36")
    monkeypatch.setattr(
        "vramfit.engines.vllm.flags.settings.setting",
        lambda path: unclassed if path == "--seed" else SETTINGS.get(path),
    )
    assert check(QWEN, "--seed 86420").verdict == "unknown"


UNMODELLED = [
    path
    for path, row in SETTINGS.items()
    if row.effect == "unmodelled" and not row.only_with and release_of(NEWEST).is_in(row.releases)
]


@given(st.sampled_from(UNMODELLED))
def test_nothing_unmodelled_fits(path):
    args, env = [path, "7"], {}
    if not path.startswith("--"):
        args, env = [], {path: "7"}
    elif "." not in path and tables.table("flags")[path][1] == "switch":
        args = [f"--no-{path[2:]}" if "True" in SETTINGS[path].harmless_values else path]
    try:
        verdict = check(QWEN, args, env=env).verdict
    except InputError:
        verdict = "error"
    assert verdict in ("unknown", "error")


@pytest.mark.parametrize(
    ("architecture", "registered", "pooling"),
    [
        ("Qwen3ForCausalLM", True, False),
        ("Qwen3ForSequenceClassification", True, True),
        ("Qwen3Model", True, True),
        ("FooForCausalLM", False, False),
        ("FooModel", False, True),
    ],
)
def test_another_head_on_a_known_body_is_registered(architecture, registered, pooling):
    support = support_of(architecture, release_of(NEWEST))
    assert (support.registered, support.pooling) == (registered, pooling)
