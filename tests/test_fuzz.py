"""Any input gives a result or an error of ours. HYPOTHESIS_PROFILE=long digs deeper."""

import io
import json
from contextlib import suppress
from pathlib import Path

from config_fields import FIELDS
from discovery.test_shell import SCRIPTS
from explain.test_explain import LOGS
from hypothesis import given
from hypothesis import strategies as st
from launches import MODELS
from sparse_checkpoint import SNAPSHOTS
from support import EXAMPLE, config_of, write_config

import vramfit
from vramfit import VramfitError
from vramfit.checkpoint.headers import parse_header
from vramfit.engines.vllm.flags.record import Launch
from vramfit.report.documents import json_text
from vramfit.report.terminal import verdict_lines

NAMES = sorted(f"{path.parent.name}/{path.name}" for path in MODELS.glob("*/*"))
scalars = st.sampled_from(
    [None, True, False, 0, 1, 2, 3, -1, 64, 4096, 2**24, 10**30, 0.5, 1e400, "", "x", "auto"]
)
keys = st.sampled_from(
    [
        "image",
        "count",
        "method",
        "model",
        "num_speculative_tokens",
        "factor",
        "type",
        "mode",
        "cudagraph_capture_sizes",
        "max_pixels",
        "size",
        "backend",
    ]
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)
flags = st.sampled_from([f"--{name.replace('_', '-')}" for name in Launch.__struct_fields__])
pieces = st.sampled_from(
    [
        *"\"'`$(){}[]<>|&;#\\\n\t =*:-,0\0é",
        "${",
        "$((",
        "<<",
        "&a ",
        "*a",
        "!!",
        "9" * 30,
        "vllm serve ",
        "if ",
        "eval ",
    ]
)


def holds_together(verdict):
    assert (verdict.verdict == "fits") == (verdict.problem is None)
    assert json.loads(json_text(verdict))["verdict"] == verdict.verdict
    assert list(verdict_lines(verdict, verbose=True))


@st.composite
def damaged(draw, texts):
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + draw(pieces) * draw(st.integers(0, 1))
            + text[at + draw(st.integers(0, 12)) :]
        )
    return text


def mutate(data, document):
    """Replace one value, at any depth."""
    while True:
        own = st.sampled_from(
            list(document) if isinstance(document, dict) else range(len(document))
        )
        key = data.draw(
            own | st.sampled_from(sorted(FIELDS)) if isinstance(document, dict) else own
        )
        child = document.get(key) if isinstance(document, dict) else document[key]
        if not (child and isinstance(child, dict | list) and data.draw(st.integers(0, 5))):
            document[key] = data.draw(values)
            return
        document = child


@given(
    st.sampled_from(NAMES),
    st.lists(st.tuples(flags, st.none() | values.map(json.dumps)), max_size=3),
    st.integers(19, 36),
)
def test_flags(model, pairs, minor):
    with suppress(VramfitError):
        holds_together(
            vramfit.check(
                MODELS / model,
                [word for pair in pairs for word in pair if word],
                gpu="h100",
                vllm=f"0.{minor}",
            )
        )


@given(st.sampled_from(NAMES), st.data())
def test_configs(model, data):
    mutate(data, config := config_of(model))
    with suppress(VramfitError):
        holds_together(vramfit.check(write_config(Path("model"), config), "-tp 2", gpu="h100"))


@given(st.sampled_from(sorted(SNAPSHOTS.iterdir())), st.data())
def test_snapshots(path, data):
    document = json.loads(path.read_text())
    mutate(data, document["tensors"] if data.draw(st.booleans()) else document)
    Path("s.json").write_text(json.dumps(document))
    with suppress(VramfitError):
        holds_together(
            vramfit.check("s.json", "-tp 2 --load-format instanttensor --enable-lora", gpu="h100")
        )


@given(
    damaged(
        [
            '{"a.0.b":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},"__metadata__":{"shape":"x"}}'
        ]
    )
)
def test_headers(text):
    with suppress(VramfitError):
        assert parse_header(text.encode(), 8 + len(text.encode()) + 12, "shard").counts


def gate_has_no_bug(name, text):
    Path(name).write_text(text)
    launches = vramfit.check_files(
        [name], gpu="h100", snapshots=SNAPSHOTS, variables={"M": "Qwen/Qwen3-8B"}
    ).launches
    assert launches
    assert [
        one.error for one in launches if one.error and "bug in vramfit" in one.error.message
    ] == []


@given(damaged([*SCRIPTS, *(path.read_text() for path in sorted(EXAMPLE.glob("*/*.sh")))]))
def test_scripts(text):
    gate_has_no_bug("x.sh", text)


@given(damaged([(EXAMPLE / name).read_text() for name in ("vramfit.yaml", "deploy/compose.yaml")]))
def test_yaml(text):
    gate_has_no_bug("x.yaml", text)


@given(damaged(list(LOGS.values())))
def test_logs(text):
    with suppress(VramfitError):
        holds_together(
            vramfit.explain_log(io.BytesIO(text.encode()), gpu="h100", snapshots=SNAPSHOTS)
        )
