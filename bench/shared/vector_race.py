"""Races vector searches at equal recall.

Each system has a `breadth` that trades speed for recall, and some have a second setting, the `depth` of their
re-rank. Each is tuned to its fastest setting that reaches the recall. Then they take turns, one query at a time,
and each reports its median round.
"""

import bisect
import copy
import functools
import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bench.shared import report
from bench.shared.vectors import Vectors

Keys = NDArray[np.int64]

K = 10
WRITE_BATCH = 1000
ROUNDS = 7


@dataclass(frozen=True)
class Setting:
    breadth: int
    depth: float = 1


def geometric(low: int, high: int) -> list[int]:
    """Whole numbers, about 4% apart."""
    return sorted({round(low * 1.04**step) for step in range(math.ceil(math.log(high / low, 1.04)) + 1)})


@dataclass(frozen=True, eq=False)
class Filter:
    sql: str
    allowed: NDArray[np.bool_]
    """By key."""

    @staticmethod
    def one_in(count: int, rows: int) -> "Filter":
        return Filter(f"id % {count} = 0", np.arange(rows) % count == 0)


@dataclass(frozen=True)
class Answers:
    keys: Keys
    """A row for each query, padded with -1 if the answer was short."""
    seconds: float

    @staticmethod
    def of(found: Iterable[Sequence[int]], seconds: float) -> "Answers":
        return Answers(np.array([[*keys, *[-1] * (K - len(keys))] for keys in found]), seconds)


class System(ABC):
    name: str
    breadths: Sequence[int] = geometric(K, 2000)
    depths: tuple[float, ...] = (1,)
    filters: Sequence[Filter] = ()
    """One for each query, for the systems that can be given any."""

    @abstractmethod
    def build(self, rows: Vectors) -> None:
        """Loads the rows under the keys 0, 1, …, and returns once they are indexed."""

    def seconds_to_build(self, rows: Vectors) -> float:
        return seconds_of(self.build, rows)

    @abstractmethod
    def search(self, queries: Vectors, setting: Setting) -> Answers: ...


class Store(System):
    """A system whose rows can be replaced."""

    @abstractmethod
    def overwrite(self, keys: Keys, rows: Vectors) -> None: ...


def one_at_a_time(requests: Iterable[Any], send: Callable[[Any], Any], keys_in: Callable[[Any], Any] = list) -> Answers:
    """Times `send` alone, so that what Python takes to make requests and to read replies counts against no one."""
    requests = list(requests)
    start = time.perf_counter()
    replies = [send(request) for request in requests]
    seconds = time.perf_counter() - start
    return Answers.of(map(keys_in, replies), seconds)


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def shuffled(rows: Vectors, share: float) -> tuple[Keys, Vectors]:
    """A share of the keys in random order, and all rows after each of those keys has taken another one's vector."""
    keys = np.random.default_rng(0).permutation(len(rows))[: int(len(rows) * share)]
    changed = rows.copy()
    changed[keys] = rows[np.roll(keys, 1)]
    return keys, changed


class Judge:
    """Scores answers against brute force. A row that ties for last place counts as found.

    The cosine data has unit length, so L2 ranks it the same. `filters` has one for each query, or none.
    """

    def __init__(self, rows: Vectors, queries: Vectors, filters: Sequence[Filter] = ()) -> None:
        self.rows, self.queries, self.filters = rows, queries, filters
        half_squares = np.einsum("ij,ij->i", rows, rows) / 2
        # Single precision picks more rows than are needed, and double precision ranks those.
        near = []
        for start in range(0, len(queries), 100):
            for number, products in enumerate(queries[start : start + 100] @ rows.T, start):
                keys = np.flatnonzero(filters[number].allowed) if filters else np.arange(len(rows))
                near.append(keys[np.argpartition((half_squares - products)[keys], 2 * K)[: 2 * K]])
        self.last = np.sort(self.distances(np.array(near)))[:, K - 1 : K]

    def after_shuffling(self, rows: Vectors) -> "Judge":
        """For the same vectors under other keys, and no filter."""
        judge = copy.copy(self)
        judge.rows = rows
        return judge

    def distances(self, keys: Keys) -> Any:
        return np.linalg.norm(self.rows[keys].astype(np.float64) - self.queries[:, None], axis=2)

    def recall(self, keys: Keys) -> float:
        keys = np.sort(keys)
        counts = np.diff(keys, prepend=-1) > 0
        if self.filters:
            counts &= [each.allowed[own] for each, own in zip(self.filters, keys, strict=True)]
        return float(np.mean(counts & (self.distances(keys) <= self.last * (1 + 1e-6))))


