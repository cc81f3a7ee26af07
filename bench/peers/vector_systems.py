"""Lockstep's shard engine and the libraries that it is compared with. Each searches on one thread."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.shared import ROOT
from bench.shared.vector_race import WRITE_BATCH, Answers, Filter, K, Keys, Setting, Store, System, geometric, one_at_a_time
from bench.shared.vectors import Vectors

TRAINING_ROWS = 250_000


def build_engine() -> Path:
    subprocess.run(["cargo", "build", "--release", "--package", "lockstep-bench-vector-engine"], cwd=ROOT, check=True)
    return ROOT / "target/release/lockstep-bench-vector-engine"


class Lockstep(Store):
    """One shard in a child process, which times its own calls. `breadth` is `effort` in hundredths."""

    name = "Lockstep"
    breadths = geometric(1, 3000)
    depths = (0.2, 0.5, 1)

    def __init__(self, engine: Path, directory: Path, metric: str, dimensions: int, auto_compact: bool = True) -> None:
        self.directory, self.busy_seconds = directory, 0.0
        self.sources: Keys | None = None
        """By key, the value of the column `source`."""
        self.work = ""
        """That of a query of the last search, on average."""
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
        sources = np.zeros_like(keys) if self.sources is None else self.sources[keys]
        self.call("upsert", keys=keys.tolist(), sources=sources.tolist(), vectors=self.hand_over(rows), batch=WRITE_BATCH)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        filters = [self.filters[number].sql if self.filters else None for number in range(len(queries))]
        reply = self.call("search", vectors=self.hand_over(queries), filters=filters, k=K, effort=setting.breadth / 100, overfetch=setting.depth)
        self.work = "{:,} cells, {:,} codes and {:,} re-ranked rows".format(*reply["work"])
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
    depths = (3, 8, 20)

    def __init__(self, dimensions: int, cells: int = 256) -> None:
        import faiss

        self.index, self.breadths = faiss.index_factory(dimensions, f"IVF{cells},PQ{dimensions // 4}x4fs,RFlat"), geometric(cells // 256, cells)

    def build(self, rows: Vectors) -> None:
        self.index.train(rows[:TRAINING_ROWS])
        self.index.add(rows)

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        """A filter is a bitmap that is made before the clock starts."""
        import faiss

        bitmaps = {each: np.packbits(each.allowed, bitorder="little") for each in set(self.filters)}
        selectors: dict[Filter | None, Any] = {each: faiss.IDSelectorBitmap(bitmap) for each, bitmap in bitmaps.items()} or {None: None}
        probing = {each: faiss.SearchParametersIVF(nprobe=setting.breadth, sel=selector) for each, selector in selectors.items()}
        options = {each: faiss.IndexRefineSearchParameters(k_factor=setting.depth, base_index_params=own) for each, own in probing.items()}
        requests = [(query[None], options[self.filters[number] if self.filters else None]) for number, query in enumerate(queries)]
        faiss.omp_set_num_threads(1)
        return one_at_a_time(requests, lambda request: self.index.search(request[0], K, params=request[1]), lambda reply: reply[1][0])


class Scann(System):
    """With SOAR, and otherwise as its documentation advises. The data has unit length, so products rank it as cosine does."""

    name = "ScaNN"
    breadths = geometric(8, 1000)
    depths = (3, 5, 8)
    LEAVES = 4000

    def build(self, rows: Vectors) -> None:
        import scann

        builder = scann.scann_ops_pybind.builder(rows, K, "dot_product")
        builder.tree(self.LEAVES, 100, training_sample_size=TRAINING_ROWS, spherical=True, quantize_centroids=True, soar_lambda=1.5)
        self.index = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        shortlist = int(K * setting.depth)
        return one_at_a_time(queries, lambda query: self.index.search(query, K, shortlist, setting.breadth), lambda reply: reply[0].tolist())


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
