"""NumPy arrays, memory maps and SciPy sparse matrices as blocks, without a copy of the whole."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from snugfit.data.dataset import is_frame
from snugfit.data.labels import LabelCounts
from snugfit.data.rows import Layout, Rows, kernel_type
from snugfit.data.source import (
    BLOCK_ENTRIES,
    BLOCK_ROWS,
    MAX_INDEX,
    Block,
    Runs,
    Source,
    block_starts,
    rows_per_block,
)
from snugfit.data.tensors import as_tensor, is_on_a_gpu, on_the_host
from snugfit.errors import InputError, NoRowsError
from snugfit.memory import mapped
from snugfit.memory.arrays import Array
from snugfit.runtime.job import TYPICAL_WORK_BYTES, Job
from snugfit.runtime.threads import ordered_map

_ROWS_AT_ONCE = 64 * BLOCK_ROWS  # when only offsets or labels are read
_BLOCKS_PER_CHECK = 32
_FLOAT_BYTES = _INDEX_BYTES = 8
_DENSE_BLOCK_BYTES = _FLOAT_BYTES * BLOCK_ENTRIES
_READ_BYTES_PER_ENTRY = 2 * (_FLOAT_BYTES + _INDEX_BYTES)  # as read, and as checked or summed
_MAPPED_ARRAYS = 4  # whose pages one read may bring in


class NotNumbersError(InputError, TypeError):
    """X cannot be read as numbers. It is also a TypeError, which scikit-learn's tools expect."""


def open_arrays(X: Any, y: Any, weights: Any, job: Job) -> Source:
    """Check `X` and `y` in one scan, and return them as a source. `y` and `weights` may be None."""
    source: ArraySource
    if scipy.sparse.issparse(X):
        source = _SparseSource(_as_csr(X, job))
    else:
        source = (
            _TensorSource(as_tensor(X, job)) if is_on_a_gpu(X) else _DenseSource(as_array(X, job))
        )
    if source.rows == 0 or source.features == 0:
        shape = (source.rows, source.features)
        lacking = "feature(s)" if source.rows else "sample(s)"
        raise (InputError if source.rows else NoRowsError)(
            f"X is empty: it has 0 {lacking} (shape={shape}) while a minimum of 1 is required."
        )
    source.attach_labels(y)
    source.attach_weights(weights)
    source.check(job)
    return source


