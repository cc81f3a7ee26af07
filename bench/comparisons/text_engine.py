"""Compares BM25 top 10 in Lockstep's shard engine with tantivy, in-process, on dict-gcide.

    python -m bench text_engine [--publish]

Queries are four words joined by OR. The two sides take turns on one thread, and each reports its median
round. Every answer of Lockstep's is checked against BM25 in double precision. Only ratios from one run
mean anything.
"""

import json
import subprocess
from typing import Any

from bench.data import text_data
from bench.shared import ROOT, driver, report
from bench.shared.cache import CACHE

QUERIES = 1000
TARGET = 1.2
HIDDEN_TARGET = 1.15
LEAST_PEER_PRECISION = 0.8
"""tantivy rounds lengths, splits words in other places and counts deleted rows, so it ranks a little differently."""


def build_tantivy() -> str:
    target = CACHE / "tantivy"
    subprocess.run(["cargo", "build", "--release", "--target-dir", target], cwd=ROOT / "bench/peers/tantivy", check=True)
    return str(target / "release/lockstep-bench-tantivy")


def measure() -> dict[str, Any]:
    texts = text_data.entries()
    race = {"tantivy": build_tantivy(), "texts": texts, "queries": text_data.queries(texts, QUERIES)}
    figures: dict[str, Any] = driver.race_text({"churn": race})
    return figures


def main() -> None:
    arguments = report.parser(__doc__).parse_args()
    figures = measure()
    report.progress(json.dumps(figures))
    rows, bars = [], []
    speeds = {"": "queries_per_second", ", first round": "first_round_queries_per_second"}
    for state, suffix in [("fresh", ""), ("churned", ""), ("churned", ", first round")]:
        report.require(figures[state]["tantivy"]["precision"] >= LEAST_PEER_PRECISION, f"tantivy's hits, {state}")
        ours, theirs = (figures[state][side][speeds[suffix]] for side in ("lockstep", "tantivy"))
        target = report.at_least(TARGET, ours / theirs)
        rows.append([state + suffix, f"{ours:,.0f}/s", f"tantivy {theirs:,.0f}/s", f"{ours / theirs:.2f}× as fast", target])
        bars.append((f"BM25 top 10, {state}{suffix}", ours / theirs, TARGET))
    for suffix, speed in speeds.items():
        hidden, compacted = (figures["hidden"][side][speed] for side in ("uncompacted", "compacted"))
        label = f"{figures['hidden']['share']:.0%} of stored rows hidden{suffix}"
        ratio = f"{compacted / hidden:.2f}× the latency"
        rows.append([label, f"{hidden:,.0f}/s", f"compacted {compacted:,.0f}/s", ratio, report.at_most(HIDDEN_TARGET, compacted / hidden)])
    ours, theirs = (figures["load_seconds"][side] for side in ("lockstep", "tantivy"))
    rows.append(
        [f"load {figures['rows']:,} rows into one segment", f"{ours:.2f} s", f"tantivy {theirs:.2f} s", f"{theirs / ours:.2f}× as fast", ""]
    )
    report.show("text", ["work", "Lockstep", "beside", "ratio", "target"], rows, arguments.publish)
    if arguments.publish:
        report.plot("text", bars)
