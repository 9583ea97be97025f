"""The plots in the docs."""

from pathlib import Path


def _figure(width: float, height: float):
    from matplotlib.figure import Figure  # the tests import benchmarks without it

    return Figure(figsize=(width, height), layout="constrained")


def race(results: list[tuple[str, float, float]], title: str, out: Path) -> None:
    """Each result is a tool, its seconds and its peak in MB."""
    figure = _figure(8, 1 + 0.4 * len(results))
    tools, *measures = zip(*sorted(results, key=lambda each: -each[1]), strict=True)
    colours = ["C1" if tool.startswith("snugfit") else "C7" for tool in tools]
    labels = (("Seconds", "%.1f"), ("Peak RSS, MB", "%.0f"))
    for axes, values, (label, style) in zip(
        figure.subplots(1, 2, sharey=True), measures, labels, strict=True
    ):
        axes.bar_label(axes.barh(tools, values, color=colours), fmt=style, padding=3)
        axes.set(xlabel=label, xlim=(0, 1.2 * max(values)))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(out, dpi=110)
    print(f"\nThe plot is {out}.")
