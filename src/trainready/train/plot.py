"""Draws `loss.svg`, with one panel for the losses and one for the reward.

It contains no text from the user, so nothing needs escaping.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from trainready.train.curves import Curve, share, thinned

PANELS = (("loss", "validation_loss"), ("reward",))
COLOURS = {"loss": "#0072b2", "validation_loss": "#d55e00", "reward": "#009e73"}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 300, 100, 690, 40, 255
MAX_POINTS, MAX_DOTS = 400, 30


def svg(curves: Mapping[str, Curve]) -> str:
    steps = min(curve[0][0] for curve in curves.values()), max(curve[-1][0] for curve in curves.values())
    groups = (
        {name: thinned(curves[name], MAX_POINTS) for name in names if name in curves} for names in PANELS
    )
    panels = ["\n".join(_panel(group, *steps)) for group in groups if group]
    height = HEIGHT * len(panels)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#444">',
            '<rect width="100%" height="100%" fill="white"/>',
            *(f'<g transform="translate(0 {HEIGHT * n})">\n{panel}\n</g>' for n, panel in enumerate(panels)),
            "</svg>\n",
        ]
    )


def round_ticks(low: float, high: float, finest: float) -> list[float]:
    """Returns ticks that cover `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / 6, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [gap * n for n in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _panel(curves: Mapping[str, Curve], first: float, last: float) -> Iterator[str]:
    values = [value for curve in curves.values() for _, value in curve]
    # Four digits at most, so that every label fits the margin.
    levels = round_ticks(min(values), max(values), max(*map(abs, values), 1e-30) / 1000)
    low, high = levels[0], levels[-1]

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * share(step, first, last):.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * share(value, low, high):.1f}"

    for value in levels:
        yield f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#e4e4e4"/>'
        yield f'<text x="{LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{value:.4g}</text>'
    for tick in (round(each) for each in round_ticks(first, last, 1) if first <= each <= last):
        yield f'<text x="{x(tick)}" y="{BOTTOM + 18}" text-anchor="middle">{tick}</text>'
    yield f'<text x="{(LEFT + RIGHT) // 2}" y="{BOTTOM + 36}" text-anchor="middle">step</text>'
    for place, (name, curve) in enumerate(curves.items()):
        colour, label = COLOURS[name], name.replace("_", " ")
        points = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        yield f'<text x="{LEFT + 50 * place}" y="24" fill="{colour}" font-weight="bold">{label}</text>'
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        if len(curve) > MAX_DOTS:
            continue
        for step, value in curve:
            yield f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour}"/>'
