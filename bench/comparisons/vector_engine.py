"""Compares Lockstep's shard engine with vector libraries, in-process.

recall   a fresh index at recall 0.95 and 0.99 against hnswlib and faiss, and the time to load and index
churn    30% of the rows overwritten, against Qdrant Edge and LanceDB
hidden   27% of the stored rows hidden, against the same shard compacted
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench.data import vector_data
from bench.peers.vector_systems import FaissFastScan, Hnswlib, LanceDb, Lockstep, QdrantEdge, build_engine
from bench.shared import cache, report
from bench.shared.vector_race import Comparison, Entrant, Judge, Result, Setting, Store, race, show, shuffled, tuned
from bench.shared.vectors import DataSet

DEFAULTS = Setting(breadth=100)
SLOW_QUERIES = 200
"""How many of the queries are put to systems that may answer a few dozen a second."""
CHURNED_SECONDS = 2


class Bench:
    def __init__(self, data: DataSet, engine: Path, cleanup: ExitStack) -> None:
        self.data, self.engine, self.cleanup = data, engine, cleanup
        self.dimensions = data.rows.shape[1]

    def directory(self) -> Path:
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-bench-")))

    def lockstep(self, auto_compact: bool = True) -> Lockstep:
        system = Lockstep(self.engine, self.directory(), self.data.metric, self.dimensions, auto_compact)
        self.cleanup.callback(system.close)
        return system

    def built(self, peer: type[QdrantEdge | LanceDb]) -> Store:
        name, metric = f"{peer.__name__.lower()}-{self.data.name}", self.data.metric
        return peer(cache.copy_of_cached(name, lambda path: peer(path, metric).build(self.data.rows), self.directory()), metric)

    def recall(self) -> Iterator[Comparison]:
        name, rows = self.data.name, self.data.rows
        systems = [self.lockstep(), Hnswlib(self.data.metric, self.dimensions), FaissFastScan(self.dimensions)]
        ours, hnswlib, _ = (system.seconds_to_build(rows) for system in systems)
        yield Comparison(f"{name}, loaded until indexed", f"{ours:.2f} s", "hnswlib", f"{hnswlib:.2f} s", hnswlib / ours, 3)
        judge = Judge(rows, self.data.queries)
        [default] = race([Entrant(systems[0], DEFAULTS, judge)])
        report.progress(f"at the default effort: {default}")
        report.require(default.recall >= 0.95, "the default effort missed recall 0.95")
        for recall in (0.95, 0.99):
            entrants = [tuned(system, judge, recall) for system in systems]
            first, *peers = race(entrants)
            for system, result, target in zip(systems[1:], peers, (1.5, None), strict=True):
                yield Comparison.of_searches(f"{name}, recall {recall}", first, system.name, result, target)

    def churn(self) -> Iterator[Comparison]:
        name, queries = self.data.name, self.data.queries[:SLOW_QUERIES]
        stores = [self.lockstep(), self.built(QdrantEdge), self.built(LanceDb)]
        stores[0].build(self.data.rows)
        judge = Judge(self.data.rows, queries)
        entrants = [tuned(store, judge, 0.95) for store in stores]
        fresh = race(entrants, rounds=3)
        keys, rows = shuffled(self.data.rows, 0.3)
        judge, churned = judge.after_shuffling(rows), []
        for store, entrant in zip(stores, entrants, strict=True):
            store.overwrite(keys, rows[keys])
            churned.append(from_now(Entrant(store, entrant.setting, judge)))
        for state, (first, *peers), target in [("fresh", fresh, None), ("churned", churned, 5)]:
            for store, result in zip(stores[1:], peers, strict=True):
                yield Comparison.of_searches(f"{name}, {state}", first, store.name, result, target)

    def hidden(self) -> Iterator[Comparison]:
        shards = [self.lockstep(auto_compact=False) for _ in range(2)]
        keys, rows = shuffled(self.data.rows, 0.27 / (1 - 0.27))
        for shard, last_step, share in zip(shards, ("flush", "compact"), (0.27, 0), strict=True):
            shard.build(self.data.rows)
            shard.overwrite(keys, rows[keys])
            layout = shard.call(last_step)
            report.require(round(layout["hidden_rows"] / (layout["hidden_rows"] + layout["rows"]), 2) == share, f"the layout is {layout}")
        judge = Judge(rows, self.data.queries)
        for setting in (DEFAULTS, Setting(breadth=5)):
            first, second = (shard.search(judge.queries, setting).keys for shard in shards)
            report.require(np.array_equal(first, second), "compaction changed an answer")
        hidden, compacted = race([Entrant(shard, DEFAULTS, judge) for shard in shards], rounds=21)
        yield Comparison.of_searches(f"{self.data.name}, 27% hidden", hidden, "compacted", compacted, 1 / 1.15)


def from_now(entrant: Entrant) -> Result:
    """The mean rate over the next seconds, so that whatever the first queries must catch up on is counted."""
    rounds = [entrant.run()]
    while (seconds := sum(answers.seconds for answers in rounds)) < CHURNED_SECONDS:
        rounds.append(entrant.run())
    report.progress(f"{entrant.system.name} took {rounds[0].seconds:.3f} s for its first round")
    return Result.of(rounds[0], seconds / len(rounds), entrant.judge)


PARTS: dict[str, Callable[[Bench], Iterator[Comparison]]] = {"recall": Bench.recall, "churn": Bench.churn, "hidden": Bench.hidden}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", nargs="+", choices=vector_data.SOURCES, default=list(vector_data.SOURCES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--engine", type=Path, help="a build of bench/vector-engine; by default cargo makes one")
    arguments = parser.parse_args()
    cache.install("faiss", "hnswlib", "lancedb", "qdrant_edge")
    engine = arguments.engine or build_engine()
    for part in arguments.parts:
        comparisons: list[Comparison] = []
        for data in map(vector_data.load, arguments.data):
            report.progress(f"{part}: {data.name}")
            with ExitStack() as cleanup:
                comparisons += PARTS[part](Bench(data, engine, cleanup))
        show(f"vector-{part}", comparisons, arguments.publish)
