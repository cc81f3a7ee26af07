"""A split, a clone and the change feed, on a million sentences with text and vectors, under steady writes and queries.

    python -m bench live_tables [--publish]
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import lockstep
import numpy as np

from bench.data import sentence_data
from bench.shared import driver, report
from bench.shared.nodes import Cluster, wait_until

WRITERS, READERS = 3, 2
WRITE_PAUSE_SECONDS, READ_PAUSE_SECONDS = 0.02, 0.05
CHANGES, ROUNDS = 100, 41
NAME = "sentences"

Row = tuple[str, str, str]


@dataclass
class Timings:
    """The start and the length of each request, in seconds."""

    writes: list[tuple[float, float]] = field(default_factory=list)
    queries: list[tuple[float, float]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Bench:
    def __init__(self, cluster: Cluster, client: lockstep.Client, rows: int) -> None:
        self.cluster, self.client, self.rows = cluster, client, rows
        data = sentence_data.load()
        self.texts, self.vectors, self.near = sentence_data.texts()[:rows], data.rows[:rows], data.queries
        self.table = self.loaded(NAME, rows)

    def loaded(self, name: str, rows: int) -> lockstep.Table:
        report.progress(f"loading {rows:,} rows")
        table, indexes = self.client.table(name), (lockstep.TextIndex("body"), lockstep.VectorIndex("emb"))
        table.create({"id": "int64", "body": "string", "emb": lockstep.Vector(sentence_data.DIMENSIONS)}, key="id", indexes=indexes, shards=2)
        table.upsert({"id": np.arange(rows), "body": self.texts[:rows], "emb": self.vectors[:rows]})
        table.wait_indexed(3600)
        driver.http("POST", f"{self.cluster.urls[0]}/v1/tables/{name}/compact", {}, 3600)
        return table

    def rewrite(self, table: lockstep.Table, keys: list[int]) -> None:
        """With the rows' own values, so that no answer may change."""
        table.upsert({"id": keys, "body": [self.texts[key] for key in keys], "emb": self.vectors[keys]})

    def exact_answers(self, table: lockstep.Table) -> list[list[tuple[int, float]]]:
        words = [[(row["id"], row["_score"]) for row in table.query(text=text)] for text in self.texts[:50]]
        near = [table.query(near=lockstep.Near(vector, exact=True)) for vector in self.near[:5]]
        return words + [[(row["id"], row["_distance"]) for row in page] for page in near]

    @contextlib.contextmanager
    def steady_load(self) -> Iterator[Timings]:
        """One-row writes, and text and vector queries in turn, through every node and with no retries."""
        timings, stop = Timings(), threading.Event()

        def write(table: lockstep.Table, rng: np.random.Generator) -> None:
            self.rewrite(table, [int(rng.integers(self.rows))])

        def query(table: lockstep.Table, rng: np.random.Generator) -> None:
            text, near = self.texts[rng.integers(self.rows)], self.near[rng.integers(len(self.near))]
            page = table.query(text=" ".join(text.split()[:4])) if rng.random() < 0.5 else table.query(near=near)
            report.require(len(page) > 0, "a query found nothing")

        def keep_asking(number: int) -> None:
            ask, pause, times = (write, WRITE_PAUSE_SECONDS, timings.writes) if number < WRITERS else (query, READ_PAUSE_SECONDS, timings.queries)
            with lockstep.Client(self.cluster.urls[number % 3], retry_seconds=0) as client:
                table, rng = client.table(NAME), np.random.default_rng(number)
                while not stop.wait(pause):
                    start = time.perf_counter()
                    try:
                        ask(table, rng)
                    except lockstep.LockstepError as error:
                        timings.errors.append(str(error))
                    times.append((start, time.perf_counter() - start))

        with ThreadPoolExecutor(WRITERS + READERS) as pool:
            clients = [pool.submit(keep_asking, number) for number in range(WRITERS + READERS)]
            try:
                time.sleep(5)
                yield timings
            finally:
                stop.set()
            for client in clients:
                client.result()

    def feed(self) -> list[Row]:
        small, medians = self.loaded("tenth", self.rows // 10), []
        tables = {self.table: self.rows, small: self.rows // 10}
        since = {table: table.query(limit=0).snapshot for table in tables}
        for table, rows in tables.items():
            for key in np.random.default_rng(0).choice(rows, CHANGES, replace=False):
                self.rewrite(table, [int(key)])
        for is_compacted in (False, True):
            report.progress("reading the feed")
            for table in tables if is_compacted else ():
                driver.http("POST", f"{self.cluster.urls[0]}/v1/tables/{table.name}/compact", {}, 3600)
            times: dict[lockstep.Table, list[float]] = {table: [] for table in tables}
            for _ in range(ROUNDS):
                for table in tables:
                    start = time.perf_counter()
                    found = sum(len(page) for page in table.changes(since[table]))
                    times[table].append(1000 * (time.perf_counter() - start))
                    report.require(found == CHANGES, f"the feed gave {found} changes")
            medians.append([statistics.median(each) for each in times.values()])
        medians.append([each[0] for each in times.values()])
        small.drop()
        kinds = ("just written", "compacted into the other rows", "the first read of those files")
        return [
            (
                f"{CHANGES} changes from the feed, {kind}: all rows; a tenth",
                f"{large:.1f} ms; {tenth:.1f} ms: {large / tenth:.2f}×",
                report.at_most(2, large / tenth),
            )
            for kind, (large, tenth) in zip(kinds, medians, strict=True)
        ]

    def delay(self) -> list[Row]:
        report.progress("following the feed")
        key, delays = self.rows, list[float]()
        with self.steady_load(), lockstep.Client(self.cluster.urls[1]) as other, ThreadPoolExecutor(1) as pool:
            pages = other.table(NAME).changes(self.table.query(limit=0).snapshot, follow=True)

            def arrival() -> float:
                while key not in next(pages).rows.to_numpy("id"):
                    pass
                return time.perf_counter()

            for _ in range(300):
                arrived = pool.submit(arrival)
                time.sleep(0.02)
                sent = time.perf_counter()
                self.table.upsert([{"id": key}])
                delays.append(1000 * (arrived.result() - sent))
        self.table.delete([{"id": key}])
        p50, p99 = np.percentile(delays, [50, 99])
        return [("from sending a write to a consumer on another node having it: p50; p99", f"{p50:.1f} ms; {p99:.1f} ms", "")]

    def clone(self) -> list[Row]:
        report.progress("cloning")
        with self.steady_load() as timings:
            before, start = self.stored_bytes(), time.perf_counter()
            self.table.clone("branch")
            seconds, added = time.perf_counter() - start, self.stored_bytes() - before
        branch = self.client.table("branch")
        report.require(not timings.errors, str(timings.errors[:1]))
        report.require(self.exact_answers(branch) == self.exact_answers(self.table), "the clone answers differently")
        branch.drop()
        return [
            ("a clone: time", f"{seconds:.2f} s", "< 1 s" + report.missed(seconds < 1)),
            (f"a clone: disk added to {before / 2**30:.1f} GiB", f"{added / 2**20:.1f} MiB: {added / before:.2%}", "< 1%" + report.missed(added < before / 100)),
        ]

    def split(self) -> list[Row]:
        report.progress("splitting")
        expected = self.exact_answers(self.table)

        with self.steady_load() as timings:
            start = time.perf_counter()
            self.table.configure(shards=8)
            wait_until(lambda: self.client.cluster()["moves"] == 0, "the split", 600, pause=0.25)
            done = time.perf_counter()
            wait_until(lambda: not self.shares_files(), "the shared files to be rewritten", 1800, pause=1)
            rewritten = time.perf_counter()
        report.require(self.table.describe()["shards"] == 8 and self.table.verify()["status"] == "identical", "the split is not whole")
        report.require(self.exact_answers(self.table) == expected, "an exact answer changed")

        spells = {"before": (start - 4, start), "while shards split": (start, done), "while they rewrite": (done, rewritten)}

        def spread(kind: str, requests: list[tuple[float, float]], spell: str, target: int | None = None) -> Row:
            since, until = spells[spell]
            lengths = [1000 * length for begun, length in requests if begun + length >= since and begun < until]
            verdict = f"≤ {target} ms{report.missed(max(lengths) <= target)}" if target else ""
            return (f"{kind} {spell}: p99; the longest", f"{np.percentile(lengths, 99):.0f} ms; {max(lengths):.0f} ms", verdict)

        return [
            ("2 to 8 shards: until done; until each has rewritten its rows", f"{done - start:.1f} s; {rewritten - start:.0f} s", ""),
            (f"failed requests, of {len(timings.writes) + len(timings.queries):,}", str(len(timings.errors)), "0" + report.missed(not timings.errors)),
            *(spread("writes", timings.writes, spell, 250) for spell in spells),
            *(spread("queries", timings.queries, spell) for spell in spells),
        ]

    def files(self) -> dict[int, tuple[Path, int, int]]:
        """By inode: a path, the size, and how many names it has."""
        found = {}
        for path in (path for node in self.cluster.nodes for path in node.data_dir.glob("shards/*/*")):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found[status.st_ino] = (path, status.st_size, status.st_nlink)
        return found

    def stored_bytes(self) -> int:
        return sum(size for _, size, _ in self.files().values())

    def shares_files(self) -> bool:
        return any(path.suffix == ".arrow" and names > 1 for path, _, names in self.files().values())


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rows", type=int, default=sentence_data.ROWS)
    arguments = parser.parse_args()
    driver.build(["lockstep"])
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client:
        bench = Bench(cluster, client, arguments.rows)
        rows = [*bench.feed(), *bench.delay(), *bench.clone(), *bench.split()]
    report.show("live-tables", ["measure", "result", "target"], rows, arguments.publish)
