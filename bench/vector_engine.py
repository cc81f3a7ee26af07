"""Compares Lockstep's shard engine with vector libraries, in-process, and prints the figures as JSON.

    pip install faiss-cpu hnswlib lancedb qdrant-edge-py onnxruntime huggingface_hub 'tokenizers<1'
    python bench/vector_engine.py [--data images glosses] [--parts exact recall churn hidden growth]

Every system is tuned to its fastest setting that reaches the recall. Then they take turns, and each
reports its median round. Only ratios from one run mean anything.
"""

import argparse
import bisect
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import vector_data
from vector_data import DataSet, Vectors
from vector_systems import (
    FaissFastScan,
    FaissFlat,
    Hnswlib,
    K,
    Keys,
    LanceDb,
    Lockstep,
    QdrantEdge,
    Setting,
    Store,
    System,
    build_engine,
)

Report = dict[str, Any]

DEFAULTS = Setting(breadth=100, depth=1)
EXACT = Setting(breadth=0, depth=1)
SLOW_QUERIES = 200
"""How many of the queries are put to systems that answer a few dozen a second."""


class Judge:
    """Scores answers against brute force in double precision. A row that ties for last place counts as found."""

    def __init__(self, rows: Vectors, queries: Vectors) -> None:
        # The cosine data has unit length, so L2 ranks it the same.
        self.rows, self.queries = rows, queries
        wide = rows.astype(np.float64)
        squares = np.einsum("ij,ij->i", wide, wide)
        batches = np.array_split(queries, max(1, len(queries) // 100))
        nearest = np.concatenate([np.argpartition(squares - 2 * batch @ wide.T, K)[:, :K] for batch in batches])
        self.last = self.distances(nearest).max(axis=1, keepdims=True)

    def distances(self, keys: Keys) -> Any:
        return np.linalg.norm(self.rows[keys].astype(np.float64) - self.queries[:, None], axis=2)

    def recall(self, keys: Keys) -> float:
        keys = np.sort(keys)
        is_new = np.diff(keys, prepend=-1) > 0
        return float(np.mean(is_new & (self.distances(keys) <= self.last * (1 + 1e-6))))


@dataclass(frozen=True)
class Entrant:
    system: System
    setting: Setting
    judge: Judge


def tuned(system: System, judge: Judge, recall: float) -> Entrant:
    """The system at its fastest setting that reaches `recall`."""

    def narrowest(depth: float) -> Setting | None:
        def reaches(breadth: int) -> bool:
            return judge.recall(system.search(judge.queries, Setting(breadth, depth)).keys) >= recall

        at = bisect.bisect_left(system.breadths, True, key=reaches)
        return Setting(system.breadths[at], depth) if at < len(system.breadths) else None

    settings = [setting for depth in system.depths if (setting := narrowest(depth))]
    if not settings:
        raise RuntimeError(f"{system.name} does not reach recall {recall}")
    fastest = min(settings, key=lambda setting: min(system.search(judge.queries, setting).seconds for _ in range(3)))
    return Entrant(system, fastest, judge)


class Bench:
    def __init__(self, data: DataSet, engine: Path, rounds: int, cleanup: ExitStack) -> None:
        self.data, self.engine, self.rounds, self.cleanup = data, engine, rounds, cleanup
        self.dimensions = data.rows.shape[1]

    def directory(self) -> Path:
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-bench-")))

    def lockstep(self, name: str = "lockstep", auto_compact: bool = True) -> Lockstep:
        system = Lockstep(self.engine, self.directory(), self.data.metric, self.dimensions, auto_compact)
        system.name = name
        self.cleanup.callback(system.close)
        return system

    def build(self, systems: Sequence[System], rows: Vectors) -> Report:
        """The seconds that each takes from the first row until all are indexed."""
        seconds = {}
        for system in systems:
            start = time.perf_counter()
            system.build(rows)
            seconds[system.name] = round(time.perf_counter() - start, 2)
        return seconds

    def race(self, entrants: Sequence[Entrant]) -> Report:
        """Each entrant's figures, with how many times as fast the first one is."""
        rounds = [[each.system.search(each.judge.queries, each.setting) for each in entrants] for _ in range(self.rounds)]
        turns = list(zip(*rounds, strict=True))
        rates = [len(answers[0].keys) / statistics.median(turn.seconds for turn in answers) for answers in turns]
        return {
            entrant.system.name: {
                "queries_per_second": round(rate),
                "first_is_faster_by": round(rates[0] / rate, 2),
                "recall": round(entrant.judge.recall(answers[-1].keys), 4),
                "short_answers": int((answers[-1].keys < 0).any(axis=1).sum()),
                **asdict(entrant.setting),
            }
            for entrant, answers, rate in zip(entrants, turns, rates, strict=True)
        }

    def shuffled(self, share: float) -> tuple[Keys, Vectors]:
        """Some keys in random order, and all rows after each of those keys has taken the next one's vector."""
        keys = np.random.default_rng(0).permutation(len(self.data.rows))[: int(len(self.data.rows) * share)]
        rows = self.data.rows.copy()
        rows[keys] = rows[np.roll(keys, 1)]
        return keys, rows

    def exact(self) -> Report:
        """Brute force, against faiss."""
        systems = [self.lockstep(), FaissFlat(self.dimensions)]
        self.build(systems, self.data.rows)
        judge = Judge(self.data.rows, self.data.queries[:SLOW_QUERIES])
        report = self.race([Entrant(system, EXACT, judge) for system in systems])
        require(report["lockstep"]["recall"] == 1, "exact search missed a neighbour")
        return report

    def recall(self) -> Report:
        """A fresh index at equal recall, against hnswlib and faiss."""
        systems = [self.lockstep(), Hnswlib(self.data.metric, self.dimensions), FaissFastScan(self.dimensions)]
        report: Report = {"seconds_until_indexed": self.build(systems, self.data.rows)}
        judge = Judge(self.data.rows, self.data.queries)
        report["defaults"] = self.race([Entrant(systems[0], DEFAULTS, judge)])
        require(report["defaults"]["lockstep"]["recall"] >= 0.95, "the default effort missed recall 0.95")
        for recall in (0.95, 0.99):
            report[str(recall)] = self.race([tuned(system, judge, recall) for system in systems])
        return report

    def churn(self) -> Report:
        """Tuned to recall 0.95, and measured again as soon as 30% of the rows are overwritten."""
        metric, queries = self.data.metric, self.data.queries[:SLOW_QUERIES]
        peers = [QdrantEdge(self.directory(), metric, self.dimensions), LanceDb(self.directory(), metric)]
        stores: list[Store] = [self.lockstep(), *peers]
        self.build(stores, self.data.rows)
        judge = Judge(self.data.rows, queries)
        entrants = [tuned(store, judge, 0.95) for store in stores]
        fresh = self.race(entrants)
        keys, rows = self.shuffled(0.3)
        judge = Judge(rows, queries)
        # Lockstep is written last and asked first, so its background work gets no head start.
        for store in reversed(stores):
            store.overwrite(keys, rows[keys])
        return {"fresh": fresh, "churned": self.race([Entrant(each.system, each.setting, judge) for each in entrants])}

    def hidden(self) -> Report:
        """Two shards with the same history, of which one is compacted and the other has 27% of its rows hidden."""
        shards = [self.lockstep(name, auto_compact=False) for name in ("compacted", "hidden")]
        self.build(shards, self.data.rows)
        keys, rows = self.shuffled(0.27 / (1 - 0.27))
        for shard in shards:
            shard.overwrite(keys, rows[keys])
        layouts = {shard.name: shard.call(op) for shard, op in zip(shards, ("compact", "flush"), strict=True)}
        judge = Judge(rows, self.data.queries)
        for setting in (DEFAULTS, Setting(breadth=5, depth=1)):
            first, second = (shard.search(judge.queries, setting).keys for shard in shards)
            require(np.array_equal(first, second), "compaction changed an answer")
        return {"layouts": layouts, **self.race([Entrant(shard, DEFAULTS, judge) for shard in shards])}

    def growth(self) -> Report:
        """A tenth of the rows against all of them, at the default effort."""
        sizes = {"a tenth": self.data.rows[::10], "all": self.data.rows}
        shards = {self.lockstep(name): rows for name, rows in sizes.items()}
        seconds = {shard.name: self.build([shard], rows)[shard.name] for shard, rows in shards.items()}
        entrants = [Entrant(shard, DEFAULTS, Judge(rows, self.data.queries)) for shard, rows in shards.items()]
        return {"seconds_until_indexed": seconds, **self.race(entrants)}


PARTS = {part.__name__: part for part in (Bench.exact, Bench.recall, Bench.churn, Bench.hidden, Bench.growth)}


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise SystemExit(f"wrong answer: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", choices=vector_data.SOURCES, default=list(vector_data.SOURCES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--engine", type=Path, help="a build of bench/vector-engine; by default cargo makes one")
    arguments = parser.parse_args()
    engine = arguments.engine or build_engine()
    report: Report = {}
    for data in map(vector_data.load, arguments.data):
        report[data.name] = {"rows": len(data.rows), "dimensions": data.rows.shape[1], "metric": data.metric}
        for part in arguments.parts:
            print(f"{data.name}: {part}", file=sys.stderr)
            with ExitStack() as cleanup:
                report[data.name][part] = PARTS[part](Bench(data, engine, arguments.rounds, cleanup))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
