"""Growing from three nodes to five under load, an incremental backup, and what shards and rows cost."""

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lockstep
import numpy as np

from bench.data import text_data
from bench.shared import report
from bench.shared.nodes import Cluster, Node, memory_bytes, wait_until

SHARDS, CLIENTS, PAUSE_SECONDS = 10, 4, 0.005
IDLE_SHARDS, IDLE_SECONDS = 100, 10

Row = tuple[str, str]


def loaded(client: lockstep.Client, texts: list[str], shards: int = SHARDS) -> lockstep.Table:
    table = client.table("gcide")
    table.create({"id": "int64", "body": "string"}, key="id", indexes=[lockstep.TextIndex("body")], shards=shards)
    table.upsert({"id": np.arange(len(texts)), "body": texts})
    table.compact()
    return table


def keep_busy(url: str, first_key: int, words: list[str], stop: threading.Event) -> tuple[list[tuple[float, float]], int, int]:
    """Alternates writes of new keys with searches, with no retries. Gives (start, seconds) for each, the writes and the errors."""
    timings: list[tuple[float, float]] = []
    written = errors = 0
    with lockstep.Client(url, retry_seconds=0) as client:
        table = client.table("gcide")
        while not stop.wait(PAUSE_SECONDS):
            start, text = time.perf_counter(), words[len(timings) % len(words)]
            try:
                if len(timings) % 2:
                    table.query(text=text)
                else:
                    table.upsert([{"id": first_key + written, "body": text}])
                    written += 1
            except lockstep.LockstepError as error:
                report.progress(f"failed: {error}")
                errors += 1
            timings.append((start, time.perf_counter() - start))
    return timings, written, errors


