"""Compile every kernel that some fits launch, for GPUs that need not be present.

Run as a program with the architectures as its arguments, since the interpreter is chosen once for a
process. The fits go on by emulation. Prints a line for each kernel.
"""

import itertools
import math
import re
import sys
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import scipy.sparse
import torch
import triton
from triton.backends.compiler import GPUTarget

import snugfit
from benchmarks import emulation
from snugfit.execution.gpu.device import Tuning
from snugfit.execution.gpu.streaming import Balancer
from snugfit.linear.solvers import routes
from snugfit.runtime.overrides import overridden
from tests.helpers import OnAGpu, labelled
from tests.linear.references import CASES

# The shared memory that a program may take. From 80 on it is the most that sm_86 and sm_89 allow.
SHARED_KB = {70: 96, 75: 64, 80: 99, 90: 99}
_seen = set()


def compile_and_emulate(architectures, kernel, grid, *arguments, **options):
    for architecture in architectures:
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=partial(GPUTarget, "cuda", architecture, 32),
                get_current_device=partial(int, architecture),
                get_current_stream=lambda _: 0,
            )
        )
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in _seen:
            _seen.add(compiled.hash)
            assert compiled.metadata.shared <= SHARED_KB[architecture] * 1024, kernel
            assert compiled.asm["cubin"]
            ptx = compiled.asm["ptx"]
            has_mma = bool(re.search(r"\b(w|wg)?mma\.", ptx))
            print(kernel.__name__, architecture, "tensor-cores" * has_mma, flush=True)
    emulation.run(kernel, grid, *arguments)


def fit(name, form, route, features=80, rows=2100, **parameters):
    case = CASES[name]
    X, y = labelled(case.labels, rows=rows, features=features, sparse=form in ("sparse", "ones"))
    X = {
        "ones": lambda: scipy.sparse.csr_array(X != 0),
        "bytes": lambda: np.abs(10 * X).astype(np.uint8),
        "tensor": lambda: OnAGpu(torch.tensor(X.T.copy()).half().T),
    }.get(form, lambda: X)()
    weights = np.arange(rows) % 3 if form == "sparse" else None
    model = case.estimator(**case.parameters | {"device": "cuda", "max_iter": 4} | parameters)
    with mock.patch.object(routes, "choose", lambda *_: (route, "")):
        model.fit(X, y, weights)


def fit_all():
    forms = itertools.cycle(["ones", "dense", "sparse", "bytes", "tensor"])
    for name in ("logistic", "squared-hinge", "squared-svr", "lasso", "poisson", "hinge"):
        fit(name, next(forms), routes.DUAL_ASCENT, fit_intercept=name != "lasso")
    for name in ("gamma", "tweedie", "quantile-l2"):
        fit(name, "sparse", routes.DUAL_ASCENT)
    fit("quantile", "dense", routes.COLUMNS)
    for link in ("log", "identity"):
        fit("tweedie", "dense", routes.NEWTON, link=link, power=-1)
    fit("svr", "sparse", routes.DUAL_ASCENT, device_memory_limit="+200kB")
    fit("hinge", "dense", routes.DUAL_ASCENT, device_memory_limit="+200kB")
    for name, form in (("multinomial", "bytes"), ("multinomial-l1", "sparse"), ("svr", "tensor")):
        fit(name, form, routes.NEWTON)
    with overridden(hessian_side=40):
        for name, form in (("hinge", "sparse"), ("poisson", "dense")):
            fit(name, form, routes.LBFGS)
    for on_the_host in (False, True):
        with mock.patch.object(Balancer, "is_for_the_host", lambda *_, on=on_the_host: on):
            fit("lasso", "dense", routes.COLUMNS, 1500, 300, device_memory_limit="+1500kB")
    with warnings.catch_warnings(action="error"):  # it takes a Gram matrix in float64
        fit("multinomial", "tensor", routes.NEWTON, 5, tol=1e-13, max_iter=99)
    X, y = labelled("signs")
    snugfit.LogisticRegressionCV(Cs=2, cv=2, class_weight="balanced", device="cuda").fit(X, y)
    snugfit.Ridge(device="cuda", tol=1e-12).fit(X, np.column_stack([y, -y]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    launch = partial(compile_and_emulate, list(map(int, sys.argv[1:])))
    tuning = Tuning.for_gpu(100)._replace(least_batches=2, burst=1)
    with (
        emulation.emulated(tuning, launch),
        mock.patch.object(routes, "patience", lambda *_: math.inf),
    ):
        fit_all()
