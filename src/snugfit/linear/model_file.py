"""The model file: safetensors, with a versioned description. See docs/reference/formats.md."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import safetensors
import xxhash

from snugfit.data.encoding.schema import JSON_GROWTH, Encoding
from snugfit.data.expansion.terms import Expansion
from snugfit.errors import InputError
from snugfit.linear.model import FitReport, LinearModel
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array
from snugfit.runtime.files import PathLike, write_atomically

if TYPE_CHECKING:
    from snugfit.runtime.job import Job

VERSION = 6
_COPIES_WHILE_LOADING = 2  # the mapped file, and the arrays made from it


def save_model(model: LinearModel, path: PathLike) -> None:
    description = json.dumps(
        {
            "classes": model.classes,
            "first_index": model.first_index,
            "column_names": model.column_names,
            "encoding": model.encoding and model.encoding.to_json(),
            "expansion": model.expansion and model.expansion.to_json(),
            "settings": dataclasses.asdict(model.settings),
            "report": dataclasses.asdict(model.report),
        }
    )
    tensors = {
        "coef": np.ascontiguousarray(model.coef, np.float64),
        "intercept": np.ascontiguousarray(model.intercept, np.float64),
    }
    if model.expansion:
        tensors["idf"] = model.expansion.idf
    metadata = {
        "snugfit_model": str(VERSION),
        "description": description,
        "checksum": _checksum(description, tensors),
    }
    with write_atomically(path) as file:
        _write_safetensors(file, tensors, metadata)


def _write_safetensors(file: BinaryIO, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """The library writes to an open file only by way of two copies of the weights."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": f"F{8 * tensor.itemsize}",
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    padding = b" " * (-len(text) % 8)
    file.writelines([(len(text) + len(padding)).to_bytes(8, "little"), text, padding])
    file.writelines(tensor.data for tensor in tensors.values())


def is_model(head: bytes) -> bool:
    """Whether a file starts as safetensors does: with a modest length, and then JSON."""
    return head[4:9] == b"\0\0\0\0{"


def load_model(path: PathLike, job: "Job | None" = None) -> LinearModel:
    Path(path).open("rb").close()  # for the system's own words on a missing file or a folder
    try:
        if job:
            job.budget.require(
                _loading_bytes(Path(path)), f"the model {path}", later=job.later_bytes
            )
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata["snugfit_model"])
            if version > VERSION:
                raise InputError(
                    f"{path} is a model of format {version}, and this snugfit reads up to "
                    f"{VERSION}. Upgrade snugfit."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["description"], tensors) != metadata["checksum"]:
            raise InputError(f"The model {path} is damaged: it fails its checksum. Copy it again.")
        return _assemble(metadata["description"], **tensors)
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a snugfit model, or is cut short. "
            "Give the file that `snugfit train --out` or `save` wrote."
        ) from error


def state_of(path: Path) -> str | None:
    """The name of the state that the model in this file has, if it is a model and has one."""
    faults = FileNotFoundError, safetensors.SafetensorError, KeyError, TypeError, ValueError
    with suppress(*faults), safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["description"])["report"]["refresh"]["state"]
    return None


def _loading_bytes(path: Path) -> int:
    with path.open("rb") as file:
        head = file.read(9)
    description = int.from_bytes(head[:8], "little") * is_model(head)
    return _COPIES_WHILE_LOADING * path.stat().st_size + JSON_GROWTH * description


def _assemble(description: str, coef: Array, intercept: Array, idf: Any = None) -> LinearModel:
    fields = json.loads(description)
    settings = Settings(**fields["settings"])
    report = FitReport(**fields["report"], **fields.get("device", {}))  # version 1 has that apart
    encoding = fields["encoding"] and Encoding.from_json(fields["encoding"])
    expansion = Expansion.from_json(fields["expansion"], idf) if idf is not None else None
    stored, classes = expansion.stored if expansion else report.features, len(fields["classes"])
    scores = {0: intercept.size, 2: 1}.get(classes, classes)
    sound = (
        (coef.shape, intercept.shape) == ((scores, report.features), (scores,))
        and coef.dtype == intercept.dtype == np.float64
        and scores > 0
        and classes != 1
        and bool(classes) == settings.family.classifies
        and fields["first_index"] in (None, 0, 1)
        and settings.loss in settings.family.losses
        and (encoding.starts[-1] == stored if encoding else not expansion)
        and (not expansion or expansion.starts[-1] == report.features)
    )
    if not sound:
        raise ValueError("The description does not match the arrays.")
    return LinearModel(
        coef,
        intercept,
        fields["classes"],
        fields["first_index"],
        settings,
        report,
        fields["column_names"],
        encoding,
        expansion,
    )


def _checksum(description: str, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_64(description.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    return digest.hexdigest()
