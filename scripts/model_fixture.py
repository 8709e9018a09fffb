"""Copy the config fields that vramfit reads from checkpoint folders into fixtures/models.

    python scripts/model_fixture.py PARENT [ORG/NAME ...]

PARENT holds the folders as ORG/NAME. Without names, every model that a fixture launches is copied.
"""

import json
import re
import shutil
import sys
from pathlib import Path

from config_fields import FIELDS
from launches import MODELS, REAL, load

from vramfit.checkpoint.folder import read_folder

# Their keys are the names of modules, groups or layers, and not fields.
NAMED_ENTRIES = ("config_groups", "quantized_layers", "dynamic", "per_layer_config", "extra_config")


def trimmed(value: object, keeps_keys: bool = False) -> object:
    if isinstance(value, list):
        return [trimmed(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: trimmed(item, key in NAMED_ENTRIES)
        for key, item in value.items()
        if keeps_keys or key in FIELDS
    }


def launched_models() -> set[str]:
    names = {f"{path.parent.name}/{path.name}" for path in MODELS.glob("*/*")}
    for launch in load(*REAL, "arithmetic", "sglang-arithmetic", "sglang-reported"):
        drafts = re.findall(
            r'(?:"model": ?"|draft-model-path )([\w.-]+/[\w.-]+)', " ".join(launch["args"])
        )
        names |= {launch["model"], *drafts}
    return names


def copy(source: Path, target: Path) -> None:
    files = read_folder(source).files
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for name, content in files.items():
        fields = sorted(trimmed(content).items())
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fields)
        if lines or name == "modules.json":
            (target / name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for model in sys.argv[2:] or launched_models():
        copy(Path(sys.argv[1], model), MODELS / model)
