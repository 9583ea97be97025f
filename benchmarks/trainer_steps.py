"""A trainer's step for each line of input: `KIND SETTINGS LIMIT`, with the settings in JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fine_tunes import FineTune
from benchmarks.network_steps import answer, answer_with_predictions
from snugfit import MemoryLimitError

_STEPS = 32  # more than are asked for


def main(kind: str, settings: str, limit: str) -> None:
    started = 0.0

    def wait(**facts) -> None:
        nonlocal started
        answer(**facts)
        if not sys.stdin.readline():
            os._exit(0)
        started = time.perf_counter()

    given = json.loads(settings)
    if kind != "lightning":
        given["options"] = given.get("options", {}) | {"eval_strategy": "no", "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:  # nothing is saved
        tune = FineTune(kind, Path(folder), steps=_STEPS, **given)
    tune.on_step = tune.target.on_step = lambda: wait(seconds=time.perf_counter() - started)
    if int(limit):
        import snugfit.nn

        answer_with_predictions()
        snugfit.nn.limit(tune.target, int(limit))
    wait()
    try:
        tune.train()
    except MemoryLimitError as error:
        print(error, file=sys.stderr)
        answer(needed=error.needed, seconds=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