class ArraySource(Source):
    """A source over the caller's own arrays. It holds the labels, and a subclass reads the rows."""

    name = "X"

    def __init__(self, parts: list[Array], starts: Array, entries: Array) -> None:
        if parts[0].dtype.kind not in "biuf":
            kind = "Complex data not supported. " * (parts[0].dtype.kind == "c")
            raise InputError(f"{kind}X holds {parts[0].dtype}, and only real numbers can be used.")
        self._parts = parts
        self._starts: list[int] = starts.tolist()
        self._y: Array | None = None
        self._weights: Array | None = None
        self.block_rows = np.diff(starts)
        self.block_entries = entries
        self.labels = LabelCounts()

    def attach_labels(self, y: Any) -> None:
        if y is None:
            self.labels.first_missing = "X, row 0"
            return
        if np.ma.is_masked(y):
            raise InputError("y has masked labels. Drop those rows.")
        if isinstance(y, str):
            raise InputError(
                f"y must hold the labels. For a column, pass Dataset(X, target={y!r}) alone."
            )
        y = np.asarray(y)
        if y.shape not in ((self.rows,), (self.rows, 1)):
            raise InputError(f"y has shape {y.shape}, but X needs one label for each of its "
                             f"{self.rows} rows.")  # fmt: skip
        self._y = y = y.reshape(self.rows)
        self._parts.append(y)
        for start in range(0, y.size, _ROWS_AT_ONCE):
            labels = mapped.read(y[start : start + _ROWS_AT_ONCE])
            try:
                self.labels.add(labels, lambda row, start=start: f"y, row {start + row}")  # type: ignore[misc]
            except TypeError:  # they cannot be sorted
                raise _odd_label(labels, start) from None

    def attach_weights(self, weights: Any) -> None:
        if weights is None:
            return
        weights = np.asarray(weights)
        if weights.shape not in ((), (self.rows,)) or weights.dtype.kind not in "biuf":
            raise InputError(f"sample_weight must hold one number for each of {self.rows} rows.")
        self._weights = np.broadcast_to(weights, self.rows)
        self._parts.append(weights)
        self.weighted = True
        for start in range(0, self.rows, _ROWS_AT_ONCE):
            some = mapped.read(self._weights[start : start + _ROWS_AT_ONCE])
            if not (valid := (some >= 0) & np.isfinite(some)).all():
                raise InputError(
                    f"sample_weight, row {start + valid.argmin()}: {some[valid.argmin()]} is no "
                    "weight. Give every row a number of 0 or more."
                )

    def check(self, job: Job) -> None:
        releasable = [mapped.is_releasable(part) for part in self._parts]
        self.held_bytes = sum(
            p.nbytes for p, r in zip(self._parts, releasable, strict=True) if not r
        )
        mapped_pages = _MAPPED_ARRAYS * mapped.TOUCH_BYTES if any(releasable) else 0
        self.read_bytes = _READ_BYTES_PER_ENTRY * int(self.block_entries.max()) + mapped_pages
        unread = sum(map(mapped.unread_bytes, self._parts))
        with job.budget.reserve(
            unread + self.read_bytes,
            "reading X",
            most=unread + job.threads * self.read_bytes,
            later=TYPICAL_WORK_BYTES,
        ) as granted:
            threads = (granted - unread) // max(1, self.read_bytes) or 1
            firsts = range(0, self.block_rows.size, _BLOCKS_PER_CHECK)
            all_ones = list(ordered_map(self._check_blocks, firsts, min(threads, len(firsts))))
        if all(all_ones) and not self.layout.dense:
            self.layout = Layout(dense=False, value_type=None)

    def read(self, block: int) -> Block:
        return Block(self._read_rows(*self._starts[block : block + 2]), *self.read_labels(block))

    def read_labels(self, block: int) -> tuple[Array | None, Array | None]:
        return self._read_labels(slice(*self._starts[block : block + 2]))

    def locate(self, blocks: Array) -> Iterator[Runs]:
        whole = None if any(map(mapped.is_releasable, self._parts)) else self._whole()
        if whole is None:
            return super().locate(blocks)
        rows = self.first_rows[blocks]
        entries = rows * self.features if whole[0] is None else whole[0][rows]
        starts = np.array([rows, entries, entries, rows, rows, rows], np.int64)
        return iter([Runs((*whole, self._y, self._weights, None), starts)])

    def _whole(self) -> tuple[Array | None, ...] | None:
        """The offsets, indices and values of all the rows, if they can be used as they are."""
        raise NotImplementedError

    def _read_labels(self, rows: slice) -> tuple[Array | None, Array | None]:
        return (
            None if self._y is None else mapped.read(self._y[rows]),
            None if self._weights is None else mapped.read(self._weights[rows]),
        )

    def _read_rows(self, start: int, end: int) -> Rows:
        raise NotImplementedError

    def _checked_rows(self, start: int, end: int) -> Rows:
        return self._read_rows(start, end)

    def _check_blocks(self, first: int) -> bool:
        """Refuse what is not finite. Return whether every value is 1."""
        all_ones = True
        for start, end in itertools.pairwise(self._starts[first : first + _BLOCKS_PER_CHECK + 1]):
            offsets, indices, values = self._checked_rows(start, end)
            assert values is not None
            if all_ones and (values == 1).all():
                continue
            all_ones = False
            if not np.isfinite(values).all():
                entry = int(np.isfinite(values).argmin())
                row = int(np.searchsorted(offsets, entry, "right")) - 1
                column = entry - offsets[row] if indices is None else indices[entry]
                raise InputError(
                    f"X, row {start + row}, column {column}: the value is "
                    f"{'NaN' if np.isnan(values[entry]) else 'infinity'}. "
                    "Fill it in with a finite number, or drop the row."
                )
        return all_ones


