"""A fit as one self-contained page. It has no script, and all text from the data is escaped."""

from html import escape
from typing import Any, NamedTuple

from snugfit.data.names import printable
from snugfit.data.opening import open_source
from snugfit.drawing.charts import Axis, Guide, line_chart
from snugfit.drawing.page import bar, section, table, write_sections
from snugfit.execution.columns import moments
from snugfit.execution.executor import executor_for
from snugfit.linear.evaluation import Metrics, metrics_of, require_one_target
from snugfit.linear.model import FitReport, LinearModel, model_of
from snugfit.memory.limits import MB, format_size
from snugfit.metrics.curves import Curves
from snugfit.report.effect_sections import effect_sections, feature_section
from snugfit.report.effects import effects_of
from snugfit.report.features import strongest_features, terms_of
from snugfit.report.summaries import fit_lines, metrics_lines, subject, term_lines
from snugfit.runtime.files import PathLike, check_writable
from snugfit.runtime.job import Job, start_job

_PHASES = {
    "reading": "reading the input",
    "waiting": "waiting for blocks",
    "choosing": "choosing features",
    "solving": "solving",
    "checkpoints": "writing checkpoints",
    "kernels": "loading kernels",
    "other": "other",
}
_LEAST_GAP = 1e-15  # on a scale of logarithms
_DIAGONAL = Guide("", (0, 0), (1, 1))


class Quality(NamedTuple):
    """A model's metrics, curves and explanation on some rows, as the page shows them."""

    rows_are: str  # such as "held-out"
    metrics: Metrics
    curves: Curves
    explanation: list[str]  # its sections


def quality_of(model: LinearModel, X: Any, y: Any, rows_are: str, job: Job) -> Quality:
    require_one_target(model)
    with open_source(X, y, job, trained=model.trained) as source:
        metrics = metrics_of(model, source, job, curves := Curves())
        if model.encoding:
            explanation = list(effect_sections(model, effects_of(model, source, job)))
        else:
            found = moments(source, executor_for(source, None, job))
            deviations = found.norms / max(1.0, found.rows) ** 0.5
            explanation = [feature_section(model, strongest_features(model, deviations))]
    return Quality(rows_are, metrics, curves, explanation)


def write_report(model: Any, X: Any, y: Any = None, *, out: PathLike) -> None:
    """Write one self-contained HTML page about a model, as `snugfit train --report` does.

    The page shows the model's metrics on the given rows, the effect of each column, and where the
    fit's time and memory went. It is made under the model's own `memory_limit`.

    Parameters
    ----------
    model : estimator
        A fitted estimator of snugfit's, with one target.
    X : Dataset, frame, array or sparse matrix
        The rows to evaluate, preferably ones that the model was not fitted to.
    y : array-like of shape (n_rows,), default=None
        The labels. Leave it out for a `Dataset`, which brings its own.
    out : str or path
        The file to write.

    Raises
    ------
    InputError
        If the model is not snugfit's or has several targets, or if the data does not suit it.
    MemoryLimitError
        If the model's `memory_limit` is too small.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import pathlib, snugfit
    >>> X, y = [[0], [1], [2], [3]], [0, 1, 0, 1]
    >>> snugfit.write_report(snugfit.LogisticRegression().fit(X, y), X, y, out="fit.html")
    >>> "Where the time went" in pathlib.Path("fit.html").read_text(encoding="utf-8")
    True
    """
    check_writable(out)
    fitted = model_of(model)
    with start_job(model.memory_limit, model.n_jobs, spill_dir=model.spill_dir) as job:
        write_page(fitted, quality_of(fitted, X, y, "evaluated", job), out)


def write_page(model: LinearModel, quality: Quality, out: PathLike) -> None:
    name = model.encoding and model.encoding.target.field.name
    target = f"{name}: " if name else ""
    title = printable(target + subject(model.classes), 200)
    lines = {"model": model.settings.describe()} | term_lines(terms_of(model))
    lines |= fit_lines(model.report)
    two_classes = len(model.classes) == 2
    lines |= metrics_lines(quality.metrics, f"{quality.rows_are} ")
    sections = [
        section("The fit", "", table([], (map(escape, line) for line in lines.items()))),
        _roc(quality) if two_classes else "",
        _calibration(quality) if two_classes and model.has_probabilities else "",
        *quality.explanation,
        _time(model.report),
        _gap(model),
        _memory(model.report),
    ]
    write_sections(title, sections, out)


def _time(report: FitReport) -> str:
    by_phase = report.seconds_by_phase
    spent = {name: by_phase[key] for key, name in _PHASES.items() if key in by_phase}
    rows = ([name, f"{x:.2f} s", bar(x / max(spent.values()))] for name, x in spent.items())
    caption = "While the solver waits, it helps to read and score the next blocks."
    return section("Where the time went", caption, table([], rows))


def _gap(model: LinearModel) -> str:
    gaps, tol = model.report.gap_by_pass, model.settings.tol
    x = Axis.up_to("pass", len(gaps), 1)
    y = Axis.decades("gap", max(min(*gaps, tol or 1), _LEAST_GAP))
    guide = Guide("tolerance", (0, tol), (x.ticks[-1], tol)) if tol else None
    points = [(k, min(max(gap, _LEAST_GAP), 1)) for k, gap in enumerate(gaps, 1)]
    chart = line_chart(x, y, points, guide, dots=len(gaps) < 60)
    kind = "An estimate of" if model.report.gap_is_estimate else "A proven bound on"
    return section("Gap by pass", f"{kind} the relative distance from the optimum.", chart)


def _memory(report: FitReport) -> str:
    points = [(seconds, size / MB) for seconds, size in report.memory_by_second]
    most, limit = max(size for _, size in points), report.memory_limit / MB
    in_view = limit < 4 * most  # a far limit would flatten the line
    x = Axis.up_to("seconds", report.seconds)
    y = Axis.up_to("MB", 1.05 * (limit if in_view else most))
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
