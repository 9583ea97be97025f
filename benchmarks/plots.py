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


def time_against_memory(results: list[tuple[str, str, int, float]], out: Path) -> None:
    figure = _figure(6.4, 3.4)
    axes = figure.subplots()
    for tool, marker in (("By hand", "s"), ("snugfit", "o")):
        points = [(size, ratio) for its, _, size, ratio in results if its == tool]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=tool)
    axes.set(xlabel="Peak RSS, MB", ylabel="Time over the plain step's", xlim=0, ylim=(0, 1.6))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(out, dpi=110)
    print(f"\nThe plot is {out}.")
