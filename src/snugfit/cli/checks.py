"""What `snugfit doctor` runs in fresh processes, so that a crash there is only a finding.

`python -m snugfit.cli.checks NAME ARGUMENTS` prints the result of that function as JSON.
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import snugfit
from snugfit.memory import meter
from snugfit.memory.limits import MB
from snugfit.memory.spill import cache_folder

_FIT_ROOM, _PLAN_ROOM = 500 * MB, 320 * MB  # above what the process holds, with room to compile
_GPU_LIMIT = 256 * MB
_TOLERANCE = 1e-3


class Measurement(NamedTuple):
    peak: int
    limit: int
    difference: float  # from an answer that was found without snugfit
    tolerance: float = _TOLERANCE


def gpus() -> list[dict[str, Any]]:
    """Each GPU that PyTorch finds."""
    import torch

    found = [{"device": "mps", "name": "Apple GPU", "memory": 0}] * torch.mps.is_available()
    for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu)):
        for index in range(module.device_count() if module.is_available() else 0):
            gpu = module.get_device_properties(index)
            found.append(
                {"device": f"{kind}:{index}", "name": gpu.name, "memory": gpu.total_memory}
            )
    return found


def fit(device: str) -> dict[str, Any]:
    """A logistic regression on a CSV file. Its probabilities are compared with scikit-learn's."""
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    X = rng.normal(size=(50_000, 6)).round(3)
    y = X @ np.linspace(-1, 1, 6) > rng.logistic(size=len(X))
    path: Path = cache_folder() / "check.csv"
    np.savetxt(path, np.column_stack([y, X]), "%g", ",", header="y,a,b,c,d,e,f", comments="")
    kind, _, index = device.partition(":")
    if index:
        import torch

        torch.cuda.set_device(int(index))
    # Both penalties are so weak that the scaling of the table's columns does not matter.
    model = snugfit.LogisticRegression(C=1e3, tol=1e-8, device=kind, device_memory_limit=_GPU_LIMIT)
    if kind == "cpu":
        model.set_params(memory_limit=(limit := meter.resident() + _FIT_ROOM))
    found = model.fit(snugfit.Dataset(path, target="y")).predict_proba(snugfit.Dataset(path))
    sizes = (
        (meter.peak(), limit) if kind == "cpu" else (model.report_.peak_device_memory, _GPU_LIMIT)
    )
    expected = LogisticRegression(C=1e3, solver="newton-cholesky", tol=1e-8).fit(X, y)
    return Measurement(*sizes, float(np.abs(found - expected.predict_proba(X)).max()))._asdict()


def plan(device: str) -> dict[str, Any]:
    """A step whose activations take 400MB. Its update is compared with plain PyTorch's."""
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.nn.utils import parameters_to_vector

    from snugfit.nn import plan as planned

    torch.manual_seed(0)
    torch.set_num_threads(min(4, torch.get_num_threads()))  # each takes some of the room
    blocks = (nn.Sequential(nn.Linear(size, 64), nn.GELU()) for size in (4, 64, 64, 64, 64, 64))
    model = nn.Sequential(*blocks, nn.Linear(64, 1))
    reference, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1)
    batch = (inputs := torch.randn(2**17, 4)), inputs.sum(1, keepdim=True)

    def loss(model: Any, batch: Any) -> Any:
        return F.mse_loss(model(batch[0]), batch[1])

    is_cpu = device == "cpu"
    limit = meter.resident() + _PLAN_ROOM if is_cpu else _GPU_LIMIT
    limits: Any = {"memory_limit": limit} if is_cpu else {"device_memory_limit": limit}
    with planned(model, optimizer, loss, batch, device=device, **limits) as step:
        step.step(batch)
    peak = meter.peak() if is_cpu else torch.get_device_module(device).max_memory_reserved(device)

    for part in zip(*(each.chunk(16) for each in batch), strict=True):
        (loss(reference, part) / 16).backward()
    expected = torch.cat([-x.grad.ravel() for x in reference.parameters() if x.grad is not None])
    before, after = (parameters_to_vector(x.cpu().parameters()) for x in (reference, model))
    difference = (after - before - expected).norm() / expected.norm()
    return Measurement(peak, limit, difference.item())._asdict()


if __name__ == "__main__":
    chosen: Any = {"gpus": gpus, "fit": fit, "plan": plan}[sys.argv[1]]
    print(json.dumps(chosen(*sys.argv[2:])))
