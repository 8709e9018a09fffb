import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from launches import MODELS
from loopback_hub import Hub

from vramfit.cli import main

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=80,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees this machine's cache, tokens, vLLM or Hub."""
    from huggingface_hub import constants

    for name in list(os.environ):
        if name.startswith(
            ("VLLM_", "INSTANTTENSOR_", "CUDA_", "HF_TOKEN", "FORCE_COLOR", "NO_COLOR")
        ):
            monkeypatch.delenv(name)
    for name, value in {
        "VRAMFIT_CACHE": tmp_path / "cache",
        "VRAMFIT_DEBUG": 1,
        "COLUMNS": 80,
        "HF_HUB_OFFLINE": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    for module in ("vllm.engine", "sglang.releases"):
        monkeypatch.setattr(f"vramfit.engines.{module}.find_installed_version", lambda _: None)
    monkeypatch.chdir(tmp_path)


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        """Both streams, unwrapped."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def cli(capsys):
    def run(*words):
        code = main.run([str(word) for word in words])
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture
def in_models(monkeypatch):
    """Hub ids of the fixtures become folders."""
    monkeypatch.chdir(MODELS)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import close_session, constants

    from vramfit.checkpoint import hub_http

    with Hub(tmp_path / "hub") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_http, "FIRST_PAUSE_S", 0.001)
        yield server
        close_session()
