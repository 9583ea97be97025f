"""A fit, an evaluation or an inspection as a few aligned lines."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from snugfit.data.labels import Label, show_label
from snugfit.data.names import listed, printable, quoted
from snugfit.data.skipped import described
from snugfit.linear.evaluation import Metrics
from snugfit.linear.model import FitReport, LinearModel
from snugfit.linear.settings import Settings
from snugfit.memory.limits import format_size

_METRIC_NAMES = {
    "log_loss": "log loss",
    "auc": "AUC",
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "deviance": "deviance",
    "d2": "D²",
    "pinball_loss": "pinball loss",
}
_LABELS_SHOWN = 6

Lines = dict[str, str]


def fit_json(model: LinearModel) -> dict[str, Any]:
    """The report and the settings of a fit, as `--json` prints them."""
    return dataclasses.asdict(model.report) | {"settings": dataclasses.asdict(model.settings)}


def fit_lines(report: FitReport) -> Lines:
    verdict = "certified" if report.converged else "stopped short of the tolerance"
    if report.gap_is_estimate and report.converged:
        verdict = "an estimate, as a proof needs a penalty and a convex loss"
    rounded = ", for the data rounded to float16" if report.float16 else ""
    lines = {
        "data": f"{report.rows:,} rows, {report.features:,} features",
        **_skipped_line(report.skipped_rows),
        "objective": f"{report.objective:.8g}",
        "gap": f"{report.gap:.2e} ({verdict}{rounded})",
        "passes": f"{report.passes}, in {report.seconds:.1f} s",
        "peak memory": " of ".join(map(format_size, (report.peak_memory, report.memory_limit))),
    }
    if account := report.refresh:
        names = account["dropped"]
        dropped = f"{len(names)} dropped" + (f" ({listed(names)})" if names else "")
        lines["files"] = f"{account['kept']} kept, {account['new']} new, {dropped}"
        if counts := account["new_levels"]:
            lines["new levels"] = ", ".join(f"{n:,} in {quoted(x)}" for x, n in counts.items())
    if report.route:
        lines["route"] = printable(f"{report.route} ({report.route_reason})")
    if report.device_reason:
        peak = report.peak_device_memory
        held = f", holding {format_size(peak)}" if peak else ""
        lines["device"] = f"{report.device}{held} ({printable(report.device_reason)})"
    return lines


def term_lines(terms: dict[str, Any]) -> Lines:
    return {
        kind: printable(f"{len(names)}: {', '.join(names)}", 1000)
        for kind in ("curves", "pairs", "triples")
        if (names := terms[kind])
    }


def _six_digits(value: float) -> str:
    return f"{value:#.6g}".rstrip(".")


def _skipped_line(counts: Any) -> Lines:
    return {"left out": printable(described(counts), 200)} if counts else {}


def metrics_lines(metrics: Metrics, prefix: str = "") -> Lines:
    known = {name: x for key, name in _METRIC_NAMES.items() if (x := metrics.get(key)) is not None}
    lines = {"rows": f"{metrics['rows']:,}"} | _skipped_line(metrics.get("skipped_rows"))
    lines |= {name: _six_digits(value) for name, value in known.items()}
    return {prefix + name: value for name, value in lines.items()}


def subject(classes: list[Label]) -> str:
    if len(classes) == 2:
        return " against ".join(map(show_label, classes[::-1]))
    return f"one of {len(classes)} classes" if classes else "a number"


def search_text(account: dict[str, Any], settings: Settings) -> str:
    """The mean score of each penalty that cross-validation tried."""
    scoring, rows = account["scoring"].removeprefix("neg_"), []
    sign = 1 if scoring == account["scoring"] else -1
    for ratio, *path in zip(
        *(account[key] for key in ("l1_ratios", "strengths", "scores")), strict=True
    ):
        for strength, scores in zip(*path, strict=True):
            chosen = (ratio, strength) == (settings.l1_ratio, settings.strength)
            mean = _six_digits(sign * sum(scores) / len(scores))
            rows.append((f"{strength:.4g}", mean, "chosen" * chosen))
    return aligned([(settings.family.strength, scoring.replace("_", " "), ""), *rows])


def steps_text(steps: list[dict[str, Any]]) -> str:
    """What `auto_features` tried."""
    rows = [(x["step"], _six_digits(x["loss"]), "kept" * x["kept"]) for x in steps]
    return aligned([("tried", "held-out loss", ""), *rows])


def model_text(facts: dict[str, Any]) -> str:
    lines = {
        "model": Settings(**facts["settings"]).describe(),
        "predicts": subject(facts["classes"]),
        **term_lines(facts),
        **fit_lines(FitReport(**facts["report"])),
        "intercept": ", ".join(f"{each:.6g}" for each in facts["intercepts"]),
        "nonzero weights": f"{facts['nonzero_weights']:,}",
    }
    features = [
        (name, f"{effect:+.4f}", f"{coefficient:+.6g}")
        for name, effect, coefficient in (each.values() for each in facts["strongest_features"])
    ]
    header = "strongest features", "effect", "coefficient"
    return f"{aligned(list(lines.items()))}\n\n{aligned([header, *features])}"


def data_text(facts: dict[str, Any]) -> str:
    lines = {"data": f"{facts['rows']:,} rows, {facts['features']:,} features"}
    lines |= _skipped_line(facts["skipped_rows"])
    if labels := facts["labels"]:
        counts = [f"{show_label(label)} ({count:,})" for label, count in labels[:_LABELS_SHOWN]]
        lines["labels"] = ", ".join(counts + ["..."] * bool(labels[_LABELS_SHOWN:]))
    lines["memory"] = (
        f"about {format_size(facts['least_memory'])} will do for a first fit, "
        f"{format_size(facts['resident_memory'])} to hold all the data"
    )
    lines["disk"] = f"about {format_size(facts['disk'])} for the parsed data"
    columns = [
        (
            c["name"],
            c["read_as"],
            f"{c['missing']:.1%}" if c["missing"] else "",
            f"{c['features'] or ''}",
            c["values"],
        )
        for c in facts["columns"]
    ]
    header = "column", "read as", "missing", "features", "values"
    table = aligned([header, *columns]) if columns else ""
    warnings = "\n".join(f"warning: {warning}" for warning in facts["warnings"])
    return "\n\n".join(filter(None, [table, aligned(list(lines.items())), warnings]))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell, 100) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
