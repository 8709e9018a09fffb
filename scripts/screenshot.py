"""Redraw the README's picture from a real run.

python scripts/screenshot.py
"""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = 80
WORDS = (
    "check moonshotai/Kimi-K2.5 --gpu h100 --vllm 0.20.2 --tp 8 "
    "--kv-cache-dtype fp8 --gpu-memory-utilization 0.95 --max-num-seqs 16"
)


def main() -> None:
    ran = subprocess.run(
        [sys.executable, "-m", "vramfit", *WORDS.split()],
        cwd=ROOT / "fixtures" / "example-repo",
        env=os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "", "COLUMNS": str(COLUMNS)},
        capture_output=True,
        encoding="utf-8",
    )
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text(f"$ vramfit {WORDS}".replace(" --kv", " \\\n    --kv")))
    console.print(Text.from_ansi(ran.stdout.rstrip()))
    picture = console.export_svg(title="vramfit", theme=MONOKAI, unique_id="report")
    # The picture must not fetch a font from another site.
    (ROOT / "docs" / "report.svg").write_text(
        re.sub(r"@font-face \{.*?\}", "", picture, flags=re.S)
    )


if __name__ == "__main__":
    main()
