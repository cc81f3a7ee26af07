"""Real data through three nodes: do replicas that differ physically give the same answers, to the bit?

Also exact kNN beside faiss, the time without writes after a leader is killed, and an idle node's memory.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import lockstep
import numpy as np

from bench.data import text_data, vector_data
from bench.shared import report
from bench.shared.nodes import Cluster, memory_bytes
from bench.shared.vectors import DataSet

QUERIES, OVERWRITTEN = 1000, 0.3
SPEED_QUERIES, SPEED_ROUNDS, KILLS = 100, 5, 7

Row = tuple[str, str]
Search = Callable[[lockstep.Table, Any, str | None], lockstep.Page]


def differences(
    client: lockstep.Client,
    name: str,
    kind: Any,
    index: lockstep.TextIndex | lockstep.VectorIndex,
    values: np.ndarray[Any, Any],
    queries: Sequence[Any],
    searches: Mapping[str, Search],
) -> list[Row]:
    """Overwrites some rows with others' values, compacts one replica, and compares every answer."""
    report.progress(f"{name}: loading")
    churned, fresh = client.table(name), client.table(f"{name}_fresh")
    churned.create({"id": "int64", "value": kind}, key="id", indexes=[index], shards=4, auto_compact=False, history_seconds=0)
    fresh.create({"id": "int64", "value": kind}, key="id", indexes=[index], shards=1)
    rng, ids = np.random.default_rng(0), np.arange(len(values))
    churned.upsert({"id": ids, "value": values})
    churned.flush()
    keys = rng.permutation(ids)[: int(len(ids) * OVERWRITTEN)]
    visible = values.copy()
    visible[keys] = values[rng.choice(ids, len(keys))]
    churned.upsert({"id": keys, "value": visible[keys]})
    fresh.upsert({"id": ids, "value": visible})
    churned.wait_indexed()
    churned.compact(node="n2")

    layout = churned.describe()["layout"]
    nodes = sorted({replica["node"] for replica in layout})
    hidden = [sum(replica["hidden_rows"] for replica in layout if replica["node"] == node) for node in nodes]
    report.require(len(set(hidden)) > 1, "the replicas were meant to differ physically")
    rows = [(f"{name}: {len(ids):,} rows; hidden rows on {', '.join(nodes)}", "; ".join(f"{count:,}" for count in hidden))]
    for label, search in searches.items():
        report.progress(f"{name}: {label}")
        answers = [[bits(search(churned, query, node)) for query in queries] for node in nodes]
        report.require(all(answers[0]), "a query found nothing")
        between = sum(len(set(replicas)) > 1 for replicas in zip(*answers, strict=True))
        rows.append((f"{label}: of {len(queries):,} answers, those that differ between replicas", str(between)))
        # An approximate answer also depends on the codebook, and the fresh table trains its own.
        if "approximate" not in label:
            against = sum(answer != bits(search(fresh, query, None)) for query, answer in zip(queries, answers[0], strict=True))
            rows.append((f"{label}: those that differ from a fresh one-shard table", str(against)))
    fresh.drop()
    return rows


def bits(page: lockstep.Page) -> tuple[tuple[int, str], ...]:
    return tuple((row["id"], row["_score" if "_score" in row else "_distance"].hex()) for row in page)


def by_text(table: lockstep.Table, words: str, replica: str | None) -> lockstep.Page:
    return table.query(text=words, select="id", replica=replica)


def by_vector(exact: bool) -> Search:
    return lambda table, vector, replica: table.query(near=lockstep.Near(vector, exact=exact), select="id", replica=replica)


def exact_speed(client: lockstep.Client, images: DataSet) -> list[Row]:
    """One query at a time. One shard searches on one thread, as faiss does for one query; Lockstep's time includes the wire."""
    import faiss

    report.progress("exact kNN beside faiss")
    table, flat, queries = client.table("exact"), faiss.IndexFlatL2(images.rows.shape[1]), images.queries[:SPEED_QUERIES]
    table.create(
        {"id": "int64", "value": lockstep.Vector(flat.d)}, key="id", indexes=[lockstep.VectorIndex("value", metric="l2")], shards=1
    )
    table.upsert({"id": np.arange(len(images.rows)), "value": images.rows})
    table.compact()
    table.wait_indexed()
    flat.add(images.rows)
    sides: list[Callable[[Any], Any]] = [
        lambda query: by_vector(True)(table, query, None).to_numpy("_distance"),
        lambda query: np.sqrt(flat.search(query[None], 10)[0][0]),
    ]
    rates: list[list[float]] = [[], []]
    for _ in range(SPEED_ROUNDS):
        answers = []
        for side, side_rates in zip(sides, rates, strict=True):
            start = time.perf_counter()
            answers.append([side(query) for query in queries])
            side_rates.append(len(queries) / (time.perf_counter() - start))
        report.require(np.allclose(answers[0], answers[1], rtol=1e-4), "Lockstep and faiss found different distances")
    ours, theirs = map(statistics.median, rates)
    return [("exact kNN, queries/s: Lockstep over the wire; faiss `IndexFlatL2`", f"{ours:.0f}; {theirs:.0f} ({ours / theirs:.2f}×)")]


def idle_and_failover() -> list[Row]:
    report.progress("idle memory and failover")
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client:
        table = client.table("empty")
        table.create({"id": "int64"}, key="id", shards=1)
        time.sleep(5)
        idle = max(memory_bytes(node.process.pid) for node in cluster.nodes)
        pauses = []
        for key in range(KILLS):
            name = next(replica["node"] for replica in table.describe()["layout"] if replica["leader"])
            leader = next(node for node in cluster.nodes if node.name == name)
            start = time.perf_counter()
            leader.kill()
            table.upsert([{"id": key}])
            pauses.append(time.perf_counter() - start)
            leader.start()
            leader.wait_ready()
            time.sleep(3)
        report.require(len(table.query()) == KILLS, "a write was lost")
    return [
        (
            f"seconds from killing a leader to the next write: median; worst of {KILLS}",
            f"{statistics.median(pauses):.2f}; {max(pauses):.2f}",
        ),
        ("resident memory of an idle node with an empty table", f"{idle / 2**20:.0f} MiB"),
    ]


def main() -> None:
    arguments = report.parser(__doc__).parse_args()
    texts, images = text_data.entries(), vector_data.load("images")
    with Cluster() as cluster, lockstep.Client(cluster.urls) as client:
        words = text_data.queries(texts, QUERIES)
        rows = differences(client, "gcide", "string", lockstep.TextIndex("value"), np.array(texts, dtype=object), words, {"BM25": by_text})
        searches = {"exact kNN": by_vector(True), "approximate kNN": by_vector(False)}
        kind, index = lockstep.Vector(images.rows.shape[1]), lockstep.VectorIndex("value", metric="l2")
        rows += differences(client, "images", kind, index, images.rows, list(images.queries[:QUERIES]), searches)
        rows += exact_speed(client, images)
    rows += idle_and_failover()
    report.show("replicas", ["measure", "result"], rows, arguments.publish)
    report.require(all(result == "0" for measure, result in rows if "differ" in measure), "answers differ")
