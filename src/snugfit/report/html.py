"""A fit as one self-contained page. It has no script, and all text from the data is escaped."""

from html import escape
from typing import Any, NamedTuple

from snugfit.data.labels import show_label
from snugfit.data.names import printable
from snugfit.drawing.charts import Axis, Guide, line_chart
from snugfit.drawing.page import bar, section, table, write_sections
from snugfit.linear.evaluation import Metrics, evaluate
from snugfit.linear.model import FitReport, LinearModel, model_of
from snugfit.memory.limits import MB, format_size
from snugfit.metrics.curves import Curves
from snugfit.report.features import strongest_features
from snugfit.report.summaries import fit_lines, metrics_lines, subject
from snugfit.runtime.files import PathLike, check_writable
from snugfit.runtime.job import start_job

_PHASES = {
    "reading": "reading the input",
    "waiting": "waiting for blocks",
    "solving": "solving",
    "checkpoints": "writing checkpoints",
    "kernels": "loading kernels",
    "other": "other",
}
_LEAST_GAP = 1e-15  # on a scale of logarithms
_DIAGONAL = Guide("", (0, 0), (1, 1))


class Quality(NamedTuple):
    rows_are: str  # such as "held-out"
    metrics: Metrics
    curves: Curves


def write_report(model: Any, X: Any, y: Any = None, *, out: PathLike) -> None:
    """Write the page of a fitted estimator, with its ROC and calibration on `X` and `y`."""
    check_writable(out)
    fitted, curves = model_of(model), Curves()
    with start_job(model.memory_limit, model.n_jobs, spill_dir=model.spill_dir) as job:
        write_page(fitted, Quality("evaluated", evaluate(fitted, X, y, job, curves), curves), out)


def write_page(model: LinearModel, quality: Quality, out: PathLike) -> None:
    name = model.encoding and model.encoding.target.field.name
    target = f"{name}: " if name else ""
    title = printable(target + subject(model.classes), 200)
    lines = {"model": model.settings.describe()} | fit_lines(model.report)
    two_classes = len(model.classes) == 2
    lines |= metrics_lines(quality.metrics, f"{quality.rows_are} ")
    sections = [
        section("The fit", "", table([], (map(escape, line) for line in lines.items()))),
        _time(model.report),
        _gap(model),
        _memory(model.report),
        _roc(quality) if two_classes else "",
        _calibration(quality) if two_classes and model.has_probabilities else "",
        _features(model),
    ]
    write_sections(title, sections, out)


def _time(report: FitReport) -> str:
    spent = {
        name: report.seconds_by_phase[key]
        for key, name in _PHASES.items()
        if key in report.seconds_by_phase
    }
    rows = (
        [name, f"{seconds:.2f} s", bar(seconds / max(spent.values()))]
        for name, seconds in spent.items()
    )
    caption = "While the solver waits, it helps to read and score the next blocks."
    return section("Where the time went", caption, table([], rows))


def _gap(model: LinearModel) -> str:
    gaps, tol = model.report.gap_by_pass, model.settings.tol
    x, y = (
        Axis.up_to("pass", len(gaps), 1),
        Axis.decades("gap", max(min(*gaps, tol or 1), _LEAST_GAP)),
    )
    guide = Guide("tolerance", (0, tol), (x.ticks[-1], tol)) if tol else None
    chart = line_chart(
        x,
        y,
        [(k, min(max(gap, _LEAST_GAP), 1)) for k, gap in enumerate(gaps, 1)],
        guide,
        dots=len(gaps) < 60,
    )
    kind = "An estimate of" if model.report.gap_is_estimate else "A proven bound on"
    return section("Gap by pass", f"{kind} the relative distance from the optimum.", chart)


def _memory(report: FitReport) -> str:
    points = [(seconds, size / MB) for seconds, size in report.memory_by_second]
    most, limit = max(size for _, size in points), report.memory_limit / MB
    in_view = limit < 4 * most  # a far limit would flatten the line
    x, y = (
        Axis.up_to("seconds", report.seconds),
        Axis.up_to("MB", 1.05 * (limit if in_view else most)),
    )
    guide = Guide("limit", (0, limit), (x.ticks[-1], limit)) if in_view else None
    caption = f"Resident memory. The limit was {format_size(report.memory_limit)}."
    return section("Memory", caption, line_chart(x, y, points, guide, dots=False))


def _roc(quality: Quality) -> str:
    if not quality.curves.roc:
        return section("ROC", f"The {quality.rows_are} rows are all of one class.", "")
    x, y = Axis.up_to("false positive rate", 1), Axis.up_to("true positive rate", 1)
    caption = f"AUC {quality.metrics['auc']:.4f} on the {quality.rows_are} rows."
    return section("ROC", caption, line_chart(x, y, quality.curves.roc, _DIAGONAL, dots=False))


def _calibration(quality: Quality) -> str:
    bins = quality.curves.calibration
    enough = min(30, max(rows for *_, rows in bins))
    points = [(predicted, observed) for predicted, observed, rows in bins if rows >= enough]
    x, y = Axis.up_to("predicted probability", 1), Axis.up_to("observed share", 1)
    caption = f"On the {quality.rows_are} rows, in bins of at least {enough}."
    return section("Calibration", caption, line_chart(x, y, points, _DIAGONAL, dots=True))


def _features(model: LinearModel) -> str:
    features = strongest_features(model)
    rows = (
        [
            escape(printable(name, 100)),
            f"{coefficient:+.6g}",
            f"{effect:+.4f}",
            bar(effect / abs(features[0].effect)),
        ]
        for name, effect, coefficient in features
    )
    caption = "A positive effect raises the score."
    if len(model.classes) == 2:
        caption = f"A positive effect points to {printable(show_label(model.classes[1]))}."
    if model.encoding:
        caption += " A number's effect is for one standard deviation, its coefficient for one unit."
    return section(
        "Strongest features",
        caption,
        table(["feature", "coefficient", "effect", ""], rows),
        "wide",
    )
