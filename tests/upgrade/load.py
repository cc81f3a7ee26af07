"""A text table, a vector table and a table with a sequence, each under a client that knows every node.

Each client is its table's only writer, so it knows exactly what every read must give.
"""

import itertools
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import lockstep

import model
from harness import Table, columns_of, text_index, vector_index
from mixed_cluster import MixedCluster

Row = dict[str, Any]
DIMENSIONS = 8
# Longer than a run, so that no token expires.
HISTORY_SECONDS = 3600


class Writer:
    def __init__(self, table: Table, urls: list[str], keys: int, cells: Callable[[random.Random, int], Row]) -> None:
        self.table, self.urls, self.keys, self.cells = table, urls, keys, cells
        self.rng, self.turn, self.requests = random.Random(table.name), threading.Lock(), 0
        self.expected = {key: {"id": key, **cells(self.rng, 0)} for key in range(keys)}
        table.upsert(self.expected.values())
        table.wait_indexed()

    def run(self, done: threading.Event) -> None:
        with lockstep.Client(self.urls) as client:
            for number in itertools.count(1):
                with self.turn:
                    self.step(client.table(self.table.name), number)
                if done.wait(0.05):
                    return

    def step(self, table: lockstep.Table, number: int) -> None:
        key = self.rng.randrange(self.keys + number)
        row = {"id": key, **self.cells(self.rng, number)}
        sequence = {"seq": number} if "seq" in row else {}
        if number % 5 == 0:
            table.write([lockstep.Delete({"id": key, **sequence})])
            self.expected.pop(key, None)
        elif number % 7 == 0:
            table.write([lockstep.DeleteWhere(f"id = {key}", sequence=sequence.get("seq"))])
            self.expected.pop(key, None)
        else:
            assert table.write([lockstep.Upsert(row)]).statuses == ["applied"]
            self.expected[key] = row
        found = table.get([{"id": key}])[0]
        assert (found and columns_of([found])[0]) == self.expected.get(key), (self.table.name, key, found)
        assert table.query(count=True, limit=1).total == len(self.expected)
        self.requests += 3

    def check(self) -> None:
        with self.turn:
            stored = columns_of(self.table.rows(limit=10_000, select=list(self.cells(self.rng, 0)) + ["id"]))
            assert {row["id"]: row for row in stored} == self.expected, f"{self.table.name} lost a write"


class Load:
    def __init__(self, cluster: MixedCluster) -> None:
        urls = [f"http://{node.address}" for node in cluster.nodes]
        everywhere = {"shards": 4, "replicas": len(cluster.nodes), "history_seconds": HISTORY_SECONDS}
        notes = cluster.create({"id": "int64", "body": "string"}, "notes", indexes=[text_index()], **everywhere)
        # Enough rows for a codebook.
        points = cluster.create({"id": "int64", "emb": DIMENSIONS}, "points", indexes=[vector_index()], **everywhere)
        # Each shard lacks one node, which reads and writes it through its peers.
        feed = cluster.create({"id": "int64", "seq": "int64"}, "feed", sequence="seq", shards=4, history_seconds=HISTORY_SECONDS)
        self.writers = [Writer(notes, urls, 2000, lambda rng, _: {"body": model.sentence(rng, 20)}),
                        Writer(points, urls[1:] + urls[:1], 5000, lambda rng, _: {"emb": model.point(rng, DIMENSIONS)}),
                        Writer(feed, urls[::-1], 500, lambda _, number: {"seq": number})]
        assert points.describe()["indexes"][0]["codebook"]
        self.done, self.pool = threading.Event(), ThreadPoolExecutor(len(self.writers))

    def __enter__(self) -> Self:
        self.running = [self.pool.submit(writer.run, self.done) for writer in self.writers]
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.done.set()
        self.pool.shutdown()
        if not failure:
            self.check()

    def check(self) -> None:
        """No request has failed, and no write is lost."""
        for running in self.running:
            if running.done():
                running.result()
        for writer in self.writers:
            writer.check()

    def requests(self) -> int:
        return sum(writer.requests for writer in self.writers)
