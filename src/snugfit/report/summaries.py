"""A fit or an evaluation as a few aligned lines."""

from snugfit.linear.evaluation import Metrics
from snugfit.linear.model import FitReport
from snugfit.memory.limits import format_size

_METRIC_NAMES = {"log_loss": "log loss", "auc": "AUC", "accuracy": "accuracy"}


def fit_summary(report: FitReport) -> str:
    verdict = "certified" if report.converged else "stopped short of the tolerance"
    return _aligned(
        {
            "data": f"{report.rows:,} rows, {report.features:,} features",
            "objective": f"{report.objective:.8g}",
            "gap": f"{report.gap:.2e} ({verdict})",
            "passes": f"{report.passes}, in {report.seconds:.1f} s",
            "peak memory": " of ".join(map(format_size, (report.peak_memory, report.memory_limit))),
        }
    )


def metrics_summary(metrics: Metrics) -> str:
    known = {name: metrics[key] for key, name in _METRIC_NAMES.items() if metrics[key] is not None}
    return _aligned({"rows": f"{metrics['rows']:,}"} | {k: f"{v:.6f}" for k, v in known.items()})


def _aligned(lines: dict[str, str]) -> str:
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in lines.items())
