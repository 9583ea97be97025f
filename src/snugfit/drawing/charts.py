"""Small charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 440, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 18, 14, 44

Point = tuple[float, float]


class Axis(NamedTuple):
    title: str
    ticks: list[float]  # the first and the last are its ends
    log: bool = False

    @classmethod
    def up_to(cls, title: str, high: float, least_step: float = 0.0) -> "Axis":
        """From 0, in round steps."""
        rough = max(high / 5, least_step, 1e-9)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return cls(title, [step * k for k in range(max(1, math.ceil(high / step - 1e-9)) + 1)])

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
        title = escape(f"{y.title} by {x.title}")
        frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}"'
        return f"<svg {frame}>{''.join(parts)}</svg>"


def _text(at: Point, anchor: str, words: str, turn: int = 0) -> str:
    place = f"translate({at[0]} {at[1]}) rotate({turn})"
    return f'<text transform="{place}" text-anchor="{anchor}">{escape(words)}</text>'
