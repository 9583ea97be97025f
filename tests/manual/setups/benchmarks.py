import re
from pathlib import Path

from benchmarks.__main__ import BENCHMARKS
from tests.manual.dry_run import enter_clone

enter_clone()

# A dry run stops before it looks at the names.
page = Path("docs/benchmarks.md").read_text(encoding="utf-8")
named = " ".join(re.findall(r'(?:-m benchmarks |ARGS="?)((?:[a-z][a-z-]* ?)+)', page)).split()
unknown = set(named) - BENCHMARKS.keys()
assert named and not unknown, f"There is no benchmark named {unknown}"
