"""Prints a benchmark's table, and with `--publish` writes it and its plot into docs/benchmarks.md."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from html import escape

from bench.shared import ROOT

DOCS = ROOT / "docs"


def plain_parser(description: str | None) -> argparse.ArgumentParser:
    # Left to itself, argparse in Python 3.14 would name the program `python -m bench`, without the comparison.
    return argparse.ArgumentParser(sys.argv[0], description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = plain_parser(description)
    arguments.add_argument("--publish", action="store_true", help="write the results into docs/benchmarks.md")
    return arguments


def require(condition: bool, failure: str) -> None:
    """A benchmark whose answers are wrong has no figures."""
    if not condition:
        raise SystemExit(f"wrong answer: {failure}")


def progress(step: str) -> None:
    print(step, file=sys.stderr)


def missed(is_met: bool) -> str:
    """What follows a target in a table."""
    return "" if is_met else ", **missed**"


def at_least(target: float, ratio: float) -> str:
    return f"≥ {target:g}×{missed(ratio >= target)}"


def at_most(target: float, ratio: float) -> str:
    return f"≤ {target:g}×{missed(ratio <= target)}"


def markdown(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def show(name: str, headings: Sequence[str], rows: Sequence[Sequence[object]], publishing: bool) -> None:
    print(markdown(headings, rows))
    if publishing:
        publish(name, headings, rows)


def publish(name: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- /name -->`, or adds such a section."""
    page, opening, closing = DOCS / "benchmarks.md", f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, _, rest = page.read_text().partition(opening)
    page.write_text(before + opening + markdown(headings, rows) + closing + rest.partition(closing)[2])


def plot(name: str, bars: Sequence[tuple[str, float, float]]) -> None:
    """Writes docs/images/NAME.svg: for each (label, ratio, target) a bar from 1 on a log scale, and a tick at the target."""
    values = [value for _, ratio, target in bars for value in (ratio, target)]
    low, high = math.floor(math.log2(min(1, *values))), math.ceil(math.log2(max(2, *values)))
    left, width, pitch = 20 + 6.4 * max(len(label) for label, _, _ in bars), 380, 24
    bottom = 12 + pitch * len(bars)

    def x(ratio: float) -> float:
        return round(left + width * (math.log2(ratio) - low) / (high - low), 1)

    shapes = []
    for ratio in (2.0**power for power in range(low, high + 1)):
        shapes.append(f'<path d="M{x(ratio)} 8V{bottom}" stroke="{"#555" if ratio == 1 else "#e2e5e9"}"/>')
        shapes.append(f'<text x="{x(ratio)}" y="{bottom + 14}" text-anchor="middle">{ratio:g}×</text>')
    for number, (label, ratio, target) in enumerate(bars):
        y, colour = 22 + pitch * number, "#2f7de1" if ratio >= target else "#d98324"
        shapes.append(f'<text x="{left - 10:.0f}" y="{y + 4}" text-anchor="end">{escape(label)}</text>')
        shapes.append(f'<path d="M{x(1)} {y}H{x(ratio)}" stroke="{colour}" stroke-width="14"/>')
        shapes.append(f'<path d="M{x(target)} {y - 10}v20" stroke="#111" stroke-width="2"/>')
        shapes.append(f'<text x="{left + width + 12:.0f}" y="{y + 4}" font-weight="600">{ratio:.3g}×</text>')
    legend = "Lockstep's advantage; a tick marks the target, and orange misses it"
    shapes.append(f'<text x="{left + width / 2:.0f}" y="{bottom + 32}" text-anchor="middle" fill="#555">{legend}</text>')
    write_svg(name, left + width + 70, bottom + 42, shapes)


def plot_curves(name: str, curves: Mapping[str, Sequence[tuple[float, float]]]) -> None:
    """Writes docs/images/NAME.svg: for each system its (recall, queries a second), with misses and rates on log scales."""
    recalls, rates = (0.9, 0.95, 0.98, 0.99, 0.995), [rate for points in curves.values() for _, rate in points]
    low, high = math.floor(math.log2(min(rates) / 100)), math.ceil(math.log2(max(rates) / 100))
    left, width, top, height = 70, 480, 16, 280

    def x(recall: float) -> float:
        return round(left + width * math.log((1 - recall) / 0.12) / math.log(0.003 / 0.12), 1)

    def y(rate: float) -> float:
        return round(top + height * (high - math.log2(rate / 100)) / (high - low), 1)

    shapes = []
    for recall in recalls:
        shapes.append(f'<path d="M{x(recall)} {top}v{height}" stroke="#e2e5e9"/>')
        shapes.append(f'<text x="{x(recall)}" y="{top + height + 16}" text-anchor="middle">{recall}</text>')
    for rate in (100 * 2.0**power for power in range(low, high + 1)):
        shapes.append(f'<path d="M{left} {y(rate)}h{width}" stroke="#e2e5e9"/>')
        shapes.append(f'<text x="{left - 8}" y="{y(rate) + 4}" text-anchor="end">{rate:,.0f}/s</text>')
    for number, ((label, points), colour) in enumerate(zip(curves.items(), ("#2f7de1", "#d98324", "#3a9a5b", "#777"), strict=False)):
        line = " ".join(f"{x(recall)},{y(rate)}" for recall, rate in points)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += (f'<circle cx="{x(recall)}" cy="{y(rate)}" r="3" fill="{colour}"/>' for recall, rate in points)
        shapes.append(f'<text x="{left + width + 12}" y="{top + 12 + 18 * number}" fill="{colour}" font-weight="600">{escape(label)}</text>')
    shapes.append(f'<text x="{left + width / 2}" y="{top + height + 36}" text-anchor="middle" fill="#555">recall of the ten nearest rows</text>')
    write_svg(name, left + width + 90, top + height + 46, shapes)


def write_svg(name: str, width: float, height: float, shapes: Sequence[str]) -> None:
    frame = f'width="{width:.0f}" height="{height:.0f}" font-family="sans-serif" font-size="12" fill="#111"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"]
    (DOCS / "images").mkdir(exist_ok=True)
    (DOCS / "images" / f"{name}.svg").write_text("\n".join(lines))
