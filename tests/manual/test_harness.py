import pytest

from tests.manual.harness import HERE, PageError, run_page
from tests.platforms import posix_only


def fenced(language, *lines):
    return "\n".join([f"```{language}", *lines, "```", ""])


def run(folder, *blocks, setup=None):
    page = folder / "page.md"
    page.write_text("# Title\n\n" + "".join(blocks))
    return run_page(page, folder, setup)


@posix_only
def test_blocks_share_a_folder_an_interpreter_and_the_setup(tmp_path):
    setup = tmp_path / "setup.py"
    setup.write_text("import os\nsix = 6\nos.environ['SEVEN'] = '7'")
    printed = run(
        tmp_path,
        fenced("python", "# double.py", "import sys", "print(2 * int(sys.argv[1]))"),
        fenced("sh", "python double.py $SEVEN > doubled"),
        fenced("python", "fourteen = int(open('doubled').read())"),
        fenced("text", "not code"),
        fenced("sh", "# Fails, as it should", "false"),
        "- In a list:\n\n  ```python\n  print('product', six * fourteen)\n  ```\n",
        setup=setup,
    )
    assert "product 84" in printed


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (fenced("python", "x = 1", "x / 0"), r'page.md", line 8.*ZeroDivisionError'),
        (fenced("python", "raise SystemExit"), "status 0"),
        (fenced("sh", "true", "false", "true"), "page.md:8: false"),
        (fenced("sh", "false | cat"), "status 1"),
        (fenced("python", "# Fails", "pass"), "it did not"),
        (fenced("python", "# Fails", "misspelt"), "NameError"),
        (fenced("python", "# unused.py", "1 / 0"), "no later block uses unused.py"),
        (fenced("pyhton", "pass"), "'pyhton' cannot be run"),
        (fenced("{code-block} python", "pass"), "cannot be run"),
        (fenced("", "pass"), "cannot be run"),
        ("    indented()\n", "cannot be run"),
    ],
)
@posix_only
def test_a_broken_block_fails_with_its_page_and_line(tmp_path, block, message):
    with pytest.raises(PageError, match=f"(?s)^[^\n]*page.md:6: .*{message}"):
        run(tmp_path, fenced("python", "pass"), block)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("make clean", "make claen"),
        ("pip install '.[torch]'", "pip install ./elsewhere"),
        ("pytest tests/manual/test_harness.py", "pytest tests/manual/test_harnesses.py"),
        ("python -m benchmarks.gpu_check", "python -m benchmarks.missing"),
    ],
)
@posix_only
def test_a_dry_run_still_tells_right_from_wrong(tmp_path, right, wrong):
    blocks = fenced("sh", right), fenced("sh", wrong)
    with pytest.raises(PageError, match=r"^[^\n]*page.md:6: "):
        run(tmp_path, *blocks, setup=HERE / "setups" / "contributing.py")
