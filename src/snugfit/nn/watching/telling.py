"""An account as a few lines for the terminal, and as a page."""

import itertools
import re
from html import escape

from snugfit.drawing.charts import Axis, Guide, stacked_chart
from snugfit.drawing.page import bar, section, table, write_sections
from snugfit.memory.limits import MB, format_size
from snugfit.nn.watching.account import Account
from snugfit.nn.watching.findings import Finding, holders, size_text
from snugfit.nn.watching.probe import CATEGORIES, Probe
from snugfit.nn.watching.series import Row
from snugfit.runtime.files import PathLike

_MODULES_SHOWN = 10
_NO_STEP = "No training step was seen: a forward pass, a backward pass and then optimizer.step()."


def summary(account: Account, findings: list[Finding]) -> str:
    lines = [_headline(account)]
    if account.steps:
        seconds = account.seconds_by_phase()
        ranked = sorted(seconds.items(), key=lambda each: -each[1])
        shares = (f"{name} {each / sum(seconds.values()):.0%}" for name, each in ranked if each)
        lines += [f"Time: {', '.join(shares)}."]
    if account.probe:
        lines += [f"At a step's peak: {holders(account.probe.peak).removeprefix('Tensors held: ')}"]
    for kind, evidence, remedy in findings:
        lines += ["", f"{kind.capitalize()}: {evidence}", f"  {remedy}"]
    return "\n".join(lines + ["No findings."] * (not findings and account.steps > 0))


def write_page(account: Account, findings: list[Finding], out: PathLike) -> None:
    sections = [
        section("Summary", _headline(account) + " No findings." * (not findings), "", "wide")
    ]
    sections += map(_finding, findings)
    sections += [_whole_run(account)] + ([_steps(account)] if account.steps else [])
    if account.probe:
        sections += [_one_step(account, account.probe), _modules(account.probe)]
    write_sections("Where a training loop's memory and time went", sections, out)


def _finding(finding: Finding) -> str:
    kind, evidence, remedy = finding
    html = section(kind.capitalize(), evidence, f"<div>{escape(remedy)}</div>", "finding")
    return re.sub(r"\(`([^<]*)`\)", r"(<code>\1</code>)", html)  # a line of code, escaped already


def _headline(account: Account) -> str:
    seconds = sum(account.seconds_by_phase().values())
    text = f"{account.steps:,} step{'s' * (account.steps != 1)} in {seconds:.1f} s."
    limit = f" of {format_size(account.ceiling)}" * account.limit_is_stated
    holder = "The GPU" if account.on_gpu else "The process"
    held = f"{holder} held up to {format_size(account.peak)}"
    return f"{text if account.steps else _NO_STEP} {held}{limit}."


def _memory_chart(account: Account, rows: list[Row], names: tuple[str, ...]) -> str:
    """Each row is seconds, and then the bytes of each name."""
    most, limit = max(sum(row[1:]) for row in rows) / MB, account.ceiling / MB
    in_view = limit < 4 * most  # a far limit would flatten the chart
    x, y = Axis.up_to("seconds", rows[-1][0]), Axis.up_to("MB", 1.1 * max(limit * in_view, most))
    label = "limit" if account.limit_is_stated else "what was free"
    guide = Guide(label, (0, limit), (x.ticks[-1], limit)) if in_view else None
    layers = {name: [row[k] / MB for row in rows] for k, name in enumerate(names, 1)}
    return stacked_chart(x, y, [row[0] for row in rows], dict(layers), guide)


def _whole_run(account: Account) -> str:
    rows: list[Row] = [
        (seconds, min(live, account.base), max(live - account.base, 0), waste)
        for seconds, live, waste in account.memory
    ]
    chart = _memory_chart(account, rows, ("all else", "the loop's own", "freed but still held"))
    return section("Memory over the run", "The highest reading in each stretch of time.", chart)


def _one_step(account: Account, probe: Probe) -> str:
    rows = probe.timeline.rows
    chart = _memory_chart(account, rows, CATEGORIES) if rows else ""
    return section("Tensors in one step", "The latest step that was followed in detail.", chart)


def _modules(probe: Probe) -> str:
    sizes = sorted(probe.peak.by_module.items(), key=lambda each: -each[1])[:_MODULES_SHOWN]
    rows = ([escape(name), size_text(size), bar(size / sizes[0][1])] for name, size in sizes)
    caption = f"At that step's peak, in the {probe.peak.phase.name.lower()} phase."
    return section("Activations by module", caption, table([], rows))


def _steps(account: Account) -> str:
    rows = account.times.rows
    ends = list(itertools.accumulate(row[0] for row in rows))
    places = [place for row, end in zip(rows, ends, strict=True) for place in (end - row[0], end)]
    each = [account.seconds_by_phase([row]) for row in rows]
    layers = {
        name: [
            1000 * own[name] / row[0] for own, row in zip(each, rows, strict=True) for _ in range(2)
        ]
        for name in each[0]
    }
    longest = max(1000 * sum(row[1:]) / row[0] for row in rows)
    x, y = Axis.up_to("step", ends[-1], 1), Axis.up_to("milliseconds", longest)
    caption = "How long each step took, and in which phase."
    if any(layers["loading"]):
        caption += " The time for loading batches is estimated by sampling."
    return section("Time by phase", caption, stacked_chart(x, y, places, dict(layers), None))