def grow(texts: list[str]) -> list[Row]:
    report.progress("growing")
    words, stop = text_data.queries(texts, 1000), threading.Event()
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client, ThreadPoolExecutor(CLIENTS) as pool:
        table = loaded(client, texts)

        def balanced() -> bool:
            time.sleep(0.2)
            held = Counter(replica["node"] for replica in table.describe()["layout"])
            return list(held.values()) == [SHARDS * 3 // 5] * 5 and client.cluster()["moves"] == 0

        clients = [pool.submit(keep_busy, cluster.urls[n % 3], (n + 1) * 10**9, words, stop) for n in range(CLIENTS)]
        try:
            time.sleep(5)
            joined = time.perf_counter()
            cluster.join()
            cluster.join()
            wait_until(balanced, "five nodes to balance", 300)
            seconds = time.perf_counter() - joined
        finally:
            stop.set()
        timings, written, errors = zip(*(each.result() for each in clients), strict=True)
        report.require(table.query(count=True, limit=0).total == len(texts) + sum(written), "a write was lost")
        report.require(table.verify()["status"] == "identical", "the replicas differ")
    starts, latencies = np.concatenate(timings).T
    before, during = (1000 * np.percentile(latencies[chosen], 99) for chosen in (starts < joined, starts >= joined))
    return [
        (f"three to five nodes, {SHARDS} shards: seconds until balanced", f"{seconds:.1f}"),
        ("p99 of writes and searches: before; meanwhile", f"{before:.1f} ms; {during:.1f} ms"),
        (f"failed requests, of {len(starts):,}, with no client retries", str(sum(errors))),
    ]


def backup(texts: list[str]) -> list[Row]:
    report.progress("backing up")
    with (
        tempfile.TemporaryDirectory(prefix="lockstep-bench-") as store,
        Cluster(flags=["--backup-url", Path(store).as_uri()]) as cluster,
        lockstep.Client(cluster.urls) as client,
    ):
        table = loaded(client, texts)
        first = table.backup()["bytes_uploaded"]
        changed = np.random.default_rng(0).permutation(len(texts))[: len(texts) // 100]
        table.upsert({"id": changed, "body": [texts[key - 1] for key in changed]})
        second, restored = table.backup(), client.table("restored")
        restored.restore(second["backup"])
        for words in text_data.queries(texts, 50):
            ours, theirs = ([(row["id"], row["_score"]) for row in each.query(text=words)] for each in (table, restored))
            report.require(ours == theirs, "the restored table answers differently")
    uploaded = second["bytes_uploaded"]
    return [
        (
            "uploaded by a first backup; after 1% of the rows changed",
            f"{first / 2**20:.1f} MiB; {uploaded / 2**20:.2f} MiB ({uploaded / first:.1%})",
        )
    ]


def cpu_seconds(node: Node) -> float:
    user, system = Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def cpu_spent(cluster: Cluster, work: Callable[[], object]) -> list[float]:
    before = [cpu_seconds(node) for node in cluster.nodes]
    work()
    return [cpu_seconds(node) - start for node, start in zip(cluster.nodes, before, strict=True)]


def search_seconds(cluster: Cluster, table: lockstep.Table, queries: list[str]) -> float:
    """The CPU time of one search, summed over the nodes, once caches are warm."""

    def search() -> None:
        for words in queries:
            table.query(text=words, select=["id"])

    search()
    return sum(cpu_spent(cluster, search)) / len(queries)


def shard_costs(texts: list[str]) -> list[Row]:
    report.progress("measuring shards")
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client:

        def idle_share() -> float:
            time.sleep(3)
            return max(cpu_spent(cluster, lambda: time.sleep(IDLE_SECONDS))) / IDLE_SECONDS

        def footprint() -> tuple[int, int]:
            node = cluster.nodes[0]
            return memory_bytes(node.process.pid, "RssAnon"), (node.data_dir / "catalog").stat().st_size

        empty_share, empty = idle_share(), footprint()
        table = loaded(client, texts[: 10 * IDLE_SHARDS], IDLE_SHARDS)
        share = idle_share()
        heap, catalog = ((now - before) / IDLE_SHARDS for now, before in zip(footprint(), empty, strict=True))
        search = search_seconds(cluster, table, text_data.queries(texts, 300)) / IDLE_SHARDS
    return [
        (f"three idle nodes, the busiest one's share of a core: no shards; {IDLE_SHARDS} shards", f"{empty_share:.1%}; {share:.1%}"),
        ("for each small shard: heap on a node; catalog", f"{heap / 2**10:.0f} KiB; {catalog:.0f} bytes"),
        ("for each small shard: CPU time of a search", f"{search * 1e6:.0f} µs"),
    ]


def row_costs(texts: list[str]) -> list[Row]:
    report.progress("measuring rows")
    with Cluster(size=1) as cluster, lockstep.Client(cluster.urls) as client:
        (node,), table = cluster.nodes, client.table("gcide")
        (load,) = cpu_spent(cluster, lambda: loaded(client, texts, 1))
        stored = table.describe()["layout"][0]["bytes"]
        node.kill()
        node.start()
        node.wait_ready()
        search = search_seconds(cluster, table, text_data.queries(texts, 2000))
        heap = memory_bytes(node.process.pid, "RssAnon")
    rows, text = len(texts), sum(len(each.encode()) for each in texts)
    return [
        (f"one shard of {rows:,} rows, for each row: text; stored", f"{text / rows:.0f} bytes; {stored / rows:.0f} bytes"),
        ("that shard, for each row: CPU time to load, index and compact", f"{load / rows * 1e6:.0f} µs"),
        (
            "that shard: CPU time of a search; its node's heap after a restart and searches",
            f"{search * 1e6:.0f} µs; {heap / 2**20:.0f} MiB",
        ),
    ]


def main() -> None:
    arguments = report.parser(__doc__).parse_args()
    texts = text_data.entries()
    rows = [row for measure in (grow, backup, shard_costs, row_costs) for row in measure(texts)]
    report.show("operations", ["measure", "result"], rows, arguments.publish)
