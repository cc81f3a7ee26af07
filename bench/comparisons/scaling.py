"""Measures a node's CPU time and heap for each kind of request, at a usual size and at ten times it.

    python -m bench scaling [--publish]

The node is restarted before each measurement, so that freed heap hides nothing. The background work that a request causes counts too.
"""

import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import lockstep

from bench.shared import driver, report
from bench.shared.driver import http
from bench.shared.nodes import Cluster, Node, cpu_seconds, memory_bytes

ROWS, BATCH, DIMENSIONS = 50_000, 10_000, 8
# Longer than the pause before new rows are indexed.
MOMENT, IDLE_SHARE = 0.4, 0.02
WORDS = [f"w{number}" for number in range(1000)]

# By request: its size, milliseconds of CPU, and MiB of heap.
Figures = dict[str, tuple[str, float, float]]


@dataclass
class Work:
    name: str
    size: str
    table: str
    path: str
    body: dict[str, Any]
    repeats: int = 5


def rows(keys: range) -> list[dict[str, Any]]:
    rng = random.Random(keys.start)
    return [{"id": key, "n": key % 1000, "user": f"user-{rng.getrandbits(64):016x}", "body": " ".join(rng.choices(WORDS, k=5)),
             "emb": [round(rng.random(), 3) for _ in range(DIMENSIONS)]} for key in keys]  # fmt: skip


def create(url: str, name: str, types: dict[str, str], **options: object) -> None:
    columns = [{"name": column, "type": kind, **({"dimensions": DIMENSIONS} if kind == "vector" else {})} for column, kind in types.items()]
    http("PUT", f"{url}/v1/tables/{name}", {"columns": columns, "key": ["id"], "shards": 2, "auto_compact": False, **options})


def load(url: str, scale: int) -> None:
    report.progress(f"loading {scale * ROWS:,} rows")
    types = {"id": "int64", "n": "int64", "user": "string", "body": "string", "emb": "vector"}
    text, vector = ({"name": name, "kind": kind, "column": name} for name, kind in [("body", "text"), ("emb", "vector")])
    for table, indexes in [("rows", [text, vector]), ("uncoded", [text])]:
        create(url, table, types, indexes=indexes)
        for first in range(0, scale * ROWS, BATCH):
            http("POST", f"{url}/v1/tables/{table}/write", {"ops": [{"upsert": row} for row in rows(range(first, first + BATCH))]})
        http("POST", f"{url}/v1/tables/{table}/compact", {})
    create(url, "wide", {"id": "int64", **{f"c{number}": "int64" for number in range(100 * scale)}})
    # The first measurement of recall follows the training, and would count as a request's work.
    while not http("GET", f"{url}/v1/tables/rows")["indexes"][1]["recall"]:
        time.sleep(0.2)


def works(scale: int) -> Iterator[Work]:
    """Those that change rows come last."""
    table, some = f"{scale * ROWS:,} rows", 1000 * scale
    cells = {f"c{number}": number for number in range(100 * scale)}
    yield Work("get", f"{some:,} keys", "rows", "get", {"keys": [{"id": key} for key in range(some)]})
    yield Work("a page of rows", f"{some:,} rows", "rows", "query", {"limit": some})
    yield Work("filter and sort", table, "rows", "query", {"filter": "n % 7 = 0", "order_by": [{"column": "user"}]})
    yield Work("text, with a count", table, "rows", "query", {"text": {"query": "w1 w2 w3"}, "count": True})
    yield Work("exact kNN", table, "rows", "query", {"vector": {"column": "emb", "near": [0.5] * DIMENSIONS, "exact": True}})
    yield Work("approximate kNN", table, "rows", "query", {"vector": {"column": "emb", "near": [0.5] * DIMENSIONS}})
    yield Work("hybrid search", table, "rows", "query", {"text": {"query": "w1 w2"}, "vector": {"column": "emb", "near": [0.5] * DIMENSIONS}})
    yield Work("a page of the feed", f"{some:,} rows", "rows", "changes", {"limit": some})
    yield Work("a facet of distinct values", table, "rows", "query", {"limit": 1, "facets": [{"column": "user"}]})
    yield Work("collapse, with a count", table, "rows", "query", {"collapse": {"column": "user"}, "count": True})
    yield Work("1,000 groups", table, "rows", "aggregate", {"group_by": ["n"], "metrics": ["sum(id)"]})
    yield Work("a distinct count", table, "rows", "aggregate", {"metrics": ["count(distinct user)"]})
    yield Work("verify", table, "rows", "verify", {})
    yield Work("upserts", f"{some:,} rows", "rows", "write", {"ops": [{"upsert": row} for row in rows(range(-some, 0))]})
    patches = [{"patch": {"id": key, **cells}, "create": True} for key in range(200)]
    yield Work("200 patches", f"{len(cells):,} columns", "wide", "write", {"ops": patches})
    update = {"ops": [{"update_where": "id % 10 = 0", "set": {"n": "n + 1"}}]}
    yield Work("`update_where` of a tenth", table, "rows", "write", update, 1)
    yield Work("the same, with no vector index", table, "uncoded", "write", update, 1)
    yield Work("`delete_where` of nine tenths", table, "rows", "delete", {"filter": "id % 10 != 0"}, 1)


