import re

import numpy as np
import pyarrow
import pytest
import scipy.sparse
from sklearn.datasets import load_svmlight_file

from snugfit import Dataset, InputError
from snugfit.data.libsvm import convert, parser
from tests.helpers import assert_same_matrix, problem, read_all, write_libsvm

CLEAN = "1 1:0.5 3:2\n-1 2:-1.25\n-1\n1 1:1 2:1 3:100\n"
MATRIX, LABELS = [[0.5, 0, 2], [0, -1.25, 0], [0, 0, 0], [1, 1, 100]], [1, -1, -1, 1]
SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "bom": "\ufeff" + CLEAN,
    "tabs and padding": CLEAN.replace(" ", " \t ").replace("\n", " \n  "),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n \n"),
    "comments": "# título 1:2\n" + CLEAN.replace("\n", "# 9:9\n"),
    "qid": "1 qid:7 1:0.5 3:2\n-1 qid:7 2:-1.25\n-1 QID:8\n1 qid:8 1:1 2:1 3:100\n",
    "zero-based": "1 0:0.5 2:2\n-1 1:-1.25\n-1\n1 0:1 1:1 2:100\n",
    "unsorted": "1 3:2 1:0.5\n-1 2:-1.25\n-1\n1 2:1 3:100 1:1\n",
    "numbers": "+1 01:.5 3:2.\n-1.0 2:-125E-2\n-1e0\n1.000 1:+1 2:0.1e+1 3:1e2\n",
}


def _file(tmp_path, text, name="data.svm"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize("chunk_bytes", [4, 7, 2**20])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_matrix(tmp_path, monkeypatch, spelling, chunk_bytes):
    monkeypatch.setattr(convert, "CHUNK_BYTES", chunk_bytes)
    X, y = read_all(Dataset(_file(tmp_path, SPELLINGS[spelling])))
    assert (X.toarray().tolist(), y.tolist()) == (MATRIX, LABELS)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_file_of_many_chunks_matches_scikit_learn(tmp_path, n_jobs):
    path = write_libsvm(tmp_path / "data.svm", *problem(rows=6000, features=100, sparse=True))
    assert path.stat().st_size > 3 * convert.CHUNK_BYTES
    (X, y), (expected_X, expected_y) = (
        read_all(Dataset(path), n_jobs=n_jobs),
        load_svmlight_file(path),
    )
    assert_same_matrix(X, expected_X)
    np.testing.assert_array_equal(y, expected_y)


def test_values_are_rounded_exactly_as_python_rounds_them(tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=3000) * 10.0 ** rng.integers(-30, 30, 3000)
    words = [f"{x:.{rng.integers(20)}{rng.choice(list('efg'))}}" for x in numbers]
    words += ["9007199254740993", "4.9e-324", "1.7976931348623157e308", "0." + "0" * 400 + "1e401"]
    X, _ = read_all(Dataset(_file(tmp_path, "".join(f"1 1:{word}\n" for word in words))))
    assert X.toarray().ravel().tolist() == list(map(float, words))


@pytest.mark.parametrize("digits", range(1, 11))
def test_indices_of_every_length_up_to_the_end_of_the_text(digits):
    index = int("1908273645"[:digits])
    for pair in (f"{index}:1", f"{index:010}:1", f"{index}:1 #padding"):
        text = np.frombuffer(f"1 {pair}\n".encode(), np.uint8)
        rows, _, fault, _ = parser.parse(
            text, 2**31 - 1, out := parser.ParseBuffers.for_text(text.size)
        )
        assert (rows, fault, out.indices[0]) == (1, parser.ParseFault.NONE, index)


def test_a_shuffled_line_longer_than_a_chunk(tmp_path):
    indices = np.random.default_rng(0).permutation(300_000) + 1
    line = " ".join(f"{index}:{index}" for index in indices)
    X, y = read_all(Dataset(_file(tmp_path, f"0 1:7\n1 {line}\n0 2:7\n")))
    np.testing.assert_array_equal(X[1].toarray()[0], np.arange(1, 300_001))
    assert (X[0, 0], X[2, 1], y.tolist()) == (7, 7, [0, 1, 0])


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("BZ2", "bz2"), ("zst", "zstd")])
def test_compressed_files_of_several_members(tmp_path, suffix, codec):
    sink = pyarrow.BufferOutputStream()
    with pyarrow.CompressedOutputStream(sink, codec) as stream:
        stream.write(CLEAN.encode())
    packed = sink.getvalue().to_pybytes()
    X, _ = read_all(Dataset(_file(tmp_path, packed * 2, f"two.{suffix}")))
    assert X.toarray().tolist() == MATRIX * 2
    with pytest.raises(InputError, match=f"cut.{suffix} cannot be read as {codec}"):
        read_all(Dataset(_file(tmp_path, packed[:-6], f"cut.{suffix}")))
    with pytest.raises(InputError, match="If it is compressed"):
        read_all(Dataset(_file(tmp_path, packed, "unnamed.svm")))


