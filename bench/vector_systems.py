"""Lockstep's shard engine and the libraries that it is compared with, behind one interface.

Each searches on one thread. Each has a `breadth` that trades speed for recall, and some have a
second setting, the `depth` of their re-rank.
"""

import json
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vector_data import Vectors

Keys = NDArray[np.int64]

K = 10
WRITE_BATCH = 1000
ENGINE = Path(__file__).parent / "vector-engine"


@dataclass(frozen=True)
class Setting:
    breadth: int
    depth: float


@dataclass(frozen=True)
class Answers:
    keys: Keys
    """A row for each query, padded with -1 if the answer was short."""
    seconds: float


class System(ABC):
    name: str
    breadths = range(K, 1000)
    depths: tuple[float, ...] = (1,)

    @abstractmethod
    def build(self, rows: Vectors) -> None:
        """Loads the rows under the keys 0, 1, …, and returns once they are indexed."""

    @abstractmethod
    def search(self, queries: Vectors, setting: Setting) -> Answers: ...


class Store(System):
    """A system whose rows can be replaced."""

    @abstractmethod
    def overwrite(self, keys: Keys, rows: Vectors) -> None: ...


def one_at_a_time(queries: Any, search: Callable[[Any], Any]) -> Answers:
    start = time.perf_counter()
    found = [search(query) for query in queries]
    seconds = time.perf_counter() - start
    return Answers(np.array([[*keys, *[-1] * (K - len(keys))] for keys in found]), seconds)


def build_engine() -> Path:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=ENGINE, check=True, stdout=subprocess.PIPE, text=True).stdout
    return next(Path(path) for line in messages.splitlines() if (path := json.loads(line).get("executable")))


class Lockstep(Store):
    """One shard in a child process, which times its own calls. `breadth` is `effort` in hundredths, or 0 for exact."""

    name = "lockstep"
    breadths = range(5, 1000)
    depths = (0.7, 1, 1.4)

    def __init__(self, engine: Path, directory: Path, metric: str, dimensions: int, auto_compact: bool = True) -> None:
        self.directory = directory
        self.process = subprocess.Popen([engine], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.call("open", directory=str(directory / "shard"), metric=metric, dimensions=dimensions, auto_compact=auto_compact)

    def call(self, op: str, **fields: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"op": op, **fields}), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError(f"the engine failed on {op}")
        return json.loads(reply)

    def close(self) -> None:
        self.process.communicate()

    def hand_over(self, vectors: Vectors) -> str:
        path = self.directory / "vectors.f32"
        vectors.tofile(path)
        return str(path)

    def build(self, rows: Vectors) -> None:
        self.overwrite(np.arange(len(rows)), rows)
        self.call("index")

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        self.call("upsert", keys=keys.tolist(), vectors=self.hand_over(rows), batch=WRITE_BATCH)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        effort, exact = setting.breadth / 100 or 1, setting.breadth == 0
        reply = self.call("search", vectors=self.hand_over(queries), k=K, effort=effort, overfetch=setting.depth, exact=exact)
        return Answers(np.array(reply["keys"]), reply["seconds"])


class Hnswlib(System):
    """With the M and ef_construction of its README, built on every core."""

    name = "hnswlib"

    def __init__(self, metric: str, dimensions: int) -> None:
        import hnswlib

        self.index = hnswlib.Index(space=metric, dim=dimensions)

    def build(self, rows: Vectors) -> None:
        self.index.init_index(max_elements=len(rows), M=16, ef_construction=200)
        self.index.add_items(rows)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        # Its loop over a batch is a plain one, so this spares it Python's overhead and nothing else.
        self.index.set_ef(setting.breadth)
        start = time.perf_counter()
        keys, _ = self.index.knn_query(queries, k=K, num_threads=1)
        return Answers(keys.astype(np.int64), time.perf_counter() - start)


class FaissFlat(System):
    """The cosine data has unit length, so L2 ranks it the same."""

    name = "faiss flat"

    def __init__(self, dimensions: int, factory: str = "Flat") -> None:
        import faiss

        faiss.omp_set_num_threads(1)
        self.index = faiss.index_factory(dimensions, factory)

    def build(self, rows: Vectors) -> None:
        self.index.train(rows)
        self.index.add(rows)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        return one_at_a_time(queries[:, None], lambda query: self.index.search(query, K)[1][0])


class FaissFastScan(FaissFlat):
    name = "faiss fast scan"
    breadths = range(1, 257)
    depths = (3, 5, 8, 14)

    def __init__(self, dimensions: int) -> None:
        super().__init__(dimensions, f"IVF256,PQ{dimensions // 4}x4fs,RFlat")

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        import faiss

        faiss.ParameterSpace().set_index_parameters(self.index, f"nprobe={setting.breadth},k_factor_rf={setting.depth}")
        return super().search(queries, setting)


class QdrantEdge(Store):
    name = "qdrant edge"

    def __init__(self, directory: Path, metric: str, dimensions: int) -> None:
        import qdrant_edge as edge

        distance = {"l2": edge.Distance.Euclid, "cosine": edge.Distance.Cosine}[metric]
        self.shard = edge.EdgeShard.create(str(directory), edge.EdgeConfig(edge.EdgeVectorParams(dimensions, distance)))

    def build(self, rows: Vectors) -> None:
        self.overwrite(np.arange(len(rows)), rows)
        self.shard.optimize()

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        import qdrant_edge as edge

        for at in range(0, len(keys), WRITE_BATCH):
            batch = zip(keys[at : at + WRITE_BATCH].tolist(), rows[at : at + WRITE_BATCH].tolist(), strict=True)
            self.shard.update(edge.UpdateOperation.upsert_points([edge.Point(key, row) for key, row in batch]))

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        import qdrant_edge as edge

        params = edge.SearchParams(hnsw_ef=setting.breadth)
        requests = [edge.QueryRequest(K, query=edge.Query.Nearest(query), params=params) for query in queries.tolist()]
        return one_at_a_time(requests, lambda request: [point.id for point in self.shard.query(request)])


class LanceDb(Store):
    """With its default index, IVF_PQ, and the re-rank that it needs to reach the recall."""

    name = "lancedb"
    breadths = range(1, 65)
    depths = (5, 20)

    def __init__(self, directory: Path, metric: str) -> None:
        import lancedb

        self.database, self.metric = lancedb.connect(directory), metric

    @staticmethod
    def arrow(keys: Keys, rows: Vectors) -> Any:
        import pyarrow

        return pyarrow.table({"id": keys, "vector": pyarrow.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])})

    def build(self, rows: Vectors) -> None:
        self.table = self.database.create_table("rows", self.arrow(np.arange(len(rows)), rows))
        self.table.create_index(metric=self.metric)

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        # One batch, which leaves it the fewest fragments to search.
        self.table.merge_insert("id").when_matched_update_all().execute(self.arrow(keys, rows))

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        def search(query: Vectors) -> Any:
            request = self.table.search(query).distance_type(self.metric).limit(K).select(["id", "_distance"])
            return request.nprobes(setting.breadth).refine_factor(int(setting.depth)).to_arrow()["id"].to_numpy()

        return one_at_a_time(queries, search)
