"""Planned steps beside plain ones.

Each is a fresh process. They take their steps in turn, so that all meet the same drift in speed.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.process import RELEASE, source_of
from benchmarks.table import print_table

NAMES = "distilgpt2,DistilBERT,T5-small,ResNet-50,ViT-base,Llama-58M"
STEPS = 5
SHARES_OF_THE_WAY = (0, 0.15, 0.35, 0.6)  # from the least limit to the plain peak
MB = 10**6


class Trainer:
    def __init__(
        self, *arguments: object, source: str = "", module: str = "benchmarks.network_steps"
    ) -> None:
        """`source` is the folder of another release's package, to run in place of this one."""
        self.arguments = list(map(str, arguments))
        command = [sys.executable, "-m", module, *self.arguments]
        pipe, root = subprocess.PIPE, Path(__file__).parents[1]
        options = {"text": True, "cwd": root, "env": os.environ | {"PYTHONPATH": source}}
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, **options)
        self.facts = json.loads(self._process.stdout.readline())
        self.times: list[float] = []

    @classmethod
    def plain(cls, name: object) -> "Trainer":
        """After two steps, so that its peak is known."""
        plain = cls(name, "plain")
        plain.step()
        plain.step()
        plain.times.clear()
        return plain

    @property
    def peak(self) -> int:
        return self.facts["peak"]

    @property
    def error(self) -> float:
        return self.facts["predicted"] / self.peak - 1

    def step(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.facts |= json.loads(self._process.stdout.readline())
        self.times.append(self.facts["seconds"])

    def end(self) -> "Trainer":
        self._process.communicate()
        print(*self.arguments, self.facts, [round(each, 1) for each in self.times], file=sys.stderr)
        return self

    def over(self, other: "Trainer", first: int = 1) -> float:
        """The median ratio of their steps in the same round, from the `first` on."""
        pairs = zip(self.times[first:], other.times[first:], strict=True)
        return statistics.median(a / b for a, b in pairs)


def in_turn(trainers: list[Trainer], steps: int) -> None:
    """With BENCHMARK_WARM, each timed step directly follows another, as it does in training."""
    for _ in range(steps):
        for trainer in trainers:
            if os.environ.get("BENCHMARK_WARM"):
                trainer.step()
                trainer.times.pop()
            trainer.step()
    for trainer in trainers:
        trainer.end()


def _least_limit(name: object, source: str = "") -> int:
    return Trainer(name, "plan", "1MB", source=source).end().facts["needed"]


def _cell(planned: Trainer, plain: Trainer) -> str:
    limit = int(planned.arguments[-1])
    kept = f"{planned.peak // MB} of {limit // MB}" + " OVER" * (planned.peak > limit)
    return f"{kept}, {planned.error:+.1%}, {planned.over(plain):.2f}×"


def _compare(name: object, plain: Trainer, limits: list[int]) -> tuple[list[str], list[float]]:
    planned = [Trainer(name, "plan", limit) for limit in limits]
    in_turn([plain, *planned], STEPS)
    cells = [
        f"{plain.peak // MB}, {statistics.median(plain.times):.1f} s",
        *(_cell(each, plain) for each in planned),
        f"{max(each.facts['planning'] for each in planned):.1f} s",
    ]
    return cells, [abs(each.error) for each in planned]


def limits(_folder: Path, _rows: int, _repeats: int) -> None:
    rows, errors = [], []
    for name in os.environ.get("BENCHMARK_MODELS", NAMES).split(","):
        least, plain = _least_limit(name), Trainer.plain(name)
        chosen = [least + int(share * (plain.peak - least)) for share in SHARES_OF_THE_WAY]
        cells, own = _compare(name, plain, chosen)
        print(name, *cells, sep=" | ", file=sys.stderr)
        rows.append([name, *cells])
        errors += own
    header = ["Model", "Plain", "Least limit", "Second", "Third", "Fourth", "Planning"]
    print_table("Peak of limit in MB, error of the prediction, time", header, rows)
    print(f"\nMedian error: {statistics.median(errors):.1%}")


def against_a_release(folder: Path, _rows: int, _repeats: int) -> None:
    """Each at its own least limit, and both at a third of the way from there to the plain peak."""
    sources, rows = {RELEASE: str(source_of(RELEASE, folder)), "Today": ""}, []
    for name in os.environ.get("BENCHMARK_MODELS", NAMES).split(","):
        least, plain = {k: _least_limit(name, v) for k, v in sources.items()}, Trainer.plain(name)
        second = least[RELEASE] + (plain.peak - least[RELEASE]) // 3
        planned = {
            key: [Trainer(name, "plan", limit, source=source) for limit in (least[key], second)]
            for key, source in sources.items()
        }
        in_turn([plain, *(each for both in planned.values() for each in both)], STEPS - 1)
        for key, both in planned.items():
            cells = f"{plain.peak // MB}, {statistics.median(plain.times):.1f} s", key
            seconds = max(each.facts["planning"] for each in both)
            rows.append([name, *cells, *(_cell(each, plain) for each in both), f"{seconds:.1f} s"])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Model", "Plain", "Planner", "Least limit", "Second", "Planning"]
    print_table("Peak of limit in MB, error of the prediction, time", header, rows)


def lora(folder: Path, _rows: int, _repeats: int) -> None:
    from benchmarks.architectures import save_frozen_llama

    save_frozen_llama(model := folder / "frozen-llama")
    weights = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    cells, _ = _compare(model, Trainer.plain(model), [_least_limit(model), weights * 3 // 4])
    shutil.rmtree(model)
    header = ["Plain", "Least limit", "3/4 of the weights", "Planning"]
    print_table(f"LoRA on {weights // MB}MB of frozen weights", header, [cells])


def overheads(_folder: Path, _rows: int, repeats: int) -> None:
    """distilgpt2 with no pressure, and at a half and a quarter of its plain peak."""
    peak = (plain := Trainer.plain("distilgpt2")).peak
    others = {
        "Plain, again": ("plain",),
        "plan, with no pressure": ("plan", 3 * peak),
        "plan, at a half": ("plan", peak // 2),
        "plan, at a quarter": ("plan", peak // 4),
        "Own loop, at a half": ("loop", peak // 2),
        "Lightning, at a half": ("lightning", peak // 2),
    }
    started = {label: Trainer("distilgpt2", *each) for label, each in others.items()}
    in_turn([plain, *started.values()], repeats + 1)
    rows = [
        [
            label,
            f"{each.peak // MB}",
            f"{each.over(plain):.2f}×",
            f"{each.error:+.1%}" if "predicted" in each.facts else "",
        ]
        for label, each in started.items()
    ]
    title = f"The plain step takes {peak // MB}MB and {statistics.median(plain.times):.1f} s"
    print_table(title, ["Step", "Peak RSS, MB", "Time", "Prediction"], rows)
    ratio = started["Lightning, at a half"].over(started["plan, at a half"])
    print(f"\nLightning takes {ratio:.2f}× the time of plan.step.")
    _own_time(statistics.median(plain.times))


def _own_time(step_seconds: float) -> None:
    """It is lost in the noise of a real step, so it is taken on a model with no arithmetic."""
    modes = {"Plain": "plain", "Plain, again": "plain", "plan": "plan", "Own loop": "loop"}
    started = {label: Trainer("narrow-distilgpt2", mode, "8GB") for label, mode in modes.items()}
    in_turn(list(started.values()), 100)
    plain, rows = started.pop("Plain"), []
    for label, each in started.items():
        more = statistics.median(a - b for a, b in zip(each.times, plain.times, strict=True))
        rows.append([label, f"{1000 * more:.1f}", f"{more / step_seconds:.2%}"])
    print_table("Own time with no pressure", ["Step", "ms", "Of distilgpt2's step"], rows)
