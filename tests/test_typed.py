import pytest
from launches import MODELS
from support import QWEN

import vramfit

IMAGE = "vllm/vllm-openai:v0.30.0"


def docker(options="", args="", image=IMAGE, **more):
    line = f"docker run --rm {options} -v {MODELS / QWEN}:/model {image} /model {args}"
    return vramfit.check(args=line, **{"gpu": "h100", "env": {}, **more})


def test_the_image_gives_the_release_and_the_mounts_the_model():
    verdict = docker("--gpus all")
    assert (verdict.verdict, verdict.vllm_version) == ("fits", "0.30.0")
    assert docker(vllm="0.25.0").vllm_version == "0.25.0"
    assert "names no release" in docker(image="vllm/vllm-openai:latest").notes[0]


def test_the_container_gets_only_its_own_cards():
    assert docker("--gpus 1", "-tp 2").problem.message == "The launch needs 2 GPUs, and has 1."
    verdicts = [docker(f"--gpus device={index}", gpu=["t4", "h100"]).verdict for index in (0, 1)]
    assert verdicts == ["fails", "fits"]


def test_the_container_gets_only_the_variables_passed_to_it():
    env = {"VLLM_PP_LAYER_PARTITION": "1,1"}
    assert docker(args="-pp 2", env=env)
    assert not docker("-e VLLM_PP_LAYER_PARTITION", "-pp 2", env=env)


def test_a_containers_secrets_never_show():
    verdict = docker("-e HF_TOKEN=hf_madeUp0123456789", "--api-key madeUpKey0123", gpu="l4")
    assert verdict.fixes
    assert "madeUp" not in repr(verdict)


def test_a_container_for_other_hardware():
    with pytest.raises(vramfit.UnmodelledHardware, match="AMD"):
        docker("--device /dev/kfd", image="vllm/vllm-openai-rocm:v0.30.0")


@pytest.mark.parametrize("command", ["check", "fit"])
def test_an_alias_says_what_a_path_holds(cli, command):
    words = command, "/models/chat", "--gpu", "h100"
    assert cli(*words).code == 2
    assert cli(*words, "--alias", f"/models/chat={MODELS / QWEN}").code == 0
    assert "NAME=" in cli(*words, "--alias", "nothing").text