class _DenseSource(ArraySource):
    """A source over a two-dimensional NumPy array or memory map."""

    def __init__(self, X: Array, shape: tuple[int, int] | None = None) -> None:
        self._X, (rows, self.features) = X, shape or X.shape
        step = min(
            rows_per_block(),
            max(1, _DENSE_BLOCK_BYTES // max(1, self.features * max(4, X.itemsize))),
        )
        starts = np.append(np.arange(0, rows, step), rows)
        super().__init__([X], starts, np.diff(starts) * self.features)
        self.layout = Layout(dense=True, value_type=kernel_type(X.dtype))

    def view(self, first: int, last: int) -> Block | None:
        X = self._X
        if X.dtype != self.layout.value_type or not X.flags.carray or mapped.is_releasable(X):
            return None
        start, end = self._starts[first], self._starts[last + 1]
        return Block(self._read_rows(start, end), *self._read_labels(slice(start, end)))

    def _whole(self) -> tuple[Array | None, ...] | None:
        return (None, None, self._X.reshape(-1)) if self._X.flags.c_contiguous else None

    def _read_rows(self, start: int, end: int) -> Rows:
        values = mapped.read(self._X[start:end]).reshape(-1)
        return Rows(np.arange(0, values.size + 1, self.features), None, values)


class _TensorSource(_DenseSource):
    """A source over a tensor on a GPU. Rows are copied to the host only for work done there."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        super().__init__(on_the_host(tensor[:0]), tensor.shape)
        # The extremes take no memory to find, and carry a NaN along.
        has_floats = tensor.numel() and tensor.is_floating_point()
        extremes = (tensor.amin(), tensor.amax()) if has_floats else ()
        self._is_finite = all(each.isfinite() for each in extremes)

    def view(self, first: int, last: int) -> Block | None:
        return None

    def _whole(self) -> tuple[Array | None, ...] | None:
        return None

    def _read_rows(self, start: int, end: int) -> Rows:
        values = on_the_host(self.tensor[start:end]).reshape(-1)
        return Rows(np.arange(0, values.size + 1, self.features), None, values)

    def _check_blocks(self, first: int) -> bool:
        """Scan on the host only if a value is not finite, to name its place."""
        return not self._is_finite and super()._check_blocks(first)


class _SparseSource(ArraySource):
    """A source over a SciPy CSR matrix."""

    def __init__(self, X: Any) -> None:
        self._X = X
        rows, self.features = X.shape
        if self.features > MAX_INDEX + 1:
            raise InputError(
                f"X has {self.features:,} columns, past the limit of {MAX_INDEX + 1:,}. "
                "Hash or renumber the features into a smaller range."
            )
        starts, first_entries = [0], [int(X.indptr[0])]
        for first in range(0, rows, _ROWS_AT_ONCE):
            offsets = mapped.read(X.indptr[first : first + _ROWS_AT_ONCE + 1])
            if (np.diff(offsets) < 0).any() or offsets[0] < 0 or offsets[-1] > X.indices.size:
                raise InputError("X is not a valid CSR matrix: see X.check_format().")
            cuts = block_starts(offsets)[1:]
            starts += [first + cut for cut in cuts]
            first_entries += offsets[cuts].tolist()
        super().__init__([X.data, X.indices, X.indptr], np.array(starts), np.diff(first_entries))
        self.layout = Layout(dense=False, value_type=kernel_type(X.dtype))
        self._with_repeats: set[int] = set()  # first rows of blocks that name a column twice

    def _whole(self) -> tuple[Array | None, ...] | None:
        return None if self._with_repeats else (self._X.indptr, self._X.indices, self._X.data)

    def _read_rows(self, start: int, end: int) -> Rows:
        offsets = mapped.read(self._X.indptr[start : end + 1])
        entries = slice(offsets[0], offsets[-1])
        values = None if self.layout.value_type is None else mapped.read(self._X.data[entries])
        rows = Rows(offsets - offsets[0], mapped.read(self._X.indices[entries]), values)
        return self._summed(rows) if start in self._with_repeats else rows

    def _checked_rows(self, start: int, end: int) -> Rows:
        rows = self._read_rows(start, end)
        offsets, indices, _ = rows
        assert indices is not None
        if indices.size and (indices.min() < 0 or indices.max() >= self.features):
            raise InputError(f"X, rows {start} to {end - 1}: an index lies outside X.shape.")
        ascends = np.ones(indices.size + 1, bool)
        np.greater(indices[1:], indices[:-1], out=ascends[1:-1])
        ascends[offsets] = True
        if not ascends.all() and (summed := self._summed(rows)).offsets[-1] < offsets[-1]:
            self._with_repeats.add(start)
            return summed
        return rows

    def _summed(self, rows: Rows) -> Rows:
        """A copy in which a row's repeated columns are added up, as SciPy understands them."""
        assert rows.indices is not None
        values = np.ones(rows.indices.size) if rows.values is None else rows.values
        shape = (rows.offsets.size - 1, self.features)
        block = scipy.sparse.csr_array((values, rows.indices, rows.offsets), shape, copy=True)
        block.sum_duplicates()
        return Rows(block.indptr, block.indices, None if rows.values is None else block.data)


def as_array(X: Any, job: Job) -> Array:
    if not isinstance(X, np.ndarray) or X.dtype == object:
        try:
            cells = np.size(X[:1]) * len(X) if isinstance(X, list | tuple) else 0
            cells = int(np.prod(X.shape)) if hasattr(X, "shape") else cells
            # Left to itself, a frame of mixed types would turn into boxed Python numbers.
            uniform = len(set(map(str, getattr(X, "dtypes", [""])))) == 1
            size = _FLOAT_BYTES * cells
            with job.budget.reserve(size, "a copy of X as an array", later=TYPICAL_WORK_BYTES):
                X = np.asarray(X, None if uniform else np.float64)
                X = X.astype(np.float64) if X.dtype == object else X
        except (TypeError, ValueError) as error:
            hint = ' Text is encoded only in a frame, as set_output(transform="pandas") gives.'
            if is_frame(X):
                hint = " To encode its columns and missing values, pass Dataset(X, target=...)."
            raise NotNumbersError(f"X is not a table of numbers: {error}.{hint}") from None
    if np.ma.is_masked(X):
        raise InputError("X has masked values. Fill them in with X.filled(...), or drop the rows.")
    if X.ndim != 2:
        is_path = X.dtype.kind in "US"
        hint = " For a file, pass snugfit.Dataset(path)." if is_path else " Reshape your data."
        raise InputError(f"X has {X.ndim} dimensions, and needs two: rows and columns.{hint}")
    return np.asarray(X)


def _as_csr(X: Any, job: Job) -> Any:
    if X.ndim != 2:
        raise InputError(f"X has {X.ndim} dimensions, and needs two: rows and columns.")
    if X.format == "csr":
        return X
    copies = 1 if X.format in ("csc", "coo") else 3  # other formats go by way of COO
    size = copies * (X.nnz * (_INDEX_BYTES + X.dtype.itemsize) + _INDEX_BYTES * X.shape[0])
    with job.budget.reserve(size, "a copy of X as CSR", later=TYPICAL_WORK_BYTES):
        return X.tocsr()


def _odd_label(labels: Array, first_row: int) -> InputError:
    is_text = any(isinstance(each, str) for each in labels)
    kind = str if is_text else numbers.Real | np.bool_
    row = next((k for k, each in enumerate(labels) if not isinstance(each, kind)), 0)
    return InputError(
        f"y, row {first_row + row}: the label is {labels[row]!r}, and labels must all be text or "
        "all be numbers. Fix it, or drop the row."
    )
