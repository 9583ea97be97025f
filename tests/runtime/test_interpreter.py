"""A small first job interprets its kernels, and gets the bits that compiled ones give."""

import random
import sys

import numpy as np
import pytest

import snugfit
from benchmarks import process
from snugfit.runtime import interpreter

pytestmark = pytest.mark.slow

COMPILED = """
from snugfit.__main__ import main
from snugfit.runtime import interpreter
interpreter.MOST_BYTES = 0
main()
"""


def table(rows, seed=0):
    """With quotes, line breaks, accents, padding, missing cells, dates, ids and sentences."""
    draw, lines = random.Random(seed), ["id,city,size,price,day,note,y"]
    cities = ["Oslo", " oslo", "ZÜRICH", '"a, ""b"""', '"two\nlines"', "", "N/A", "3.0", "x" * 70]
    for row in range(rows):
        city, size = draw.choice(cities), draw.choice(["", "-3", "+.5", "1e3", "12.250"])
        note = " ".join(draw.choices(["good", "bad", "très", "slow", "very", "new", "old"], k=6))
        day, price = f"2024-{draw.randint(1, 12):02}-{draw.randint(13, 28)}", draw.gauss(0, 1)
        y = price + ("bad" in note) + draw.gauss(0, 1) > 1
        lines.append(f"u{row % 300},{city},{size},{price:.{row % 18}f},{day},{note},{int(y)}")
    return "\r\n".join(lines) + "\r\n"


def libsvm(rows, seed=0):
    draw, lines = random.Random(seed), []
    for _ in range(rows):
        values = draw.choices(["1", "-2.5", "3e-2", ".1234567890123456789", "7E-30"], k=5)
        entries = map("{}:{}".format, draw.sample(range(1, 400), 5), values)
        lines.append(f"{draw.choice(['+1', '-1'])} qid:3 {' '.join(entries)} # a comment")
    return "\n".join(lines)


@pytest.mark.parametrize(
    "name, text, options",
    [
        ("wide.csv", table(600), ["--target", "y", "--ignore", "note"]),
        ("narrow.csv", table(200), ["--target", "y", "--ignore", "id,note"]),
        ("rows.svm", libsvm(500), []),
    ],
    ids=["wide", "narrow", "libsvm"],
)
def test_a_small_first_fit_compiles_nothing_and_gives_the_same_bits(tmp_path, name, text, options):
    (data := tmp_path / name).write_bytes(text.encode())
    train = ["train", data, *options, "--out"]
    fresh = {"NUMBA_CACHE_DIR": tmp_path / "kernels", "SNUGFIT_CACHE_DIR": tmp_path / "cache"}
    first = process.snugfit(*train, tmp_path / "interpreted", env=fresh).checked()
    assert "Compiling" not in first.stderr
    assert not list(tmp_path.rglob("*.nbc"))
    process.run(sys.executable, "-c", COMPILED, *train, tmp_path / "compiled").checked()
    ours, theirs = snugfit.load(tmp_path / "interpreted"), snugfit.load(tmp_path / "compiled")
    assert np.count_nonzero(theirs.coef_) > 10
    np.testing.assert_array_equal(ours.coef_, theirs.coef_)
    assert (ours.intercept_, ours.gap_) == (theirs.intercept_, theirs.gap_)


def test_words_are_interpreted_into_the_same_store(tmp_path):
    (data := tmp_path / "words.csv").write_bytes(table(300).encode())
    convert = ["convert", data, "--target", "y", "--text", "note", "--out"]
    fresh = {"NUMBA_CACHE_DIR": tmp_path / "kernels", "SNUGFIT_CACHE_DIR": tmp_path / "cache"}
    process.snugfit(*convert, tmp_path / "interpreted", env=fresh).checked()
    assert not list(tmp_path.rglob("*.nbc"))
    process.run(sys.executable, "-c", COMPILED, *convert, tmp_path / "compiled").checked()
    assert (tmp_path / "interpreted").read_bytes() == (tmp_path / "compiled").read_bytes()


MUCH_WORK = """
import sys, numpy as np, scipy.sparse, snugfit
from snugfit.runtime import interpreter
X = scipy.sparse.random_array((600, 300), density=0.02, rng=0, format="csr")
y = np.arange(600) % 2
interpreter.MOST_SECONDS = float(sys.argv[1])
print(snugfit.LogisticRegression(verbose=1, random_state=0).fit(X, y).coef_.tobytes().hex())
"""


def test_small_input_that_proves_to_be_much_work_is_compiled_on_the_way(tmp_path):
    def fit(allowance):
        fresh = {"NUMBA_CACHE_DIR": tmp_path}
        return process.run(sys.executable, "-c", MUCH_WORK, allowance, env=fresh).checked()

    patient, impatient = fit("inf"), fit(0.01)
    assert "Compiling" not in patient.stderr
    assert "Compiling" in impatient.stderr
    assert patient.stdout == impatient.stdout


def test_a_larger_first_job_compiles_and_says_so(tmp_path):
    (data := tmp_path / "rows.svm").write_text(libsvm(interpreter.MOST_BYTES // 50))
    fresh = {"NUMBA_CACHE_DIR": tmp_path / "kernels"}
    ran = process.snugfit("convert", data, "--out", tmp_path / "store", env=fresh)
    assert "Compiling kernels" in ran.checked().stderr
    assert list(tmp_path.rglob("*parse*.nbc"))
