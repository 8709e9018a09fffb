from config_fields import FIELDS
from launches import MODELS
from support import check, weights, write_config

import vramfit
from vramfit.model.config import Config
from vramfit.units import GIB


def test_the_scripts_know_every_field_that_is_read(monkeypatch):
    asked, find = set(), Config._find
    monkeypatch.setattr(
        Config, "_find", lambda self, names: asked.update(names) or find(self, names)
    )
    for path in MODELS.glob("*/*"):
        check(path)
    fields = {name for name in asked if name.isidentifier() and not name.startswith("group_")}
    assert len(fields) > 150
    assert fields - FIELDS <= {"lm_head"}


def test_a_pure_mamba_model_has_no_mlp(tmp_path):
    config = {"architectures": ["Mamba2ForCausalLM"], "model_type": "mamba2"}
    assert (
        round(weights(vramfit.check(write_config(tmp_path, config), gpu="h100")) / GIB, 1) == 13.6
    )
