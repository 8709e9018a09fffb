import pytest

from vramfit.memory.layout import Layout
from vramfit.memory.sharding import Sharding, rank_share
from vramfit.model.record import Attention, Layer, Weight


@pytest.mark.parametrize(("tp", "local_heads"), [(1, 32 + 8), (4, 8 + 2), (8, 4 + 2)])
def test_a_fused_projection_splits_its_queries_and_copies_its_kv_heads(tp, local_heads):
    layer = Layer(attention=Attention(heads=32, kv_heads=4, head_dim=1, value_dim=1))
    weight = Weight(
        name="qkv_proj", owner="target", part="attention", split="qkv", fused_as="qkv",
        layers=(0,), layer=layer, rows=40, columns=1, elements=40,
    )  # fmt: skip
    how = Sharding(
        layout=Layout(tp, 1, 1, False, 0, ()), dtype_bytes=2, tower_ways=1, expert_format=None,
        group=0, requantized=None, widens_zero_points=False,
    )  # fmt: skip
    assert rank_share(weight, None, how) == pytest.approx(local_heads / 40)
