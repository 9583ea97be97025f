import ast
from collections import defaultdict
from pathlib import Path

import pytest

import snugfit


@pytest.mark.slow
def test_no_class_name_is_used_twice():
    """So that a search for a name, or a traceback that has it, leads to one place."""
    root, homes = Path(snugfit.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(root)))
    assert "Budget" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
