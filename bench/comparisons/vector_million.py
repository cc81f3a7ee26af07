"""Compares Lockstep's shard engine with vector libraries on a million real sentences, in-process.

load      the time until every row is indexed, against hnswlib
recall    recall 0.95 and 0.99 against hnswlib and ScaNN, and a plot of recall against rate
filters   by the sentence's source and by key, against faiss with an id selector
churn     just after 30% of the rows are overwritten, against the same shard before
"""

import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from bench.data import sentence_data
from bench.peers.vector_systems import FaissFastScan, Hnswlib, Lockstep, Scann, build_engine
from bench.shared import cache, report
from bench.shared.vector_race import Comparison, Entrant, Filter, Judge, Result, Setting, System, race, shuffled, tuned

DEFAULTS = Setting(breadth=100)
FILTERED_QUERIES = 300
FAISS_CELLS = 4096
PLOTTED_RECALLS = (0.9, 0.95, 0.98, 0.99)
ROUNDS = 5


class Bench:
    def __init__(self, engine: Path, scratch: Path) -> None:
        self.data, self.sources = sentence_data.load(), sentence_data.sources()
        self.lockstep = Lockstep(engine, scratch, self.data.metric, sentence_data.DIMENSIONS)
        self.lockstep.sources = self.sources
        self.load_seconds = self.lockstep.seconds_to_build(self.data.rows)
        report.progress(f"Lockstep is indexed after {self.load_seconds:.1f} s")

    def close(self) -> None:
        self.lockstep.close()

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.data.rows, self.data.queries)

    def load(self) -> Iterator[Comparison]:
        """Leaves hnswlib's index in the cache."""
        peer = Hnswlib(self.data.metric, sentence_data.DIMENSIONS)
        seconds = peer.seconds_to_build(self.data.rows)
        shutil.rmtree(cache.CACHE / "hnswlib-sentences", ignore_errors=True)
        cache.cached("hnswlib-sentences", lambda path: peer.index.save_index(str(path / "index")))
        yield Comparison("loaded until indexed", f"{self.load_seconds:.1f} s", peer.name, f"{seconds:.0f} s", seconds / self.load_seconds, 10)

    def built(self, peer: System, save: Callable[[Path], object]) -> Path:
        def build(path: Path) -> None:
            peer.build(self.data.rows)
            save(path)

        return cache.cached(f"{peer.name.lower()}-sentences", build)

    def hnswlib(self) -> System:
        peer = Hnswlib(self.data.metric, sentence_data.DIMENSIONS)
        peer.index.load_index(str(self.built(peer, lambda path: peer.index.save_index(str(path / "index"))) / "index"))
        return peer

    def scann(self) -> System:
        import scann

        peer = Scann()
        path = self.built(peer, lambda path: peer.index.serialize(str(path), relative_path=True))
        peer.index = scann.scann_ops_pybind.load_searcher(str(path))
        return peer

    def faiss(self) -> System:
        import faiss

        peer = FaissFastScan(sentence_data.DIMENSIONS, FAISS_CELLS)
        peer.index = faiss.read_index(str(self.built(peer, lambda path: faiss.write_index(peer.index, str(path / "index"))) / "index"))
        return peer

    def at_the_defaults(self, work: str, judge: Judge) -> Comparison:
        [result] = race([Entrant(self.lockstep, DEFAULTS, judge)], rounds=3)
        report.progress(f"{work}, at the defaults: {result}, from {self.lockstep.work}")
        report.require(result.recall >= 0.95 and not result.short, f"the defaults gave {result} for {work}")
        return Comparison(f"{work}, at the defaults", str(result))

    def recall(self) -> Iterator[Comparison]:
        yield self.at_the_defaults("no filter", self.judge)
        systems = [self.lockstep, self.hnswlib(), self.scann()]
        results = {}
        for recall in PLOTTED_RECALLS:
            results[recall] = race([tuned(system, self.judge, recall) for system in systems], ROUNDS)
            report.progress(f"{', '.join(map(str, results[recall]))}; Lockstep's from {self.lockstep.work}")
        self.curves = {system.name: [(each[at].recall, each[at].per_second) for each in results.values()] for at, system in enumerate(systems)}
        for recall in (0.95, 0.99):
            ours, *theirs = results[recall]
            for peer, result, target in zip(systems[1:], theirs, (1.5, 1.2), strict=True):
                yield Comparison.of_searches(f"recall {recall}", ours, peer.name, result, target)

    def filters(self) -> Iterator[Comparison]:
        rows, kinds, peer = self.data.rows, len(sentence_data.PACKAGES), self.faiss()
        by_source = [Filter(f"source = {source}", self.sources[: len(rows)] == source) for source in range(kinds)]
        own = self.sources[len(rows) :][:FILTERED_QUERIES]
        for work, filters in [
            ("the query's own source", [by_source[source] for source in own]),
            ("another source", [by_source[(source + 1 + number % (kinds - 1)) % kinds] for number, source in enumerate(own)]),
            ("`id % 100 = 0`", [Filter.one_in(100, len(rows))] * FILTERED_QUERIES),
        ]:
            judge = Judge(rows, self.data.queries[:FILTERED_QUERIES], filters)
            yield self.at_the_defaults(work, judge)
            ours, theirs = race([tuned(system, judge, 0.95) for system in (self.lockstep, peer)], ROUNDS)
            report.progress(f"Lockstep's from {self.lockstep.work}")
            yield Comparison.of_searches(f"{work}, recall 0.95", ours, peer.name, theirs, 1.5)

    def churn(self) -> Iterator[Comparison]:
        """Comes last, since it changes the shard."""
        [fresh] = race([Entrant(self.lockstep, DEFAULTS, self.judge)])
        keys, rows = shuffled(self.data.rows, 0.3)
        self.lockstep.overwrite(keys, rows[keys])
        churned = Entrant(self.lockstep, DEFAULTS, self.judge.after_shuffling(rows))
        first = churned.run()
        [later] = race([churned])
        for work, result in [("the first 1,000 queries", Result.of(first, first.seconds, churned.judge)), ("the next 7,000", later)]:
            yield Comparison.of_searches(f"30% overwritten: {work}", result, "before", fresh, 0.85)


PARTS = {"load": Bench.load, "recall": Bench.recall, "filters": Bench.filters, "churn": Bench.churn}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--engine", type=Path, help="a build of bench/vector-engine; by default cargo makes one")
    arguments = parser.parse_args()
    cache.install("faiss", "hnswlib", "scann")
    engine = arguments.engine or build_engine()
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-") as scratch, closing(Bench(engine, Path(scratch))) as bench:
        for part in (part for part in PARTS if part in arguments.parts):
            rows = [comparison.cells() for comparison in PARTS[part](bench)]
            report.show(f"million-{part}", Comparison.HEADINGS, rows, arguments.publish)
            if part == "recall" and arguments.publish:
                report.plot_curves("million-recall", bench.curves)
