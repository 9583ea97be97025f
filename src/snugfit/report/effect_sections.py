"""The part of the page that explains a model: its columns by spread, and a chart for each."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from snugfit.data.encoding.encoders import Standardised
from snugfit.data.labels import show_label
from snugfit.data.names import printable
from snugfit.drawing.charts import Axis, curve_chart, heat_map
from snugfit.drawing.page import bar, section, signed_bar, table
from snugfit.linear.model import LinearModel
from snugfit.report.effects import MOST_CHARTED, Bars, Curve, Effect, HeatMap
from snugfit.report.features import Feature

_DENSITY_BINS = 40


def effect_sections(model: LinearModel, effects: list[Effect]) -> Iterator[str]:
    total, most = sum(each.spread for each in effects) or 1, effects[0].spread or 1
    rows = (
        [_cell(name), f"{spread:.3g}", f"{spread / total:.1%}", bar(spread / most)]
        for name, spread, *_ in effects[:MOST_CHARTED]
    )
    caption = (
        f"A spread is the standard deviation of what a column adds to the score. {_meaning(model)} "
        "Columns joined by × have only what they do not explain one by one."
    )
    yield section("Columns", caption, table(["column", "spread", "share", ""], rows), "wide")
    for name, spread, score, charts in effects:
        caption = (
            f"{spread / total:.1%} of the spread{', with its other parts' * bool(charts[1:])}."
        )
        if len(model.coef) > 1 and model.classes:
            caption += f" For the class {printable(show_label(model.classes[score]), 100)}."
        for chart in charts:
            if isinstance(chart, Curve):
                title, body = name, _curve(model, chart)
                note = "The grey bars show where the rows are."
            elif isinstance(chart, Bars):
                title, body, note = chart.title, _bars(chart), ""
            else:
                title = name
                body = _heat_map(chart)
                note = "An empty cell had no rows in the sample."
            yield section(printable(title, 200), f"{caption} {note}", body)


def feature_section(model: LinearModel, features: list[Feature]) -> str:
    """The table of the strongest features, for a model whose features are its columns."""
    rows = (
        [_cell(name), f"{weight:+.6g}", f"{effect:+.4f}", bar(effect / abs(features[0].effect))]
        for name, effect, weight in features
    )
    caption = f"An effect is that of one standard deviation of the feature. {_meaning(model)}"
    return section(
        "Strongest features", caption, table(["feature", "coefficient", "effect", ""], rows), "wide"
    )


def _meaning(model: LinearModel) -> str:
    if len(model.classes) == 2:
        return f"A positive effect points to {printable(show_label(model.classes[1]), 100)}."
    if model.settings.has_log_link:
        return "The score is the logarithm of the prediction, so an effect of 0.1 adds about 10%."
    return "A positive effect raises the score."


def _cell(name: str) -> str:
    return escape(printable(name, 100))


def _curve(model: LinearModel, curve: Curve) -> str:
    assert model.encoding is not None
    encoder: Any = model.encoding.encoders[curve.variable.field]
    points, values, title = curve.points, curve.values, printable(curve.variable.name, 50)
    if isinstance(encoder, Standardised):
        points, values = (each * encoder.scale + encoder.mean for each in (points, values))
        x = Axis.between(title, points[0], points[-1])
    else:
        ticks = np.linspace(points[0], points[-1], 4).tolist()
        x = Axis(title, ticks, labels=list(map(encoder.shown, ticks)))
    counts, _ = np.histogram(values, np.linspace(x.ticks[0], x.ticks[-1], _DENSITY_BINS + 1))
    y = Axis.between("effect", curve.effects.min(), curve.effects.max())
    return curve_chart(x, y, list(zip(points, curve.effects, strict=True)), counts.tolist())


def _bars(bars: Bars) -> str:
    most = np.abs(bars.effects).max(initial=0) or 1
    rows = (
        [_cell(name), f"{share:.1%}", f"{effect:+.3g}", signed_bar(effect / most)]
        for name, effect, share in zip(*bars[1:], strict=True)
    )
    return table(["", "rows", "effect", ""], rows)


def _heat_map(found: HeatMap) -> str:
    rows, columns = (
        (printable(name, 40), [printable(each, 100) for each in cells])
        for name, cells in found.sides
    )
    return heat_map(rows, columns, found.effects.tolist())
