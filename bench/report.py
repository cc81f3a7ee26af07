"""Prints a benchmark's table, and with `--publish` writes it and its plot into docs/benchmarks.md."""

import argparse
import math
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--publish", action="store_true", help="write the results into docs/benchmarks.md")
    return arguments


def require(condition: bool, failure: str) -> None:
    """A benchmark whose answers are wrong has no figures."""
    if not condition:
        raise SystemExit(f"wrong answer: {failure}")


def progress(step: str) -> None:
    print(step, file=sys.stderr)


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

    shapes = ['<rect width="100%" height="100%" fill="#fff"/>']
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
    frame = f'width="{left + width + 70:.0f}" height="{bottom + 42}" font-family="sans-serif" font-size="12" fill="#111"'
    (DOCS / "images").mkdir(exist_ok=True)
    (DOCS / "images" / f"{name}.svg").write_text("\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"]))
