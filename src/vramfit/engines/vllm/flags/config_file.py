"""A `--config` file, as flags."""

import json
from pathlib import Path

from msgspec.structs import replace

from vramfit.discovery.place import Place
from vramfit.engines.vllm.flags.record import Argument
from vramfit.engines.vllm.flags.words import look_up, split_arguments
from vramfit.engines.vllm.releases import Release
from vramfit.errors import InputError, error_at
from vramfit.yamlfile import load_documents, plain


def config_words(config: object, release: Release, path: Path) -> list[str]:
    """A `--config` file as flags. Mirrors utils.argparse_utils:load_config_file."""

    if not isinstance(config, dict):
        raise InputError(f"{path} must map vLLM's flags to their values.")
    words: list[str] = []
    for key, value in zip(config, plain(config).values(), strict=False):
        flag = f"--{key}"
        try:
            _, arity, _ = look_up(flag.partition(".")[0].replace("_", "-"), release)
        except InputError as error:
            raise error_at(path, getattr(key, "line", 1), error.message, error.tip) from None
        if value is True:
            words.append(flag)
        elif value is False:
            if arity == "switch" and release.config_false_means_no:
                words.append(f"--no-{key}")
        elif isinstance(value, list):
            words += [flag, *map(str, value)] if value else []
        else:
            words.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def file_arguments(name: str, place: Place, release: Release) -> list[Argument]:

    path = place.locate_config_file(name)
    if path.suffix not in (".yaml", ".yml"):
        raise InputError(f"--config needs a .yaml or .yml file, not {path}.")
    documents = load_documents(path, place.written_text(name))
    words = config_words(documents[0] if len(documents) == 1 else None, release, path)
    positional, arguments = split_arguments(words, release)
    if positional:
        raise InputError(f"{path} gives a list to a flag that takes one value.")
    return [replace(argument, from_file=True) for argument in arguments]
