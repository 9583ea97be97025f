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


MANY_SMALL_FITS = """
import sys, snugfit
from snugfit.memory import meter
from snugfit.runtime import interpreter
def fit(limit):
    model = snugfit.LogisticRegression(memory_limit=limit, verbose=1, random_state=0)
    with open(sys.argv[1], "a") as file:  # so that it is read again
        file.write("\\n")
    return model.fit(snugfit.Dataset(sys.argv[1])).coef_.tobytes()
first = fit("auto")
interpreter.MOST_SECONDS, limit = 0.01, meter.resident() + int(sys.argv[2]) * 10**6
assert all(fit(limit) == first for _ in range(4))
print(limit)
"""


@pytest.mark.parametrize("room", [45, 85, 250])
def test_a_limit_that_has_held_one_small_fit_holds_any_number(tmp_path, room):
    (data := tmp_path / "rows.svm").write_text(libsvm(100))
    fresh = {"NUMBA_CACHE_DIR": tmp_path / "kernels"}
    ran = process.run(sys.executable, "-c", MANY_SMALL_FITS, data, room, env=fresh).checked()
    assert ran.peak <= int(ran.stdout)
    assert ("Compiling" in ran.stderr) == (room == 250)
    assert "no room to compile" in ran.stderr or room == 250


OTHER_FORMS = """
import sys, pandas, snugfit
from snugfit.runtime import interpreter
interpreter.MOST_BYTES = int(sys.argv[2])
frame = pandas.read_csv(sys.argv[1]).drop(columns=["id", "note"])
frame.to_parquet(parquet := sys.argv[1] + ".parquet")
frame.to_csv(packed := sys.argv[1] + ".gz", index=False)
for source in frame, parquet, packed:
    model = snugfit.LogisticRegression(random_state=0).fit(snugfit.Dataset(source, target="y"))
    print(model.coef_.tobytes().hex())
"""


def test_small_frames_and_compressed_files_are_interpreted_too(tmp_path):
    (data := tmp_path / "rows.csv").write_bytes(table(200).encode())
    program = sys.executable, "-c", OTHER_FORMS, data
    first = process.run(*program, interpreter.MOST_BYTES, env={"NUMBA_CACHE_DIR": tmp_path})
    assert not list(tmp_path.rglob("*.nbc"))
    assert first.checked().stdout == process.run(*program, 0).checked().stdout


def test_a_larger_first_job_compiles_and_says_so(tmp_path):
    (data := tmp_path / "rows.svm").write_text(libsvm(interpreter.MOST_BYTES // 50))
    fresh = {"NUMBA_CACHE_DIR": tmp_path / "kernels"}
    ran = process.snugfit("convert", data, "--out", tmp_path / "store", env=fresh)
    assert "Compiling kernels" in ran.checked().stderr
    assert list(tmp_path.rglob("*parse*.nbc"))
