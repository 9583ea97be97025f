"""Small charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 440, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 34, 14, 44
_HISTOGRAM_HEIGHT, _TITLE_ROOM, _LETTER, _LONGEST_LABEL = 60, 30, 7, 15

Point = tuple[float, float]
Side = tuple[str, Sequence[str]]  # of a heat map: its title, and the names of its cells


class Axis(NamedTuple):
    title: str
    ticks: list[float]  # the first and the last are its ends
    log: bool = False
    labels: Sequence[str] = ()  # in place of the ticks' numbers

    @classmethod
    def up_to(cls, title: str, high: float, least_step: float = 0.0) -> "Axis":
        """From 0, in round steps."""
        return cls.between(title, 0, high, max(least_step, 1e-9))

    @classmethod
    def between(cls, title: str, low: float, high: float, least_step: float = 0.0) -> "Axis":
        """In round steps."""
        rough = max((high - low) / 5, least_step, 1e-9 * abs(high)) or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        return cls(title, [step * k for k in range(first, last + 1)])

    @classmethod
    def decades(cls, title: str, low: float) -> "Axis":
        """From `low` up to 1."""
        count = max(1, math.ceil(-math.log10(low)))
        step = math.ceil(count / 6)
        return cls(
            title, [10.0**-k for k in range(step * math.ceil(count / step), -1, -step)], True
        )

    def share(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.ticks[0])) / (
            scale(self.ticks[-1]) - scale(self.ticks[0])
        )

    def label(self, tick: float) -> str:
        if self.labels:
            return self.labels[self.ticks.index(tick)]
        return f"1e{round(math.log10(tick))}" if self.log and tick != 1 else f"{tick:g}"


class Guide(NamedTuple):
    """A dashed line to compare with."""

    label: str
    start: Point
    end: Point


def line_chart(
    x: Axis, y: Axis, points: Sequence[Point], guide: Guide | None, *, dots: bool
) -> str:
    frame = _Frame(x, y)
    marks = (f'<circle cx="{frame.across(a)}" cy="{frame.up(b)}" r="2.5"/>' for a, b in points)
    return frame.around([frame.line("data", points), *(marks if dots else ())], guide)


def curve_chart(x: Axis, y: Axis, points: Sequence[Point], counts: Sequence[int]) -> str:
    """A line over a histogram, whose bins divide the x axis evenly."""
    frame, width = _Frame(x, y), (_WIDTH - _LEFT - _RIGHT) / len(counts)
    unit = _HISTOGRAM_HEIGHT / max(1, *counts)
    bars = [
        _rect("density", _LEFT + k * width, _HEIGHT - _BOTTOM - unit * count, width, unit * count)
        for k, count in enumerate(counts)
        if count
    ]
    return frame.around([*bars, frame.line("data", points)], None)


def heat_map(rows: Side, columns: Side, values: Sequence[Sequence[float]]) -> str:
    """Blue above 0 and orange below. A value of NaN leaves its cell empty."""
    left, below = (
        _TITLE_ROOM + _LETTER * max(map(len, map(_short, names)), default=0)
        for _, names in (rows, columns)
    )
    width, height = (_WIDTH - left) / max(1, len(columns[1])), max(16, 160 // max(1, len(rows[1])))
    bottom, parts = height * len(rows[1]), []
    most = max((abs(x) for row in values for x in row if not math.isnan(x)), default=0) or 1
    for j, name in enumerate(columns[1]):
        at = (round(left + (j + 0.5) * width + 4, 1), bottom + 6)
        parts.append(_text(at, "end", _short(name), -90))
    for i, (name, row) in enumerate(zip(rows[1], values, strict=True)):
        parts.append(_text((left - 6, (i + 0.5) * height + 4), "end", _short(name)))
        for j, value in enumerate(row):
            if not math.isnan(value):
                place = left + j * width, i * height, width, height
                tip = f"{name}, {columns[1][j]}: {value:+.3g}"
                parts.append(_rect("up" if value > 0 else "down", *place, abs(value) / most, tip))
    parts.append(_text((12, bottom / 2), "middle", rows[0], -90))
    parts.append(_text(((_WIDTH + left) / 2, bottom + below - 6), "middle", columns[0]))
    legend = (
        f'<ul class="legend"><li><i class="down"></i>{-most:+.3g}</li>'
        f'<li><i class="up"></i>{most:+.3g}</li></ul>'
    )
    return _svg(parts, f"{rows[0]} by {columns[0]}", bottom + below) + legend


def stacked_chart(
    x: Axis,
    y: Axis,
    places: Sequence[float],
    layers: dict[str, Sequence[float]],
    guide: Guide | None,
) -> str:
    """The first layer is the lowest. A legend follows the chart."""
    frame, parts, legend, floor = _Frame(x, y), [], [], [0.0] * len(places)
    for number, (name, heights) in enumerate(layers.items()):
        top = [below + height for below, height in zip(floor, heights, strict=True)]
        outline = [*zip(places, top, strict=True), *zip(places[::-1], floor[::-1], strict=True)]
        if any(heights):
            parts.append(frame.line(f"layer{number}", outline))
            legend.append(f'<li><i class="layer{number}"></i>{escape(name)}</li>')
        floor = top
    return frame.around(parts, guide) + f'<ul class="legend">{"".join(legend)}</ul>'


class _Frame(NamedTuple):
    x: Axis
    y: Axis

    def across(self, value: float) -> float:
        return round(_LEFT + self.x.share(value) * (_WIDTH - _LEFT - _RIGHT), 1)

    def up(self, value: float) -> float:
        return round(_HEIGHT - _BOTTOM - self.y.share(value) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def line(self, kind: str, path: Sequence[Point]) -> str:
        places = " ".join(f"{self.across(a)},{self.up(b)}" for a, b in path)
        return f'<polyline class="{kind}" points="{places}"/>'

    def around(self, marks: list[str], guide: Guide | None) -> str:
        (x, y), across, up = self, self.across, self.up
        parts = [self.line("grid", [(x.ticks[0], tick), (x.ticks[-1], tick)]) for tick in y.ticks]
        parts += [_text((_LEFT - 8, up(tick) + 4), "end", y.label(tick)) for tick in y.ticks]
        below = _HEIGHT - _BOTTOM + 18
        parts += [_text((across(tick), below), "middle", x.label(tick)) for tick in x.ticks]
        parts.append(_text(((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6), "middle", x.title))
        parts.append(_text((12, (_TOP + _HEIGHT - _BOTTOM) / 2), "middle", y.title, -90))
        parts += marks
        if guide:
            start = across(guide.start[0]) + 6, up(guide.start[1]) - 6
            parts += [self.line("guide", guide[1:]), _text(start, "start", guide.label)]
        return _svg(parts, f"{y.title} by {x.title}", _HEIGHT)


def _svg(parts: list[str], title: str, height: float) -> str:
    frame = f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}"'
    return f"<svg {frame}>{''.join(parts)}</svg>"


def _rect(
    kind: str, x: float, y: float, width: float, height: float, opacity: float = 1, tip: str = ""
) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    title = f"<title>{escape(tip)}</title>" if tip else ""
    return f'<rect class="{kind}" {place} fill-opacity="{opacity:.2f}">{title}</rect>'


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _text(at: Point, anchor: str, words: str, turn: int = 0) -> str:
    place = f"translate({at[0]} {at[1]}) rotate({turn})"
    return f'<text transform="{place}" text-anchor="{anchor}">{escape(words)}</text>'
