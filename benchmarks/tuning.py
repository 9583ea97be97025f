"""A limit beside the settings that people tune by hand, in the trainers that they use."""

import json
import os
import sys
from pathlib import Path

from benchmarks.networks import MB, Trainer, in_turn
from benchmarks.table import print_table

_OFF, _ON = {"gradient_checkpointing": False}, {"gradient_checkpointing": True}


def _accumulating(rows: int) -> dict[str, dict]:
    return {
        "Plain": {"rows": rows, "options": _OFF},
        "Checkpointing": {"rows": rows, "options": _ON},
        "Accumulation": {"rows": 1, "options": _OFF | {"gradient_accumulation_steps": rows}},
        "Both": {"rows": 1, "options": _ON | {"gradient_accumulation_steps": rows}},
    }


# A trainer, its sizes, and its settings by hand. The first of those is the one that is limited.
WORKLOADS = {
    "SFT": ("sft", {"tokens": 256}, _accumulating(8)),
    "DPO": ("dpo", {"tokens": 128}, _accumulating(4)),
    "Contrastive": (
        "sentences",
        {"rows": 128, "tokens": 64},
        {
            "Plain": {},
            "Checkpointing": {"options": _ON},
            "Cached loss, 32 rows": {"options": {"mini_batch_size": 32}},
            "Cached loss, 8 rows": {"options": {"mini_batch_size": 8}},
        },
    ),
    "8,192 tokens": (
        "long",
        {"rows": 1, "tokens": 8192},
        {"Plain": {"options": _OFF}, "Checkpointing": {"options": _ON}},
    ),
    "ResNet-50": (
        "lightning",
        {"rows": 16, "tokens": 224},
        {"Plain": {}, "Checkpointing": {"options": {"checkpointed_stages": 4}}},
    ),
}


def started(kind: str, settings: dict, limit: int = 0, steps: int = 0) -> Trainer:
    trainer = Trainer(kind, json.dumps(settings), limit, module="benchmarks.trainer_steps")
    for _ in range(steps):
        trainer.step()
    trainer.times.clear()
    return trainer


def _race(name: str, rounds: int) -> list[list]:
    """Each setting meets a limit at its own peak. The least limit meets the last setting."""
    kind, sizes, settings = WORKLOADS[name]
    plain, *tuned = (started(kind, sizes | each, steps=2) for each in settings.values())
    first = sizes | settings["Plain"]
    least = started(kind, first, MB, 1).end().facts["needed"]
    control = started(kind, first, steps=1)
    limited = [started(kind, first, x, 1) for x in (*(each.peak for each in tuned), least)]
    in_turn(
        [
            plain,
            control,
            *(x for pair in zip(tuned, limited, strict=False) for x in pair),
            limited[-1],
        ],
        rounds,
    )
    labels = ["Plain, twice", *list(settings)[1:]]
    both = f"{plain.peak // MB} and {control.peak // MB}"
    rows = [[name, labels[0], both, control.over(plain, 0), "", "", ""]]
    for label, hand, ours in zip(
        [*labels[1:], "The least limit"], [*tuned, None], limited, strict=True
    ):
        cells = [hand.peak // MB, hand.over(plain, 0)] if hand else ["", ""]
        peak = f"{ours.peak // MB}" + " OVER" * (ours.peak > int(ours.arguments[-1]))
        rows.append([name, label, *cells, peak, ours.over(hand or plain, 0), f"{ours.error:+.1%}"])
    return rows


def against_hand_settings(_folder: Path, _rows: int, repeats: int) -> None:
    rows = []
    for name in os.environ.get("BENCHMARK_WORKLOADS", ";".join(WORKLOADS)).split(";"):
        for row in _race(name, repeats):
            rows.append([f"{each:.2f}×" if isinstance(each, float) else str(each) for each in row])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Workload", "By hand", "Peak", "Time over plain", "snugfit's peak", "Time over that"]
    print_table("Peak RSS in MB", [*header, "Prediction"], rows)
