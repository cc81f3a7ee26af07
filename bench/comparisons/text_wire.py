"""Compares durable text ingest, BM25 over the wire and a node's memory with OpenSearch, three nodes each, on dict-gcide.

    python -m bench text_wire [--publish]

Both sides keep one shard with a copy on every node. They take turns, and each reports its median round, after
rounds that warm the JVM up and do not count.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from bench.data import text_data
from bench.peers.opensearch import OpenSearch
from bench.shared import driver, report
from bench.shared.driver import Figures, http
from bench.shared.nodes import Cluster, memory_bytes

QUERIES = 1000
INGEST_CONCURRENCY = 3
SEARCH_CONCURRENCY = 12
INGEST_TARGET, SEARCH_TARGET, MEMORY_TARGET = 2.0, 3.0, 5.0
LEAST_AGREEMENT = 0.9
"""The share of hits that the sides have in common. Lucene rounds lengths, so it ranks a little differently."""

INDEX = {
    # The translog is synced for each request by default. A long refresh interval is the advice for bulk loads.
    "settings": {"number_of_shards": 1, "number_of_replicas": 2, "refresh_interval": "30s"},
    "mappings": {"properties": {"id": {"type": "long", "index": False}, "body": {"type": "text"}}},
}


class LockstepSide:
    def __init__(self, cluster: Cluster) -> None:
        self.urls, self.table = cluster.urls, cluster.urls[0] + driver.TABLE
        self.pids = [node.process.pid for node in cluster.nodes]

    def create(self) -> None:
        http("PUT", self.table, driver.TEXT_TABLE)

    def drop(self) -> None:
        http("DELETE", self.table)

    def make_searchable(self) -> None:
        """A search builds whatever postings its replica still lacks."""
        for url in self.urls:
            http("POST", f"{url}{driver.TABLE}/query", {"text": {"query": "the"}})

    def rows(self) -> int:
        return int(http("GET", self.table)["rows"])

    def compact(self) -> None:
        http("POST", f"{self.table}/compact", {})


class OpenSearchSide:
    def __init__(self, cluster: OpenSearch) -> None:
        self.urls, self.index = cluster.urls, f"{cluster.urls[0]}/bench"
        self.pids = [process.pid for process in cluster.processes]

    def create(self) -> None:
        http("PUT", f"{self.index}?wait_for_active_shards=all", INDEX)

    def drop(self) -> None:
        http("DELETE", self.index)

    def make_searchable(self) -> None:
        http("POST", f"{self.index}/_refresh")

    def rows(self) -> int:
        return int(http("GET", f"{self.index}/_count")["count"])

    def compact(self) -> None:
        http("POST", f"{self.index}/_forcemerge?max_num_segments=1")
        self.make_searchable()


Sides = dict[str, LockstepSide | OpenSearchSide]


def ingest(sides: Sides, texts: Path, count: int, warm_up: int, rounds: int) -> dict[str, list[Figures]]:
    """Each round fills a new table, and ends when every node can search all of it."""

    def load(store: str, number: int) -> Figures:
        side = sides[store]
        if number > 0:
            side.drop()
        side.create()
        seconds = driver.run(store, "ingest", side.urls, strings=texts, concurrency=INGEST_CONCURRENCY)["seconds"]
        started = time.perf_counter()
        side.make_searchable()
        seconds += time.perf_counter() - started
        report.require(side.rows() == count, f"{store} lacks rows")
        return {"per_second": count / seconds}

    return {store: figures[warm_up:] for store, figures in driver.alternate(warm_up + rounds, list(sides), load).items()}


def search(sides: Sides, queries: Path, warm_up: float, rounds: int, seconds: float) -> dict[str, list[Figures]]:
    def ask(store: str, **options: float) -> Figures:
        return driver.run(store, "search", sides[store].urls, strings=queries, concurrency=SEARCH_CONCURRENCY, **options)

    report.progress("warming OpenSearch up")
    for _ in range(round(warm_up / seconds)):
        report.progress(f"opensearch {ask('opensearch', seconds=seconds)['per_second']:,.0f}/s")
    answers = {store: ask(store)["answers"] for store in sides}
    pairs = zip(answers["lockstep"], answers["opensearch"], strict=True)
    shared = sum(len(dict(ours).keys() & dict(theirs).keys()) for ours, theirs in pairs)
    agreement = shared / max(sum(map(len, found)) for found in answers.values())
    report.progress(f"the sides share {agreement:.1%} of their hits")
    report.require(agreement >= LEAST_AGREEMENT, "the sides disagree on too many hits")

    figures = driver.alternate(rounds, list(sides), lambda store, _: ask(store, seconds=seconds))
    for ours in figures["lockstep"]:
        same = all(again in (None, first) for again, first in zip(ours["answers"], answers["lockstep"], strict=True))
        report.require(same and not ours["changed"], "Lockstep gave two answers to one query")
    return figures


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rows", type=int, help="load only the first entries")
    parser.add_argument("--ingest-rounds", type=int, default=3)
    parser.add_argument("--ingest-warm-up", type=int, default=2, help="loads that do not count")
    parser.add_argument("--search-rounds", type=int, default=5)
    parser.add_argument("--search-warm-up", type=float, default=80, help="seconds of queries to OpenSearch that do not count")
    parser.add_argument("--seconds", type=float, default=4, help="of one round of queries")
    arguments = parser.parse_args()
    driver.build()
    entries = text_data.entries()[: arguments.rows]
    with tempfile.TemporaryDirectory() as directory, OpenSearch() as theirs, Cluster() as ours:
        texts, queries = Path(directory, "texts.json"), Path(directory, "queries.json")
        texts.write_text(json.dumps(entries))
        queries.write_text(json.dumps(text_data.queries(entries, QUERIES)))
        sides: Sides = {"lockstep": LockstepSide(ours), "opensearch": OpenSearchSide(theirs)}
        report.progress("ingest")
        loads = ingest(sides, texts, len(entries), arguments.ingest_warm_up, arguments.ingest_rounds)
        for side in sides.values():
            side.compact()
        searches = search(sides, queries, arguments.search_warm_up, arguments.search_rounds, arguments.seconds)
        memory = {store: statistics.median(map(memory_bytes, side.pids)) for store, side in sides.items()}

    ingest_ratio, search_ratio = (driver.speed(figures["lockstep"]) / driver.speed(figures["opensearch"]) for figures in (loads, searches))
    results = [
        (
            f"durable ingest of {len(entries):,} rows",
            [f"{driver.speed(loads[store]):,.0f} rows/s" for store in sides],
            ingest_ratio,
            INGEST_TARGET,
        ),
        (f"BM25 top 10, {SEARCH_CONCURRENCY} in flight", [driver.cell(searches[store]) for store in sides], search_ratio, SEARCH_TARGET),
        (
            "resident memory of a node",
            [f"{memory[store] / 2**20:,.0f} MiB" for store in sides],
            memory["opensearch"] / memory["lockstep"],
            MEMORY_TARGET,
        ),
    ]
    rows = [[label, *cells, f"{ratio:.2f}×", report.at_least(target, ratio)] for label, cells, ratio, target in results]
    report.show("text-wire", ["work", "Lockstep", theirs.name, "advantage", "target"], rows, arguments.publish)
    if arguments.publish:
        report.plot("text-wire", [(label, ratio, target) for label, _, ratio, target in results])
