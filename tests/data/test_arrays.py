import numpy as np
import pytest
import scipy.sparse

from snugfit import InputError, convert
from tests.helpers import assert_same_matrix, problem, read_all


def _with_wide_indices(X):
    X = scipy.sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


FORMS = {
    "float64": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "int": lambda X: X.astype(int),
    "big-endian": lambda X: X.astype(">f8"),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "lists": np.ndarray.tolist,
    "objects": lambda X: X.astype(object),
    "csr": scipy.sparse.csr_matrix,
    "csr, 64-bit": _with_wide_indices,
    "csc": scipy.sparse.csc_array,
    "coo": scipy.sparse.coo_matrix,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form):
    X, y = problem(rows=2500, sparse=True)
    X = np.round(X.toarray() * 100)
    read, labels = read_all(FORMS[form](X), y)
    assert_same_matrix(read, X)
    np.testing.assert_array_equal(labels, y)


@pytest.mark.parametrize(
    "values", [[1.0, 2.0, 4.0, 8.0], [1.0, 1.0, 1.0, 1.0], [0.5, 1.0, 0.5, 1.0]]
)
def test_repeated_columns_are_summed_and_the_callers_matrix_is_left_alone(tmp_path, values):
    X = scipy.sparse.csr_matrix((values, [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3))
    read, _ = read_all(X)
    assert read.nnz == 3
    np.testing.assert_array_equal(read.toarray(), X.toarray())
    assert_same_matrix(read_all(convert(X, out=tmp_path / "store"))[0], read)
    assert X.indices.tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("form", ["float32", "csr"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_what_is_not_finite_is_located(form, value, word):
    X = np.ones((3000, 4))
    X[2500, 3] = value
    with pytest.raises(InputError, match=f"row 2500, column 3: the value is {word}"):
        read_all(FORMS[form](X))


def test_an_index_outside_the_shape_never_reaches_a_kernel():
    X = scipy.sparse.identity(3, format="csr")
    X.indices[1] = 10**6
    with pytest.raises(InputError, match="outside"):
        read_all(X)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.ones(3), None, "1 dimensions"),
        ("clicks.svm", None, "snugfit.Dataset"),
        (np.ones((0, 3)), None, "empty"),
        (np.ones((3, 2), complex), None, "real numbers"),
        ([[1, 2], [3]], None, "not a table"),
        (np.ma.masked_equal(np.eye(2), 0), None, "masked"),
        (np.ones((3, 2)), [1, 0], "one label for each"),
        (np.ones((3, 2)), np.array(["a", None, "b"]), "y, row 1: the label is None"),
        (np.ones((3, 2)), np.ma.masked_equal([0, 1, 2], 2), "masked labels"),
    ],
)
def test_unusable_arrays(X, y, message):
    with pytest.raises(InputError, match=message):
        read_all(X, y)
