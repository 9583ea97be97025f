"""A page's interpreter. It imports little, since pages state memory limits."""

import json
import subprocess
import sys
import traceback
import types
from pathlib import Path

root, page, place, steps = json.loads(Path(sys.argv.pop()).read_text())
this, main = sys.modules["__main__"], types.ModuleType("__main__")
sys.modules["__main__"] = main  # pickle looks there for what the page defines


def run(action, line, code, path):
    placed = "\n" * line + code  # so that errors give the page's line numbers
    if action == "setup":
        sys.path.append(root)
        main.__file__ = path
        exec(compile(code, path, "exec"), vars(main))
        del main.__file__
        sys.path.remove(root)
    elif action == "save":
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(code, encoding="utf-8")
    elif action == "python":
        exec(compile(placed, page, "exec"), vars(main))
    else:
        script = """trap 'echo "$0:$LINENO: $BASH_COMMAND: status $?" >&2' ERR""" + placed
        if status := subprocess.call(["bash", "-euo", "pipefail", "-c", script, page]):
            raise ChildProcessError(f"bash ended with status {status}")


for action, line, code, path in steps:
    where = f"{path if action == 'setup' else page}:{line or 1}"
    Path(place).write_text(where)
    print(f"\n--- {where}")
    must_fail = action != "save" and code.startswith("# Fails")
    try:
        run(action, line, code, path)
    except Exception as error:
        if not must_fail or isinstance(error, NameError | SyntaxError | ImportError):
            raise
        traceback.print_exception(error, limit=0)
    else:
        if must_fail:
            sys.exit("The block says that it fails, and it did not.")
Path(place).write_text("")
