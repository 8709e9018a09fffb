"""The variables that a release reads, and the architectures and connectors that it registers."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from vllm_tables.flags import NO_DEFAULT, Setting
from vllm_tables.source import Source

NOT_SERVED = ("_PREVIOUSLY_SUPPORTED_MODELS", "_OOT_SUPPORTED_MODELS")
BREAKABLE_LISTS = re.compile("BREAKABLE|_QWEN3_5_ARCHITECTURES")
POOLING_TABLES = ("EMBEDDING", "LATE_INTERACTION", "REWARD", "CLASSIFICATION")
DIRECT_READ = re.compile(r"""os\.(?:environ\.get|getenv)\(\s*["']([A-Z]\w+)["']""")


def variables_of(source: Source) -> Iterator[Setting]:
    names, defaults = set(), {}
    for node in ast.walk(source.tree("envs.py")):
        if not isinstance(node, ast.AnnAssign):
            continue
        name = ast.unparse(node.target)
        if name == "environment_variables":
            names |= {key.value for key in node.value.keys}
        with suppress(ValueError, TypeError):
            defaults[name] = ast.literal_eval(node.value)
    for path, text in source.texts.items():
        if path.name not in ("envs.py", "collect_env.py"):
            names.update(DIRECT_READ.findall(text))
    for name in names:
        yield Setting(name, "other", [], defaults.get(name, NO_DEFAULT))


def architectures_of(source: Source) -> dict[str, list[str]]:
    """What holds for each name in this release."""
    found: dict[str, list[str]] = {}
    for node in source.tree("model_executor/models/registry.py").body:
        if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.Dict):
            continue
        table = ast.unparse(node.targets[0])
        pools = any(word in table for word in POOLING_TABLES)
        for key, value in zip(node.value.keys, node.value.values, strict=True):
            if not isinstance(key, ast.Constant) or not table.endswith("_MODELS"):
                continue
            if table in NOT_SERVED:
                found.setdefault(key.value, ["removed"])
            elif key.value not in found or not pools:
                module, name = ast.literal_eval(value)
                text = source.texts.get(source.package / f"model_executor/models/{module}.py", "")
                traits = {
                    "adapts_vocabulary": module == "transformers"
                    or "embedding_modules = {\n" in text,
                    "registered": True,
                    "pooling": pools,
                    "on_transformers": module == "transformers",
                    "lacks_lora": source.lacks(name, "SupportsLoRA"),
                    "lacks_pipeline": source.lacks(name, "SupportsPP"),
                }
                found[key.value] = [trait for trait, holds in traits.items() if holds]
    for name in _breakable(source):
        found.get(name, []).append("breakable_graphs")
    return found


def connectors_of(source: Source) -> dict[str, list[str]]:
    found = {}
    for call in ast.walk(source.tree("distributed/kv_transfer/kv_connector/factory.py")):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "register_connector":
            name, _, class_name = map(ast.literal_eval, call.args)
            if f"{class_name}Upstream" in source.parents:  # vLLM's copy of a library's class
                class_name += "Upstream"
            found[name] = ["registered"]
            if not source.lacks(class_name, "SupportsHMA"):
                found[name].append("hybrid")
    return found


def _breakable(source: Source) -> set[str]:
    """Early releases list them in a condition, and later ones in a constant or two."""
    lists = []
    for node in ast.walk(source.tree("config/vllm.py")):
        if isinstance(node, ast.If) and "VLLM_USE_BREAKABLE_CUDAGRAPH" in ast.unparse(node.test):
            lists.append(node.test)
        elif isinstance(node, ast.Assign) and BREAKABLE_LISTS.search(ast.unparse(node.targets[0])):
            lists.append(node.value)
    return {name for node in lists for name in re.findall(r"'(\w+)'", ast.unparse(node))}
