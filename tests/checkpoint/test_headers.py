"""Our parser against the safetensors library, on the files that it writes and those it refuses."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from vramfit import ModelError
from vramfit.checkpoint.folder import read_shard

PATH = Path("x.safetensors")
arrays = st.builds(
    np.zeros,
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(["float16", "float32", "int8", "uint8", "int32", "int64", "bool"]),
)


@given(
    st.dictionaries(st.text("ab._é", min_size=1), arrays, max_size=6),
    st.sampled_from([None, {"shape": "x"}]),
)
def test_good_files_read_as_the_library_reads_them(tensors, metadata):
    save_file(tensors, PATH, metadata)
    with safe_open(PATH, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        theirs = {(name, one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}
    assert set(read_shard(PATH)[0].counts) == theirs


@pytest.mark.parametrize(
    ("entries", "data_bytes", "message"),
    [
        ([("F16", [2, 3], [0, 16])], 16, "shape and the offsets"),
        ([("F32", [2, 3], [0, 12])], 12, "shape and the offsets"),
        ([("F16", [2], [0, 4]), ("F16", [2], [8, 12])], 12, "gaps"),
        ([("F16", [2], [0, 4]), ("F16", [2], [0, 4])], 4, "gaps"),
        ([("F16", [2], [0, 4])], 8, "holds 8 bytes"),
    ],
)
def test_bad_files_are_refused_by_both(entries, data_bytes, message):
    fields = [
        dict(zip(("dtype", "shape", "data_offsets"), entry, strict=True)) for entry in entries
    ]
    header = json.dumps(dict(zip("ab", fields, strict=False))).encode()
    PATH.write_bytes(len(header).to_bytes(8, "little") + header + bytes(data_bytes))
    with pytest.raises(ModelError, match=message):
        read_shard(PATH)
    with pytest.raises(SafetensorError):
        safe_open(PATH, "numpy")
