import numpy as np
import pytest
import scipy.sparse

import snugfit
from snugfit import Dataset, InputError, LogisticRegression, convert
from snugfit.data.labels import LabelCounts
from snugfit.data.opening import open_source
from snugfit.data.rows import Rows
from snugfit.data.source import Block
from snugfit.data.store import writer
from snugfit.data.store.writer import EncodedBlock, StoreWriter
from snugfit.data.windows import shuffled
from snugfit.runtime.job import start_job
from tests.helpers import assert_same_matrix, problem, read_all


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_blocks_of_different_types_come_back_exactly(tmp_path, form):
    pattern = problem(rows=1024, sparse=True)[0].toarray() != 0
    X = np.vstack([pattern * value for value in (1, 200, 0.5, 0, 0.1, 1e300)])
    y = np.repeat([1, -1, 300, 0.5, 0.1, 1], 1024)
    read, labels = read_all(convert(form(X), y, out=tmp_path / "store"))
    assert_same_matrix(read, X)
    np.testing.assert_array_equal(labels, y)


def test_ones_and_small_indices_take_two_bytes_an_entry(tmp_path):
    X = scipy.sparse.csr_matrix(np.ones((2000, 100)))
    convert(X, np.zeros(2000), out=tmp_path / "store")
    assert (tmp_path / "store").stat().st_size < 2.1 * X.nnz


def test_words_as_labels_survive(tmp_path):
    X, y = problem()
    words = np.where(y > 0, "yes", "no")
    stored = LogisticRegression(random_state=0).fit(convert(X, words, out=tmp_path / "store"))
    direct = LogisticRegression(random_state=0).fit(X, words)
    assert stored.classes_.tolist() == ["no", "yes"]
    np.testing.assert_array_equal(stored.coef_, direct.coef_)


@pytest.mark.slow
def test_any_flipped_byte_or_cut_is_noticed(tmp_path):
    path = tmp_path / "store"
    convert(*problem(rows=4, features=3, sparse=True), out=path)
    whole = path.read_bytes()
    for at in range(8, len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=r"damaged|Upgrade snugfit"):
                read_all(Dataset(path))


@pytest.mark.parametrize(
    ("offsets", "indices"), [([0, 1, 2], [0, 9]), ([0, 9, 2], [0, 1]), ([1, 1, 2], [0, 1])]
)
def test_right_checksums_do_not_get_a_wrong_block_to_a_kernel(tmp_path, offsets, indices):
    with (tmp_path / "store").open("wb") as file:
        writer = StoreWriter(file)
        writer.append(
            EncodedBlock.of(Block(Rows(np.array(offsets), np.array(indices), None), np.ones(2)))
        )
        writer.finish(dense=False, columns=2, labels=LabelCounts())
    with pytest.raises(InputError, match="block 0 makes no sense"):
        read_all(Dataset(tmp_path / "store"))


@pytest.mark.parametrize(("blocks", "count"), [(1, 1), (1, 4), (10, 10), (100, 10), (101, 16)])
def test_shuffling_uses_each_block_once_and_spreads_each_window(blocks, count):
    windows = shuffled(blocks, count, np.random.default_rng(0))
    assert len(windows) == count
    assert sorted(np.concatenate(windows)) == list(range(blocks))
    for window in windows:
        assert blocks // count <= window.size <= -(-blocks // count)
        assert abs((window < blocks / 2).sum() - window.size / 2) <= 1


@pytest.mark.parametrize("sparse", [False, True])
def test_far_into_a_store_blocks_are_joined_and_the_rows_stay_the_same(
    monkeypatch, tmp_path, sparse
):
    X, y = problem(rows=40_000, features=4, sparse=sparse)
    (X.data if sparse else X)[-9000:-3000] = 1  # these blocks have other types
    monkeypatch.setattr(writer, "LEAST_BLOCKS", 3)
    store = snugfit.convert(X, y, out=tmp_path / "store")
    with start_job() as job, open_source(store, None, job) as source:
        assert source.block_rows[0] <= 1024 < 4096 < source.block_rows.max() <= 8192
    found, labels = read_all(store)
    assert_same_matrix(found, X)
    np.testing.assert_array_equal(labels, y)
