"""`export`: a model, with its encoding, as a file that needs no snugfit."""

from collections.abc import Iterable
from datetime import timedelta, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data.dataset import as_list
from snugfit.data.encoding.schema import OFFSETS, Field
from snugfit.data.names import quoted
from snugfit.errors import InputError
from snugfit.exporting import sql
from snugfit.exporting.formula import formula_of
from snugfit.linear.model import LinearModel, model_of
from snugfit.runtime.files import PathLike, check_writable, write_atomically
from snugfit.runtime.messages import warn

_NUMBERS = ("numeric", "bin", *OFFSETS)


def export(model: Any, *, out: PathLike, table: str = "data", keep: Any = None) -> None:
    """Write a model as an ONNX file or as one SQL query, which predicts without snugfit.

    Both take a table's raw columns, since they hold the encoding as well as the weights. The query
    runs on DuckDB, PostgreSQL and SQLite. ONNX needs the `onnx` extra.

    Parameters
    ----------
    model : estimator
        A fitted estimator of snugfit's.
    out : str or path
        The file to write. Its name must end in ".onnx" or ".sql", which chooses the format.
    table : str, default="data"
        The table that the query reads, which may be written as "schema.table". Only for SQL.
    keep : str or list of str, default=None
        Columns that the query copies into its result, such as an id. Only for SQL.

    Raises
    ------
    InputError
        If the name has another ending, if the model has hashed features such as free text, if it
        has too many columns for SQL, or if ONNX is not installed.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import pandas, pathlib, snugfit
    >>> frame = pandas.DataFrame({"city": ["Oslo", "Rome"] * 20})
    >>> model = snugfit.Ridge().fit(frame, [5, 15] * 20)
    >>> snugfit.export(model, out="city.sql", table="trips")
    >>> 'FROM "trips"' in pathlib.Path("city.sql").read_text()
    True
    """
    for warning in export_model(model_of(model), Path(out), table, as_list(keep)):
        warn(warning)


def export_model(
    model: LinearModel, out: Path, table: str, keep: list[str], inputs: Iterable[Path] = ()
) -> list[str]:
    """Write the model to `out`, which must be none of the `inputs`. Returns warnings."""
    is_sql = out.suffix.lower() == ".sql"
    if not is_sql and out.suffix.lower() != ".onnx":
        raise InputError(f"{out} ends in neither .onnx nor .sql. Choose a name that does.")
    if not is_sql and (keep or table != "data"):
        raise InputError("--table and --keep are for SQL. Drop them, or export to a .sql file.")
    if not np.isfinite(model.coef).all():
        raise InputError("The model has weights that are not finite. Fit it again.")
    check_writable(out, inputs)
    contents = _as_sql(model, table, keep) if is_sql else _as_onnx(model)
    with write_atomically(out) as file:
        file.write(contents)
    return _warnings(model)


def _as_sql(model: LinearModel, table: str, keep: list[str]) -> bytes:
    if not model.encoding and np.count_nonzero(model.coef.any(axis=0)) > sql.MOST_COLUMNS:
        raise sql.too_wide()
    formula = formula_of(model, takes_matrix=False)
    return sql.query(model, formula, table, list(dict.fromkeys(keep))).encode()


def _as_onnx(model: LinearModel) -> bytes:
    if not find_spec("onnx"):
        raise InputError("This needs ONNX. Install it: pip install 'snugfit[onnx]'.")
    from snugfit.exporting.onnx_graph import serialised

    return serialised(model, formula_of(model, takes_matrix=True))


def _warnings(model: LinearModel) -> list[str]:
    found = [
        f"The exported model takes the hours of {quoted(field.name)} as they are written. "
        f"Give them by the training data's clock, {_clock(field)}. In a database, set the "
        "session's time zone to that."
        for field in (model.encoding.fields if model.encoding else ())
        if field.kind == "date" and (field.unit or field.utc_offsets)
    ]
    fields = model.encoding.fields if model.encoding else []
    numbers = [x for each in fields for x in each.parts or [each] if x.kind in _NUMBERS]
    if numbers and model.encoding and model.encoding.decimal == ",":
        found.append(
            "The training data had decimal commas, and the exported model reads 1.234 as a little "
            "over 1. Give it numbers, or text with decimal points and no mark between thousands."
        )
    if with_units := dict.fromkeys(quoted(x.name) for x in numbers if x.unit):
        found.append(
            f"The exported model takes {', '.join(with_units)} without a unit. "
            "Give 12 for 12% or $12."
        )
    if model.report.had_offsets:
        found.append("The model was fitted with an array of offsets, which the export lacks.")
    return found


def _clock(field: Field) -> str:
    offsets = (str(timezone(timedelta(minutes=each))) for each in field.utc_offsets)
    return field.unit or " or ".join(offsets)