def cpu_until_quiet(node: Node) -> float:
    """Waits for a moment in which the node is nearly idle, and gives its CPU time before that moment."""
    while True:
        before = cpu_seconds(node.process.pid)
        time.sleep(MOMENT)
        if cpu_seconds(node.process.pid) - before < IDLE_SHARE * MOMENT:
            return before


def cost(node: Node, request: Callable[[], object], repeats: int, writes: bool = False) -> tuple[float, float]:
    """The milliseconds of CPU for one request, and the most MiB by which the heap grew."""
    cpu_until_quiet(node)
    heaps, done = [memory_bytes(node.process.pid, "RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            heaps.append(memory_bytes(node.process.pid, "RssAnon"))

    watcher, before = threading.Thread(target=watch), cpu_seconds(node.process.pid)
    watcher.start()
    try:
        for _ in range(repeats):
            request()
        after = cpu_until_quiet(node) if writes else cpu_seconds(node.process.pid)
    finally:
        done.set()
        watcher.join()
    return 1000 * (after - before) / repeats, (max(heaps) - heaps[0]) / (1 << 20)


def measure(scale: int) -> Figures:
    figures = {}
    with Cluster(size=1, flags=["--scrub-bytes-per-second", "0"]) as cluster:
        [node] = cluster.nodes
        load(node.url, scale)

        def restart() -> None:
            for table in ("rows", "uncoded", "wide"):
                http("POST", f"{node.url}/v1/tables/{table}/flush", {})
            node.kill()
            node.start()
            node.wait_ready()

        restart()
        with lockstep.Client(node.url) as client:
            figures["a scan"] = f"{scale * ROWS:,} rows", *cost(node, lambda: sum(map(len, client.table("rows").scan())), 5)
        for work in works(scale):
            restart()

            def request(work: Work = work) -> None:
                http("POST", f"{node.url}/v1/tables/{work.table}/{work.path}", work.body)

            figures[work.name] = work.size, *cost(node, request, work.repeats, writes=work.path in ("write", "delete"))

        def snapshot(names: Iterator[int] = iter(range(1 << 20))) -> None:  # noqa: B008 (the names go on from call to call)
            http("PUT", f"{node.url}/v1/tables/wide/snapshots/s{next(names)}", {})

        cost(node, snapshot, 100 * scale - 20)
        figures["one more named snapshot"] = f"{100 * scale:,} snapshots", *cost(node, snapshot, 20)
    return figures


def medians(rounds: Sequence[Figures]) -> Figures:
    return {
        name: (size, statistics.median(each[name][1] for each in rounds), statistics.median(each[name][2] for each in rounds))
        for name, (size, _, _) in rounds[0].items()
    }


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    arguments = parser.parse_args()
    driver.build(["lockstep"])
    usual, large = map(medians, zip(*((measure(1), measure(10)) for _ in range(arguments.rounds)), strict=True))
    table = [
        [name, size, f"{cpu:,.1f}; {large[name][1]:,.1f} ({large[name][1] / cpu:.1f}×)", f"{heap:.0f}; {large[name][2]:.0f}"]
        for name, (size, cpu, heap) in usual.items()
    ]
    report.show("scaling", ["request", "usual size", "ms of CPU: usual; ten times", "MiB of heap: usual; ten times"], table, arguments.publish)
