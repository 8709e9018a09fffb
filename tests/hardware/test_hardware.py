from types import SimpleNamespace

import pynvml
import pytest
from launches import MODELS
from support import QWEN

import vramfit
from vramfit import HardwareError
from vramfit.hardware import nvml
from vramfit.hardware.catalog import catalog, named_cards
from vramfit.units import GIB

H100_TOTAL, H100_RESERVED = 85_520_809_984, 503_316_480


def card(
    uuid, name="NVIDIA H100 80GB HBM3", total=H100_TOTAL, used=0, capability=(9, 0), instances=()
):
    memory = SimpleNamespace(total=total, reserved=H100_RESERVED, free=total - H100_RESERVED - used)
    processes = [SimpleNamespace(pid=4242, usedGpuMemory=used)] if used else []
    return SimpleNamespace(**locals())


def failing(code):
    def query(*_):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def machine(monkeypatch, tmp_path):
    (tmp_path / "4242").mkdir()
    (tmp_path / "4242" / "comm").write_text("trainer\n")
    (tmp_path / "meminfo").write_text("MemTotal: 127535000 kB\nMemAvailable: 117535000 kB\n")
    monkeypatch.setattr(nvml, "PROC", tmp_path)

    def install(*cards, **more):
        queries = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": cards.__getitem__,
            "DeviceGetName": lambda c: c.name,
            "DeviceGetUUID": lambda c: c.uuid,
            "DeviceGetCudaComputeCapability": lambda c: c.capability,
            "DeviceGetMemoryInfo": lambda c, version: c.memory,
            "DeviceGetNumGpuCores": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "DeviceGetComputeRunningProcesses": lambda c: c.processes,
            "DeviceGetGraphicsRunningProcesses": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "DeviceGetMigMode": lambda c: [len(c.instances[:1])] * 2,
            "DeviceGetMaxMigDeviceCount": lambda c: len(c.instances),
            "DeviceGetMigDeviceHandleByIndex": lambda c, slot: c.instances[slot],
        }
        for name, query in (queries | more).items():
            monkeypatch.setattr(pynvml, f"nvml{name}", query)

    return install


def test_the_total_is_cudas(machine):
    machine(card("GPU-a"))
    assert nvml.local_cards({}).gpus[0].total_bytes == 85_017_493_504


@pytest.mark.parametrize(
    ("visible", "used_gib"),
    [
        ("2,0", [2, 0]),
        ("GPU-b", [1]),
        ("1, 7, 0", [1]),
        ("0,-1,1", [0]),
        ("MIG-y", [5]),
        ("3", [4]),
    ],
)
def test_visible_devices(machine, visible, used_gib):
    instances = [card(f"MIG-{letter}", used=used * GIB) for letter, used in (("x", 4), ("y", 5))]
    machine(
        *(card(f"GPU-{letter}1", used=n * GIB) for n, letter in enumerate("abc")),
        card("GPU-d", instances=instances),
    )
    assert [
        gpu.used_bytes // GIB for gpu in nvml.local_cards({"CUDA_VISIBLE_DEVICES": visible}).gpus
    ] == used_gib


