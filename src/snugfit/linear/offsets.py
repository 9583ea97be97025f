"""Which models take an offset, and where a fit finds it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.data.offsets import Offset
from snugfit.errors import InputError
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array

if TYPE_CHECKING:
    from snugfit.data.source import Source


NAME_THE_COLUMN = "Name the column instead, as in Dataset(..., exposure=...) or offset=...."


def given_offsets(settings: Settings, offset: Any, exposure: Any) -> Array | None:
    """From the caller's array of either kind."""
    if offset is None and exposure is None:
        return None
    if offset is not None and exposure is not None:
        raise InputError("Both offset and exposure are given. Choose one.")
    name = "offset" if exposure is None else "exposure"
    _power(settings, name)
    values = np.asarray(offset if exposure is None else exposure)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold one number for each row. A Dataset names its column.")
    if not (sound := np.isfinite(values) & ((values > 0) | (exposure is None))).all():
        wanted = "a finite number" + " above 0" * (exposure is not None)
        row = int(sound.argmin())
        raise InputError(
            f"{name}, row {row}: {values[row]} is not {wanted}. Fix it, or drop the row."
        )
    return values if exposure is None else np.log(values, dtype=float)


def offset_for(source: "Source", settings: Settings, values: Array | None) -> Offset | None:
    """The caller's `values`, or else a table's column."""
    if values is not None:
        if source.worker_room or source.share or source.has_labels_as_cells:
            raise InputError(NAME_THE_COLUMN)
        require_one_each(values, source.rows)
        return Offset(_power(settings, "offset"), values=values)
    if not source.encoding or source.encoding.offset_feature is None:
        return None
    # A row begins with an entry for each numeric field, and the offset's follows those.
    kinds = [field.kind for field in source.encoding.fields]
    return Offset(_power(settings, kinds[-1]), kinds.count("numeric"))


def require_one_each(offsets: Array, rows: int) -> None:
    if offsets.size != rows:
        raise InputError(f"X has {rows} rows, but the offset or exposure has {offsets.size}.")


def _power(settings: Settings, kind: str) -> float | None:
    loss: Any = settings.loss_function()
    if settings.has_log_link:
        return loss.variance_power
    if kind == "exposure":
        raise InputError(
            f"An exposure needs a model with the log link, and this one ({settings.describe()}) "
            "has none. Choose a Poisson, Gamma or Tweedie model, or give an offset."
        )
    if settings.family.classifies or loss.has_deviance:
        raise InputError(
            f"An offset is for least squares, SVR, quantiles and the log link, and not for "
            f"{settings.describe()}. Learn from the column as a number instead."
        )
    return None
