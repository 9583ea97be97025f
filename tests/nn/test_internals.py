import ast
from pathlib import Path

import snugfit.nn

OF_PYTHON = {"_replace", "_asdict", "_fields", "_getframe", "_current_frames"}


def _private_names(tree):
    defined = {each.name for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
    own = [
        x for x in ast.walk(tree) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)
    ]
    defined |= {each.attr for each in own} | OF_PYTHON
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names = [*node.module.split("."), *(each.name for each in node.names)]
        yield from (x for x in names if x[0] == "_" and x[-2:] != "__" and x not in defined)


def test_only_one_module_uses_pytorchs_private_names():
    folder = Path(snugfit.nn.__file__).parent
    found = {
        (file.name, name)
        for file in folder.rglob("*.py")
        for name in _private_names(ast.parse(file.read_text()))
    }
    assert ("internals.py", "_version") in found
    others = {each for each in found if each[0] != "internals.py"}
    assert others == {("hugging_face.py", "_model_mapping")}  # which is Transformers'
