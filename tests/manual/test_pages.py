"""Every code block of the manual runs. `harness.py` has the conventions."""

import pytest

from tests.manual.harness import HERE, pages, run_page
from tests.platforms import posix_only

PAGES = pages()


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
@posix_only
def test_page(name, tmp_path):
    setup = HERE / "setups" / f"{name}.py"
    print(run_page(PAGES[name], tmp_path, setup if setup.exists() else None))


def test_every_setup_has_its_page():
    assert {setup.stem for setup in HERE.glob("setups/[!_]*.py")} <= PAGES.keys()
