import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import QWEN, check

from vramfit import HardwareError, InputError
from vramfit.errors import UnmodelledHardware
from vramfit.hardware.catalog import catalog, instances, named_cards, slices
from vramfit.units import GIB


@pytest.mark.parametrize(
    ("name", "found", "count"),
    [
        ("RTX 6000 Pro", "RTX PRO 6000 Blackwell", None),
        ("rtxpro6000", "RTX PRO 6000 Blackwell", None),
        ("rtx 6000 blackwell", "RTX PRO 6000 Blackwell", None),
        ("pro 6000 max-q", "RTX PRO 6000 Blackwell Max-Q Workstation Edition", None),
        ("6000ada", "RTX 6000 Ada Generation", None),
        ("4070tisuper", "RTX 4070 Ti SUPER", None),
        ("RTX4080S", "RTX 4080 SUPER", None),
        ("4090d", "RTX 4090 D", None),
        ("4090 mobile", "RTX 4090 Laptop GPU", None),
        ("rtx 4090 24 GB", "RTX 4090", None),
        ("a10g", "A10G", None),
        ("L40S PCIe 48GB", "L40S", None),
        ("h100nvl", "H100 NVL", None),
        ("h100 94gb", "H100 NVL", None),
        ("H100 SXM5", "H100 80GB HBM3", None),
        ("h20-3e", "H20-3e", None),
        ("gh200", "GH200 480GB", None),
        ("a10080gb", "A100-SXM4-80GB", None),
        ("A100_80G", "A100-SXM4-80GB", None),
        ("NVIDIA-H100-80GB-HBM3", "H100 80GB HBM3", None),
        ("NVIDIA-A10G-SHARED", "A10G", None),
        ("nvidia-h100-mega-80gb", "H100 80GB HBM3", None),
        ("nvidia-h200-141gb", "H200", None),
        ("nvidia-tesla-t4", "Tesla T4", None),
        ("nvidia-tesla-a100", "A100-SXM4-40GB", None),
        ("h100 mig 3g.40gb", "H100 80GB HBM3 MIG 3g.40gb", None),
        ("a100-80gb-mig-1g.10gb", "A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "A100-SXM4-40GB MIG 1g.5gb", None),
        ("nvidia.com/mig-1g.18gb", "H200 MIG 1g.18gb", None),
        ("8xh100", "H100 80GB HBM3", 8),
        ("2x RTX 3090", "RTX 3090", 2),
        ("rtx 3090 x2", "RTX 3090", 2),
        ("H200:4", "H200", 4),
        ("g5.12xlarge", "A10G", 4),
        ("ml.p4de.24xlarge", "A100-SXM4-80GB", 8),
        ("2xp5.48xlarge", "H100 80GB HBM3", 16),
        ("a3-highgpu-2g", "H100 80GB HBM3", 2),
        ("NC24ads_A100_v4", "A100 80GB PCIe", 1),
    ],
)
def test_names_as_people_type_them(name, found, count):
    cards = named_cards(name)
    assert (cards.gpus[0].short_name, cards.limit) == (found, count)


@given(st.sampled_from(catalog()), st.randoms(), st.sampled_from(" -_"))
def test_word_order_and_punctuation_do_not_matter(entry, random, separator):
    words = entry.gpu.name.split()
    random.shuffle(words)
    assert named_cards(separator.join(words), entry.gpu.total_bytes).gpus[0].name == entry.gpu.name


def test_every_slice_and_instance_is_found():
    for entry in (entry for cards in slices().values() for entry in cards.values()):
        assert named_cards(entry.gpu.name).gpus[0].total_bytes == entry.gpu.total_bytes
    for name, (count, _) in instances().items():
        assert named_cards(name).limit == count


@pytest.mark.parametrize(
    ("name", "maker"),
    [
        ("mi300x", "AMD"),
        ("8xMI355X", "AMD"),
        ("7900 XTX", "AMD"),
        ("gaudi3", "Intel"),
        ("Tesla V100-SXM2-32GB", "Turing"),
    ],
)
def test_other_hardware_is_named_as_not_modelled(name, maker):
    with pytest.raises(UnmodelledHardware, match=maker):
        named_cards(name)


@pytest.mark.parametrize(
    "name", ["4090 48gb", "l4 mig 1g.10gb", "mig-9g.1gb", "0xh100", "", "6000"]
)
def test_a_name_is_never_guessed(name):
    with pytest.raises(HardwareError):
        named_cards(name)


def test_a_bare_slice_may_be_of_any_card_that_has_it():
    assert {gpus[0].capability for gpus in named_cards("mig-3g.40gb").possible} == {80, 90}


def test_a_launch_gets_one_slice():
    assert check(QWEN, "-tp 2", gpu="2x h100 mig 3g.40gb").problem.phase == "config"


def test_unequal_cards_come_in_rank_order():
    verdict = check(QWEN, "-pp 3", gpu=["3060-12gb", "2x3090"], gpu_used=["1GiB", "0"])
    cards = [(rank.gpu.name[-4:], rank.gpu.used_bytes) for rank in verdict.ranks]
    assert cards == [("3060", GIB), ("3090", 0), ("3090", 0)]


def test_counted_cards_are_all_there_are():
    assert check(QWEN, "-tp 4", gpu="2xl4").problem.message == "The launch needs 4 GPUs, and has 2."
    with pytest.raises(InputError, match="3 times, for 2 cards"):
        check(QWEN, gpu="2xl4", gpu_used="0,0,1GiB")
