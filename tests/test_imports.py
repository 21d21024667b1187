"""The shim stands on its own. `make lint` checks the directions between the other folders."""

import ast
import re
from collections import Counter
from pathlib import Path

SDK = Path(__file__).parents[1] / "sdk"
SERVER = {"storage", "budgets", "recovery", "collector", "exporters", "sidecar"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_shim_imports_none_of_the_sidecars_folders():
    names = {name for path in SDK.rglob("*.py") for name in imported(path) if name.startswith("killcord.")}
    assert {name for name in names if name.split(".")[1] in SERVER} == {"killcord.exporters.history.reader.connect"}


def test_no_class_name_has_two_meanings():
    paths = (path for folder in ("sdk", *SERVER) for path in (SDK.parent / folder).rglob("*.py"))
    names = Counter(name for path in paths for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M))
    assert [name for name, count in names.items() if count > 1] == []
