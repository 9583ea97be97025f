"""`inspect`: how data would be read and what its fit needs, or what a model holds."""

import copy
import dataclasses
from typing import Any

import numpy as np

from snugfit.data.converting import load_table_reader
from snugfit.data.dataset import Dataset, forget_urls, is_frame
from snugfit.data.formats import is_table, reader_bytes
from snugfit.data.opening import open_source
from snugfit.data.products import load_products
from snugfit.data.store.format import estimated_bytes
from snugfit.linear.model import LinearModel, model_of
from snugfit.linear.solvers.dual.solver import least_bytes
from snugfit.memory import meter
from snugfit.memory.budget import MARGIN
from snugfit.memory.limits import LimitSetting
from snugfit.report.features import strongest_features, terms_of
from snugfit.runtime.job import COMPILE_BYTES, SECOND_COMPILE_BYTES, Job, start_job

Facts = dict[str, Any]


def inspect(
    subject: Any, *, memory_limit: LimitSetting = "auto", n_jobs: int | None = None
) -> Facts:
    """Say how data would be read, or what a model holds, as `snugfit inspect --json` does.

    Parameters
    ----------
    subject : Dataset, data frame or estimator
        The data, which is read in full, or a fitted estimator of snugfit's.
    memory_limit : int or str, default="auto"
        A ceiling on the whole process's resident memory, such as "2GB", as for an estimator.
    n_jobs : int or None, default=None
        The number of threads. None uses all cores.

    Returns
    -------
    dict
        For data: its `rows`, `skipped_rows`, `features`, `labels` with their counts, `columns`
        and `warnings`. Three estimates in bytes follow: `disk` for the parsed data,
        `least_memory` for a fit, and `resident_memory` for a fit that keeps the data in memory.

        For a model: its `settings`, `classes`, `report`, `intercepts`, the number of
        `nonzero_weights`, its `strongest_features`, and its `curves`, `pairs` and `triples`.

    Raises
    ------
    InputError
        If the data cannot be read, or `subject` is none of those.
    MemoryLimitError
        If `memory_limit` is too small.

    Examples
    --------
    >>> import pandas, snugfit
    >>> frame = pandas.DataFrame({"city": ["Oslo", "Rome"] * 20, "degrees": [5.5, 15.5] * 20})
    >>> facts = snugfit.inspect(snugfit.Dataset(frame, target="degrees"))
    >>> [(column["name"], column["read_as"]) for column in facts["columns"]]
    [('city', 'categorical'), ('degrees', 'target')]
    """
    if is_frame(subject):
        subject = Dataset(subject)
    if not isinstance(subject, Dataset):
        return model_facts(model_of(subject))
    with start_job(memory_limit, n_jobs, reader_bytes=reader_bytes(subject)) as job:
        try:
            return data_facts(subject, job)
        finally:
            forget_urls(subject)


def model_facts(model: LinearModel) -> Facts:
    return {
        "settings": dataclasses.asdict(model.settings),
        "classes": model.classes,
        "report": dataclasses.asdict(model.report),
        "intercepts": model.in_original_units()[1].tolist(),
        "nonzero_weights": int(np.count_nonzero(model.coef)),
        "strongest_features": [feature._asdict() for feature in strongest_features(model)],
        **terms_of(model),
    }


def data_facts(data: Dataset, job: Job) -> Facts:
    facts = _table_facts(data, job) if is_table(data) else _stored_facts(data, job)
    held = meter.resident() + MARGIN
    fitting = least_bytes(facts["features"])
    # The fit has kernels of its own to load, and on a first run to compile.
    least = held + COMPILE_BYTES + SECOND_COMPILE_BYTES + max(fitting, job.budget.largest_least)
    duals = np.dtype(float).itemsize * facts["rows"]
    return facts | {"least_memory": least, "resident_memory": least + facts["disk"] + duals}


def _stored_facts(data: Dataset, job: Job) -> Facts:
    (data := copy.copy(data)).client = None  # the facts are for one machine
    with open_source(data, None, job) as source:
        with job.loading_kernels():
            load_products(source.layout, {1})  # so that the process holds the kernels' runtime
        encoding = source.encoding
        fields = zip(encoding.fields, encoding.encoders, strict=True) if encoding else ()
        columns = [_column(x.name, x.kind, features=encoder.width) for x, encoder in fields]
        return {
            "rows": source.rows,
            "skipped_rows": dict(source.skipped),
            "features": source.features,
            "labels": _by_count(source.labels.counts),
            "columns": columns,
            "warnings": [],
            "disk": source.disk_bytes,
        }


def _table_facts(data: Dataset, job: Job) -> Facts:
    load_table_reader(data, job)
    from snugfit.data.encoding.learning import open_table, profile_table

    found = profile_table(open_table(data), data, job)
    fields, encoders, rows = found.fields, found.encoders(), found.profile.rows
    columns = [
        _column(field.name, field.kind, column.missing / rows, encoder.width, column.summary)
        for field, column, encoder in zip(fields.features, found.columns, encoders, strict=True)
    ]
    roles = {"target": fields.target, "weight": fields.weight}
    roles |= {fields.split.split_by: fields.split} if fields.split else {}
    columns += [_column(field.name, role) for role, field in roles.items() if field]
    columns += [_column(name, "ignored") for name in fields.ignored]
    features = sum(encoder.width for encoder in encoders)
    has_values = any(field.kind == "numeric" for field in fields.features)
    value_bytes = np.dtype(np.float16 if data.float16 else float).itemsize if has_values else 0
    entries = sum(column.entries for column in found.columns)
    return {
        "rows": rows,
        "skipped_rows": dict(found.skipped),
        "features": features,
        "labels": _by_count(found.labels.named_counts(fields.target).counts)
        if fields.target
        else [],
        "columns": columns,
        "warnings": found.warnings(),
        "disk": estimated_bytes(rows, entries, features, value_bytes),
    }


def _column(
    name: str, read_as: str, missing: float = 0.0, features: int = 0, values: str = ""
) -> Facts:
    return {
        "name": name,
        "read_as": read_as,
        "missing": missing,
        "features": features,
        "values": values,
    }


def _by_count(counts: dict[Any, int]) -> list[tuple[Any, int]]:
    return sorted(counts.items(), key=lambda item: -item[1])
