"""Lockstep's shard engine and the libraries that it is compared with. Each searches on one thread."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
from nodes import ROOT
from vector_data import Vectors
from vector_race import WRITE_BATCH, Answers, K, Keys, Setting, Store, System, one_at_a_time


def build_engine() -> Path:
    subprocess.run(["cargo", "build", "--release", "--package", "lockstep-bench-vector-engine"], cwd=ROOT, check=True)
    return ROOT / "target/release/lockstep-bench-vector-engine"


class Lockstep(Store):
    """One shard in a child process, which times its own calls. `breadth` is `effort` in hundredths."""

    name = "Lockstep"
    breadths = range(5, 400)
    depths = (0.7, 1, 1.4, 2)

    def __init__(self, engine: Path, directory: Path, metric: str, dimensions: int, auto_compact: bool = True) -> None:
        self.directory, self.busy_seconds = directory, 0.0
        self.process = subprocess.Popen([engine], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.call("open", directory=str(directory / "shard"), metric=metric, dimensions=dimensions, auto_compact=auto_compact)

    def call(self, op: str, **fields: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"op": op, **fields}), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError(f"the engine failed on {op}")
        answer = json.loads(reply)
        self.busy_seconds += answer.get("seconds", 0)
        return answer

    def close(self) -> None:
        self.process.communicate()

    def hand_over(self, vectors: Vectors) -> str:
        path = self.directory / "vectors.f32"
        vectors.tofile(path)
        return str(path)

    def build(self, rows: Vectors) -> None:
        self.overwrite(np.arange(len(rows)), rows)
        self.call("index")

    def seconds_to_build(self, rows: Vectors) -> float:
        """Leaves out handing the rows to the child, since the libraries are given them in memory too."""
        before = self.busy_seconds
        self.build(rows)
        return self.busy_seconds - before

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        self.call("upsert", keys=keys.tolist(), vectors=self.hand_over(rows), batch=WRITE_BATCH)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        reply = self.call("search", vectors=self.hand_over(queries), k=K, effort=setting.breadth / 100, overfetch=setting.depth)
        return Answers.of(reply["keys"], reply["seconds"])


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


class FaissFastScan(System):
    """The cosine data has unit length, so L2 ranks it the same."""

    name = "faiss"
    breadths = range(1, 129)
    depths = (3, 5, 8, 14)

    def __init__(self, dimensions: int) -> None:
        import faiss

        faiss.omp_set_num_threads(1)
        self.index = faiss.index_factory(dimensions, f"IVF256,PQ{dimensions // 4}x4fs,RFlat")

    def build(self, rows: Vectors) -> None:
        self.index.train(rows)
        self.index.add(rows)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        import faiss

        faiss.ParameterSpace().set_index_parameters(self.index, f"nprobe={setting.breadth},k_factor_rf={setting.depth}")
        return one_at_a_time(queries[:, None], lambda query: self.index.search(query, K), lambda reply: reply[1][0])


class QdrantEdge(Store):
    name = "Qdrant Edge"

    def __init__(self, directory: Path, metric: str) -> None:
        import qdrant_edge as edge

        self.directory, self.distance = str(directory), {"l2": edge.Distance.Euclid, "cosine": edge.Distance.Cosine}[metric]
        if any(directory.iterdir()):
            self.shard = edge.EdgeShard.load(self.directory)

    def build(self, rows: Vectors) -> None:
        import qdrant_edge as edge

        self.shard = edge.EdgeShard.create(self.directory, edge.EdgeConfig(edge.EdgeVectorParams(rows.shape[1], self.distance)))
        self.overwrite(np.arange(len(rows)), rows)
        self.shard.optimize()
        self.shard.flush()

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        import qdrant_edge as edge

        for at in range(0, len(keys), WRITE_BATCH):
            batch = zip(keys[at : at + WRITE_BATCH].tolist(), rows[at : at + WRITE_BATCH].tolist(), strict=True)
            self.shard.update(edge.UpdateOperation.upsert_points([edge.Point(key, row) for key, row in batch]))

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        import qdrant_edge as edge

        params = edge.SearchParams(hnsw_ef=setting.breadth)
        requests = [edge.QueryRequest(K, query=edge.Query.Nearest(query), params=params) for query in queries.tolist()]
        return one_at_a_time(requests, self.shard.query, lambda points: [point.id for point in points])


class LanceDb(Store):
    """With its default index, IVF_PQ, and the re-rank that it needs to reach the recall."""

    name = "LanceDB"
    breadths = range(1, 29)
    depths = (3, 6, 12, 24)

    def __init__(self, directory: Path, metric: str) -> None:
        import lancedb

        built = any(directory.iterdir())
        self.database, self.metric = lancedb.connect(directory), metric
        if built:
            self.table = self.database.open_table("rows")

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
            return request.nprobes(setting.breadth).refine_factor(int(setting.depth)).to_arrow()

        return one_at_a_time(queries, search, lambda found: found["id"].to_pylist())
