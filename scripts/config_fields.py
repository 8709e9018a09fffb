"""The config fields that vramfit may read: every name that the model package quotes.

tests/model/test_config.py checks that no field which is really read is missing.
"""

import ast
from pathlib import Path

import vramfit.model

_MODEL_PACKAGE = Path(vramfit.model.__file__).parent
PACKAGE = _MODEL_PACKAGE.parent

FIELDS = {
    node.value
    for path in _MODEL_PACKAGE.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier()
} | {"full_attention", "sliding_attention", "chunked_attention"}
