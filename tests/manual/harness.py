"""Runs the code blocks of a Markdown page, as a reader who copies them one by one would.

The blocks run in order, in one empty folder. A block's language says what is done with it:

- `python` blocks share one fresh interpreter.
- Each `sh` block runs in its own `bash -euo pipefail`, with this environment's programs on PATH.
  It sees the interpreter's folder and `os.environ`, but no earlier block's `cd` or `export`.
- A block of any language whose first line is a comment holding just a file name, as `# train.py`
  or `-- query.sql`, is saved under that name instead. A later block must name or import it.
- `text` blocks are output or diagrams, and the `DIRECTIVES` are Sphinx's. Neither is run.
- Any other language is an error, and so is a block without one.

A block whose first line starts with `# Fails` shows an error, and must end in one.

A page may assume files and objects. `setups/<name>.py` makes them, if it exists, by running first
in the page's interpreter. The name of docs/how-to/read-data.md is `how_to_read_data`, and that of
README.md is `readme`. A setup may import from the repository, as `tests.helpers`. A page may not.
A page that installs or runs `make` needs a setup that calls `dry_run.enter_clone`.

To run one page and see what it prints: `pytest tests/manual -s -k how_to_read_data`.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DIRECTIVES = {"{toctree}", "{include}", "{eval-rst}"}
FILE_NAME = re.compile(r"(?:#|--|//) *([\w./-]*\w\.[A-Za-z]\w*) *\n")
HANG_SECONDS = 900


class PageError(Exception):
    """A block is malformed or has failed. The message starts with its page and line."""


class Step(NamedTuple):
    action: str  # "setup", "save", "python" or "sh"
    line: int  # of the opening fence
    code: str
    path: str = ""  # of the setup, or of the file to save


def pages():
    found = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
    return {name_of(page): page for page in found}


def name_of(page):
    parts = page.relative_to(ROOT).with_suffix("").parts
    return "_".join(parts).removeprefix("docs_").replace("-", "_").lower()


def steps_of(page):
    steps = []
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type not in ("fence", "code_block"):
            continue
        line, language = token.map[0] + 1, token.info.strip().partition(" ")[0]
        if language == "text" or language in DIRECTIVES:
            continue
        if language and (named := FILE_NAME.match(token.content)):
            steps.append(Step("save", line, token.content, named[1]))
        elif language in ("python", "sh"):
            steps.append(Step(language, line, token.content))
        else:
            raise PageError(
                f"{page}:{line}: a block in the language {language!r} cannot be run. Mark it as "
                "python, sh or text, or start it with a comment that holds a file name."
            )
    for index, step in enumerate(steps):
        if step.action == "save" and not _is_used(Path(step.path), steps[index + 1 :]):
            raise PageError(f"{page}:{step.line}: no later block uses {step.path}.")
    return steps


def _is_used(path, later):
    use = rf"{re.escape(path.name)}|(import|from|-m) {re.escape(path.stem)}\b"
    return any(re.search(use, step.code) for step in later)


def run_page(page, folder, setup=None):
    """Returns all that the page printed."""
    steps = steps_of(page)
    if not steps:
        return ""
    if setup:
        steps.insert(0, Step("setup", 0, setup.read_text(encoding="utf-8"), str(setup)))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    # Files and not pipes, which a server that a page leaves running would hold open.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        orders, place, printed = (Path(scratch, name) for name in ("orders", "place", "printed"))
        orders.write_text(json.dumps([str(ROOT), str(page), str(place), steps]))
        place.write_text(f"{page}:1")
        # With -c there is no main file for the workers of Dask or a DataLoader to run again.
        command = [sys.executable, "-c", (HERE / "interpreter.py").read_text(), orders]
        with printed.open("wb") as output:
            status = _run(command, folder, environment, output)
        transcript = printed.read_text(encoding="utf-8", errors="replace")
        stopped_at = place.read_text()
        if status != 0 or stopped_at:
            ending = "hung" if status is None else f"ended the page with status {status}"
            raise PageError(f"{stopped_at or page}: this block {ending}.\n{transcript[-8000:]}")
    return transcript


def _run(command, folder, environment, output):
    process = subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        return process.wait(HANG_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
        process.wait()
