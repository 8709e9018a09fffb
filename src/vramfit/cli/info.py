"""The commands that describe vramfit's world: gpus and schema."""

import os
from typing import Annotated

from typer import Argument

from vramfit.cli import options as o
from vramfit.cli.output import emit, show, width
from vramfit.errors import HardwareError, InputError
from vramfit.report.documents import json_text


def gpus(as_json: o.AsJson = False) -> None:
    """List the cards that --gpu can name, and the local ones."""
    from vramfit.hardware.catalog import catalog
    from vramfit.hardware.nvml import local_cards
    from vramfit.report.tables import gpu_lines

    try:
        cards = local_cards({**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})  # as nvidia-smi
        local, error = cards.gpus, " ".join(cards.notes) or None
    except HardwareError as cause:
        local, error = (), cause.message
    if not as_json:
        show(gpu_lines(local, error, width()))
        return
    fields = "name", "capability", "total_bytes", "link"
    known = [
        {f: getattr(e.gpu, f) for f in fields} | {"measured": e.measured, "aliases": e.aliases}
        for e in catalog()
    ]
    emit(json_text({"catalog": known, "local": local, "local_error": error}))


def schema(
    document: Annotated[
        str,
        Argument(
            help="check, fit, explain, error, gate-report (`gate --json`) or gate (vramfit.yaml)."
        ),
    ] = "check",
) -> None:
    """Print the JSON Schema of a document."""
    from vramfit.gate.file import GateFile
    from vramfit.report.schemas import SCHEMAS, schema_of

    kinds = {**SCHEMAS, "gate": GateFile}
    if document not in kinds:
        raise InputError(
            f"There is no schema named {document!r}.", f"Choose from {', '.join(kinds)}."
        )
    emit(json_text(schema_of(kinds[document])))
