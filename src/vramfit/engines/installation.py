"""Find the installed release of an engine from its metadata, without running anything.

vramfit needs a newer Python than the engines, so it runs in an environment of its own.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy from importlib.metadata import MetadataNotFound, distributions

# From an environment's prefix. Debian's interpreter is in /usr, and pip installs to /usr/local.
_PACKAGE_DIRECTORIES = ("lib/python3*/*-packages", "local/lib/python3*/dist-packages")


def _find_prefixes(distribution: str) -> Iterator[Path]:
    """Yield the environments that may run the engine, in the order in which a shell picks them."""
    if script := shutil.which(distribution):
        yield Path(script).resolve().parent.parent  # pipx and uv link to it from another directory
    for name in ("python", "python3"):
        if interpreter := shutil.which(name):
            yield Path(interpreter).parent.parent  # a virtual environment's links to its base
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            yield Path(prefix)


@cache
def find_installed_version(distribution: str) -> str | None:
    """Return the version of `distribution` in the active environment, or else in vramfit's own."""
    search_path = [
        str(directory)
        for prefix in _find_prefixes(distribution)
        for pattern in _PACKAGE_DIRECTORIES
        for directory in sorted(prefix.glob(pattern))
    ]
    for installed in distributions(name=distribution, path=search_path + sys.path):
        with suppress(MetadataNotFound, KeyError):  # an interrupted uninstall left its directory
            return installed.version
    return None
