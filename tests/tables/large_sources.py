"""python -m tests.tables.large_sources SOURCE FOLDER: the digest of a fit under the limit."""

import hashlib
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import snugfit

LIMIT = 600 * 10**6
ROWS, COLUMNS, GROUP_ROWS = 3_100_000, 12, 20_000


def _batches():
    import pyarrow as pa

    rng = np.random.default_rng(0)
    levels = pa.array([rng.bytes(32).hex() for _ in range(30_000)])
    for _ in range(ROWS // GROUP_ROWS):
        codes = rng.integers(
            np.geomspace(5, 30_000, COLUMNS).astype(int), size=(GROUP_ROWS, COLUMNS)
        )
        size = rng.normal(size=GROUP_ROWS).round(4)
        y = 1 * (size + codes[:, 0] % 2 + codes[:, -1] % 3 + rng.logistic(size=GROUP_ROWS) > 2)
        keys = {f"c{k}": levels.take(codes[:, k]) for k in range(COLUMNS)}
        yield pa.record_batch({"y": y, "size": size, **keys})


def write(folder):
    import adbc_driver_sqlite.dbapi
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    schema = next(_batches()).schema
    with ExitStack() as stack:
        writers = [
            stack.enter_context(pa.csv.CSVWriter(folder / "t.csv", schema)),
            stack.enter_context(pa.parquet.ParquetWriter(folder / "t.parquet", schema)),
            stack.enter_context(pa.ipc.new_stream(folder / "t.arrow", schema)),
        ]
        for batch in _batches():
            for writer in writers:
                writer.write_batch(batch)
        database = stack.enter_context(adbc_driver_sqlite.dbapi.connect(str(folder / "t.db")))
        cursor = stack.enter_context(database.cursor())
        cursor.adbc_ingest("t", pa.RecordBatchReader.from_batches(schema, _batches()))
        database.commit()


def _duckdb(folder):
    import duckdb

    return duckdb.read_parquet(f"{folder}/t.parquet")


def _adbc(folder):
    import adbc_driver_sqlite.dbapi

    return adbc_driver_sqlite.dbapi.connect(f"{folder}/t.db").cursor().execute("select * from t")


def _polars(folder):
    import polars

    return polars.scan_parquet(f"{folder}/t.parquet")


def _dataset(folder):
    import pyarrow.dataset

    return pyarrow.dataset.dataset(f"{folder}/t.parquet")


def _hugging_face(folder):
    import datasets

    return datasets.Dataset.from_file(f"{folder}/t.arrow")


def _c_stream(_folder):
    import pyarrow as pa

    return pa.RecordBatchReader.from_batches(next(_batches()).schema, _batches())


SOURCES = {
    "parquet": lambda folder: f"{folder}/t.parquet",
    "url": lambda url: url,
    "open file": lambda folder: Path(folder, "t.csv").open("rb"),  # noqa: SIM115
    "function": lambda _: lambda: (batch.to_pandas() for batch in _batches()),
    "c stream": _c_stream,
    "duckdb": _duckdb,
    "adbc": _adbc,
    "polars": _polars,
    "dataset": _dataset,
    "hugging face": _hugging_face,
}

if __name__ == "__main__":
    data = snugfit.Dataset(SOURCES[sys.argv[1]](sys.argv[2]), target="y")
    model = snugfit.LogisticRegression(C=0.1, memory_limit=LIMIT, random_state=0).fit(data)
    digest = hashlib.sha256(model.coef_.tobytes() + model.intercept_.tobytes()).hexdigest()
    print(model.report_.rows, model.report_.converged, digest)