def test_several_files_share_one_numbering(tmp_path):
    paths = [_file(tmp_path, "1 1:5", "a.svm"), _file(tmp_path, "", "b.svm")]
    paths.append(_file(tmp_path, "0 0:6 2:7\n", "c.svm"))
    _file(tmp_path, "not data", "_SUCCESS")
    for source in (paths, tmp_path, tmp_path / "*.svm"):
        assert read_all(Dataset(source))[0].toarray().tolist() == [[0, 5, 0], [6, 0, 7]]


def test_zero_based_can_be_stated(tmp_path):
    X, _ = read_all(Dataset(_file(tmp_path, CLEAN), zero_based=True))
    assert_same_matrix(X, scipy.sparse.hstack([np.zeros((4, 1)), scipy.sparse.csr_matrix(MATRIX)]))
    with pytest.raises(InputError, match="has the index 0"):
        read_all(Dataset(_file(tmp_path, "1 0:1"), zero_based=False))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2:nan", 'the value in "2:nan" is not a finite number'),
        ("1 2:1e999", 'the value in "2:1e999"'),
        ("1 2:0,5", 'the value in "2:0,5"'),
        ("1 2: 3", 'the value in "2:"'),
        ("1 2:1e", 'the value in "2:1e"'),
        ("1 2:0x10", 'the value in "2:0x10"'),
        ("1 2:3:4", 'the value in "2:3:4"'),
        ("1 2", '"2" is not an index:value pair'),
        ("1 -2:1", '"-2:1" is not'),
        ("1 2.5:1", '"2.5:1" is not'),
        ("1 qid:3x 2:1", '"qid:3x" is not'),
        ("1 \x1b[2J:1", '"\\x1b[2J:1" is not'),
        ("nan 2:1", 'the label "nan"'),
        ("1,2 2:1", 'the label "1,2"'),
        ("click price", 'the label "click"'),
        ("1 4:1 2:1 4:2", "index 4 appears twice"),
        ("1 2147483648:1", "past the limit of 2,147,483,647"),
        ("1 18446744073709551617:1", "past the limit"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, monkeypatch, line, message, newline):
    monkeypatch.setattr(convert, "CHUNK_BYTES", 13)
    text = f"# title\n\n{CLEAN * 3}{line}\n1 also:bad\n".replace("\n", newline)
    files = [_file(tmp_path, CLEAN, "good.svm"), _file(tmp_path, text, "bad.svm")]
    with pytest.raises(InputError, match=f"bad.svm, line 15: .*{re.escape(message)}"):
        read_all(Dataset(files))


def test_utf_16_is_named(tmp_path):
    with pytest.raises(InputError, match="line 1: this is not UTF-8"):
        read_all(Dataset(_file(tmp_path, CLEAN.encode("utf-16"))))


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 5: the line is longer than the limit of 16MiB"):
        read_all(Dataset(_file(tmp_path, CLEAN + "1 " * 9_000_000)))
