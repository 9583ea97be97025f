"""For the setups of pages whose commands would take too long, or would change the environment.

After `enter_clone()`, the page's folder is a copy of the repository, in which:

- `pip install` builds the package's metadata, and neither downloads nor installs anything.
- `make` finds its target and prints the recipe, without running it.
- `pytest` collects the tests that it is given, without running them.
- `python -m benchmarks...` imports that module and prints its `--help`.

Everything else runs for real.
"""

import os
import shutil
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
UNTRACKED = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "shared")
HELP_ONLY = """python() {
    if [[ "$*" == "-m benchmarks"* ]]; then set -- "$@" --help; fi
    command python "$@"
}"""


def enter_clone():
    shutil.copytree(ROOT, ".", ignore=UNTRACKED, dirs_exist_ok=True)
    Path(".bash_env").write_text(HELP_ONLY)
    os.environ.update(
        BASH_ENV=str(Path(".bash_env").resolve()),
        MAKEFLAGS="--just-print",
        PYTEST_ADDOPTS="--collect-only -qq",
        PIP_DRY_RUN="1",
        PIP_NO_DEPS="1",
        PIP_NO_INDEX="1",
        PIP_NO_BUILD_ISOLATION="0",  # pip reads this one the wrong way round
        # A virtual environment that the page makes stays empty, so it borrows these.
        PYTHONPATH=os.pathsep.join([str(ROOT / "src"), sysconfig.get_path("purelib")]),
    )