@dataclass(frozen=True)
class Entrant:
    system: System
    setting: Setting
    judge: Judge

    def run(self) -> Answers:
        self.system.filters = self.judge.filters
        return self.system.search(self.judge.queries, self.setting)


@dataclass(frozen=True)
class Result:
    per_second: float
    recall: float
    short: int
    """The answers with fewer than K rows."""

    @staticmethod
    def of(answers: Answers, seconds: float, judge: Judge) -> "Result":
        return Result(len(answers.keys) / seconds, judge.recall(answers.keys), int((answers.keys < 0).any(axis=1).sum()))

    def __str__(self) -> str:
        return f"{self.per_second:,.0f}/s at {self.recall:.3f}" + (f", {self.short} short" if self.short else "")


@functools.cache
def tried(entrant: Entrant) -> Result:
    answers = entrant.run()
    return Result.of(answers, answers.seconds, entrant.judge)


def tuned(system: System, judge: Judge, recall: float) -> Entrant:
    """The system at its fastest setting that reaches `recall`."""

    def narrowest(depth: float) -> Entrant | None:
        def reaches(breadth: int) -> bool:
            return tried(Entrant(system, Setting(breadth, depth), judge)).recall >= recall

        # Doubles the breadth before it bisects, since broad searches are slow.
        breadths, low, high = system.breadths, 0, 0
        while not reaches(breadths[high]):
            if high == len(breadths) - 1:
                return None
            low, high = high + 1, min(bisect.bisect_left(breadths, 2 * breadths[high]), len(breadths) - 1)
        return Entrant(system, Setting(breadths[bisect.bisect_left(breadths, True, low, high, key=reaches)], depth), judge)

    entrants = [entrant for depth in system.depths if (entrant := narrowest(depth))]
    if not entrants:
        raise SystemExit(f"{system.name} does not reach recall {recall}")
    best = entrants[0] if len(entrants) == 1 else min(entrants, key=lambda entrant: min(entrant.run().seconds for _ in range(3)))
    report.progress(f"{system.name} reaches {recall} at {best.setting}")
    return best


def race(entrants: Sequence[Entrant], rounds: int = ROUNDS) -> list[Result]:
    turns = zip(*([entrant.run() for entrant in entrants] for _ in range(rounds)), strict=True)
    return [
        Result.of(answers[-1], statistics.median(turn.seconds for turn in answers), entrant.judge)
        for entrant, answers in zip(entrants, turns, strict=True)
    ]


@dataclass(frozen=True)
class Comparison:
    HEADINGS: ClassVar = ["work", "Lockstep", "against", "speed ratio", "target"]

    work: str
    ours: str
    peer: str = ""
    theirs: str = ""
    ratio: float = 1
    """How many times as fast Lockstep is."""
    target: float | None = None

    @staticmethod
    def of_searches(work: str, ours: Result, peer: str, theirs: Result, target: float | None) -> "Comparison":
        report.require(ours.short == 0, f"{ours.short} answers were short for {work}")
        return Comparison(work, str(ours), peer, str(theirs), ours.per_second / theirs.per_second, target)

    def cells(self) -> list[str]:
        if not self.peer:
            return [self.work, self.ours, "", "", ""]
        target = "" if self.target is None else f"{self.target:.3g}×{report.missed(self.ratio >= self.target)}"
        return [self.work, self.ours, f"{self.peer}: {self.theirs}", f"{self.ratio:.2f}×", target]


def show(name: str, comparisons: Sequence[Comparison], publishing: bool) -> None:
    report.show(name, Comparison.HEADINGS, [each.cells() for each in comparisons], publishing)
    if publishing:
        report.plot(name, [(f"{each.work}; {each.peer}", each.ratio, each.target) for each in comparisons if each.target])
