"""Writing Arrow tables, one after another, as one Parquet or CSV file."""

import csv
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from snugfit.errors import InputError
from snugfit.memory.limits import MB

WRITER_BYTES = 16 * MB  # one table of results, and either writer's buffers for it
_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_PLAIN_NUMBER = r"^\s*[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*$"


def write_parquet(batches: Iterator[Any], out: BinaryIO) -> None:
    first = next(batches)
    with pa.parquet.ParquetWriter(out, first.schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for batch in batches:
            try:
                writer.write_table(batch.cast(first.schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(
                    f"A kept column has another type in a later file: {error}. Write CSV."
                ) from None


def write_csv(batches: Iterator[Any], out: BinaryIO) -> None:
    for number, batch in enumerate(batches):
        if number == 0:
            header = io.StringIO()
            csv.writer(header, lineterminator="\n").writerow(
                _escape_formulas(pa.array(batch.column_names)).to_pylist()
            )
            out.write(header.getvalue().encode())
        text = pa.BufferOutputStream()
        try:
            safe = pa.table(list(map(_escape_formulas, batch.columns)), batch.column_names)
            pa.csv.write_csv(safe, text, pa.csv.WriteOptions(include_header=False))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"A kept column cannot be written as CSV: {error}. Write Parquet."
            ) from None
        out.write(text.getvalue())


def _escape_formulas(cells: Any) -> Any:
    """Put an apostrophe before text such as =1+1, which a spreadsheet would otherwise run."""
    if not any(word in str(cells.type) for word in ("string", "binary")):
        return cells
    texts = cells.cast(pa.string())
    risky = pc.match_substring_regex(texts, _FORMULA)
    if not pc.any(risky).as_py():
        return texts
    risky = pc.and_not(risky, pc.match_substring_regex(texts, _PLAIN_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)
