"""Compares the latency of text queries during steady overwrites with that on a quiet cluster, three nodes, on dict-gcide.

    python -m bench under_load [--publish]

Queries arrive at a fixed rate, and latency counts from when each was due. Every row is overwritten with its own
text, so flushes and compactions run and the answers must stay the same to the last bit.
"""

import json
import tempfile
import time
import urllib.request
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.data import text_data
from bench.shared import driver, report
from bench.shared.nodes import Cluster

TARGET = 3.0
QUERIES = 1000
QUERY_RATE = 500
WRITE_BATCH = 50
COUNTERS = {"flushes": "lockstep_flush_seconds_count", "compactions": "lockstep_compaction_seconds_count"}


def background_work(cluster: Cluster) -> dict[str, float]:
    lines = []
    for url in cluster.urls:
        with urllib.request.urlopen(f"{url}/metrics") as reply:
            lines += reply.read().decode().splitlines()
    return {kind: sum(float(line.split()[-1]) for line in lines if line.startswith(name)) for kind, name in COUNTERS.items()}


def measure(entries: list[str], arguments: Namespace) -> tuple[float, list[list[str]]]:
    """On a new cluster: the ratio of the p99s, and a row for each spell."""
    with tempfile.TemporaryDirectory() as directory, Cluster() as cluster, ThreadPoolExecutor() as pool:
        texts, queries = Path(directory, "texts.json"), Path(directory, "queries.json")
        texts.write_text(json.dumps(entries))
        queries.write_text(json.dumps(text_data.queries(entries, QUERIES)))
        driver.http("PUT", cluster.urls[0] + driver.TABLE, driver.TEXT_TABLE)
        driver.run("lockstep", "ingest", cluster.urls, strings=texts)
        driver.http("POST", f"{cluster.urls[0]}{driver.TABLE}/compact", {})
        expected = driver.run("lockstep", "search", cluster.urls, strings=queries)["answers"]

        def ask(seconds: float) -> driver.Figures:
            figures = driver.run("lockstep", "search", cluster.urls, strings=queries, rate=QUERY_RATE, seconds=seconds, concurrency=256)
            same = all(found in (None, first) for found, first in zip(figures["answers"], expected, strict=True))
            report.require(same and not figures["changed"], "an answer changed, though the rows did not")
            return figures

        spells = {"quiet, before": ask(arguments.seconds / 4)}
        before = background_work(cluster)
        pace = {"batch": WRITE_BATCH, "rate": arguments.write_rate / WRITE_BATCH, "seconds": arguments.seconds, "concurrency": 64}
        writing = pool.submit(driver.run, "lockstep", "ingest", cluster.urls, strings=texts, seed=1, **pace)
        busy, writes = ask(arguments.seconds), writing.result()
        work = ", ".join(f"{count - before[kind]:.0f} {kind}" for kind, count in background_work(cluster).items())
        spells[f"{writes['per_second'] * WRITE_BATCH:,.0f} rows/s overwritten; {work}"] = busy
        time.sleep(2)
        spells["quiet, after"] = ask(arguments.seconds / 4)

    quiet = min(driver.latency([figures], "p99") for figures in spells.values() if figures is not busy)
    ratio = driver.latency([busy], "p99") / quiet
    rows = []
    for label, figures in spells.items():
        latencies = [f"{driver.latency([figures], percentile):.2f} ms" for percentile in ("p50", "p99", "p999")]
        rows.append([label, *latencies, *([f"{ratio:.2f}×", report.at_most(TARGET, ratio)] if figures is busy else ["", ""])])
    report.progress(report.markdown(["spell", "p50", "p99", "p99.9", "", ""], rows))
    return ratio, rows


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rows", type=int, help="load only the first entries")
    parser.add_argument("--write-rate", type=int, default=5000, help="rows a second")
    parser.add_argument("--seconds", type=float, default=60, help="of writes; a quiet spell of a quarter of it comes before and after")
    parser.add_argument("--runs", type=int, default=5, help="the one with the median ratio is shown")
    arguments = parser.parse_args()
    driver.build()
    entries = text_data.entries()[: arguments.rows]
    runs = sorted(measure(entries, arguments) for _ in range(arguments.runs))
    ratio, rows = runs[len(runs) // 2]
    rows.append([f"the ratio in each of {len(runs)} runs", "", "", "", ", ".join(f"{each:.1f}" for each, _ in runs), ""])
    report.show(
        "under-load", [f"{QUERY_RATE} queries/s", "p50", "p99", "p99.9", "p99 to the lower quiet one", "target"], rows, arguments.publish
    )
    if arguments.publish:
        report.plot("under-load", [("quiet p99 / p99 under writes", 1 / ratio, 1 / TARGET)])