def test_the_smaller_of_unequal_cards_decides(machine):
    machine(card("GPU-a"), card("GPU-b", "NVIDIA T1", total=8 * GIB))
    verdict = vramfit.check(MODELS / QWEN, "-tp 2", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert (verdict.verdict, verdict.problem.rank, len(verdict.ranks)) == ("fails", 1, 2)


@pytest.mark.parametrize(
    ("env", "args", "verdict"),
    [
        ({}, "", "tight"),
        ({}, "-tp 2", "fails"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "", "tight"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-b"}, "", "fits"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "", "fails"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "--device-ids 1", "fits"),
    ],
)
def test_the_verdict_holds_in_any_order_that_cuda_may_choose(machine, env, args, verdict):
    machine(card("GPU-a", "NVIDIA T1", total=8 * GIB, capability=(8, 6)), card("GPU-b"))
    found = vramfit.check(MODELS / QWEN, args, env=env)
    assert found.verdict == verdict
    assert verdict != "tight" or "CUDA_DEVICE_ORDER" in found.problem.message


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION])
def test_one_bad_card_does_not_hide_the_others(machine, cli, code):
    machine(
        None, None, DeviceGetHandleByIndex=lambda index: card("GPU-b") if index else failing(code)()
    )
    for env in ({}, {"CUDA_VISIBLE_DEVICES": "1"}, {"CUDA_VISIBLE_DEVICES": "GPU-b"}):
        assert vramfit.check(MODELS / QWEN, env=env).verdict == "fits"
    with pytest.raises(HardwareError, match="GPU 0"):
        vramfit.check(MODELS / QWEN, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert "GPU 0 is left out" in cli("gpus").text


def test_a_busy_card_names_its_holder(machine):
    machine(card("GPU-a", used=30 * GIB))
    verdict = vramfit.check(MODELS / QWEN, vllm="0.30.0")
    assert verdict.problem.phase == "free_memory"
    assert "trainer (pid 4242, 30.00 GiB)" in verdict.advice[0]
    assert verdict.fixes[0].args[0] == "--gpu-memory-utilization"


def test_too_few_cards(machine):
    machine(card("GPU-a"))
    verdict = vramfit.check(MODELS / QWEN, "-tp 2")
    assert verdict.problem.message == "The launch needs 2 GPUs, and has 1."
    assert verdict.fixes[0].args == ["--tensor-parallel-size", "1"]


def test_unified_memory_is_the_hosts(machine):
    machine(
        card("GPU-a", "NVIDIA GB10", capability=(12, 1)),
        DeviceGetMemoryInfo=failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
    )
    (gpu,) = nvml.local_cards({}).gpus
    assert (gpu.link, gpu.total_bytes, gpu.used_bytes) == (
        "unified",
        127535000 * 1024,
        10**7 * 1024,
    )


@pytest.mark.parametrize(
    ("query", "code", "message"),
    [
        ("Init", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "no NVIDIA driver"),
        ("Init", pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "different versions"),
        ("DeviceGetHandleByIndex", pynvml.NVML_ERROR_GPU_IS_LOST, "is lost"),
        ("DeviceGetMemoryInfo", pynvml.NVML_ERROR_NOT_SUPPORTED, "does not support"),
    ],
)
def test_nvml_faults_say_what_to_pass(machine, cli, query, code, message):
    machine(card("GPU-a"), **{query: failing(code)})
    ran = cli("check", MODELS / QWEN, "--json")
    assert ran.code == 2
    assert message in ran.json["error"]["message"]
    assert "--gpu" in ran.json["error"]["tip"]
    assert message in cli("gpus").text


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("h100", "H100 80GB HBM3"),
        ("H100-NVL", "H100 NVL"),
        ("rtx-5090", "RTX 5090"),
        ("5090 laptop", "RTX 5090 Laptop GPU"),
        ("a100-80gb", "A100-SXM4-80GB"),
        ("rtx-2060-12gb", "RTX 2060"),
    ],
)
def test_loose_names(name, found):
    assert named_cards(name).gpus[0].short_name == found


def test_every_card_is_found_by_its_own_name():
    assert all(
        named_cards(e.gpu.name, e.gpu.total_bytes).gpus == (e.gpu,)
        for e in catalog()
        if e.gpu.link != "unified"
    )


@pytest.mark.parametrize(("name", "total_gib"), [("a100", 39), ("RTX 2060", 11)])
def test_a_name_of_several_sizes(name, total_gib):
    with pytest.raises(HardwareError, match="several sizes"):
        named_cards(name)
    assert named_cards(name, total_gib * GIB).gpus[0].total_bytes == total_gib * GIB
