"""Codebooks follow the data with no help from the user, and replacing one breaks no promise."""

import re
import time

import numpy as np
import pytest

from harness import eventually, vector_index

ROWS, DIMENSIONS = 6000, 16


def clustered(seed, offset=0):
    """Draws points on a coarse grid, which JSON and 32-bit floats both hold exactly."""
    generator = np.random.default_rng(seed)
    centres = offset + 2 * generator.normal(size=(50, DIMENSIONS))
    return lambda count: np.round((centres[generator.integers(50, size=count)] + generator.normal(size=(count, DIMENSIONS))) * 64) / 64


def write(table, vectors, first=0):
    table.upsert({"id": first + number, "emb": vector} for number, vector in enumerate(vectors.tolist()))


def indexed(cluster, vectors):
    table = cluster.create({"id": "int64", "emb": DIMENSIONS}, indexes=[vector_index()], auto_compact=False)
    write(table, vectors)
    table.wait_indexed()
    return table


def codebook(table):
    return table.describe()["indexes"][0]["codebook"]


def assert_good_and_approximate(table, vectors, queries):
    found = read = 0
    for query in queries:
        reply = table.query(vector={"near": query.tolist()}, select=["id"], explain=True)
        found += len(set(np.argsort(np.linalg.norm(vectors - query, axis=1))[:10]) & {row["id"] for row in reply["rows"]})
        read += sum(shard["rows_read"] for shard in reply["plan"]["shards"])
    assert found >= 0.95 * 10 * len(queries)
    assert read < len(vectors) * len(queries) / 3


def poor_answers(table, queries, **options):
    """At so low an effort, any difference in cells or codes shows."""
    return [table.rows(vector={"near": query.tolist(), "effort": 0.05}, limit=30, **options) for query in queries]


def test_a_small_table_is_exact_and_growth_brings_larger_codebooks(cluster):
    draw = clustered(1)
    vectors = draw(3 * ROWS)
    table = indexed(cluster, vectors[:1000])
    assert not table.describe()["indexes"][0].get("codebook")
    write(table, vectors[1000:ROWS], 1000)
    table.wait_indexed()
    first = codebook(table)
    write(table, vectors[ROWS:], ROWS)
    table.wait_indexed()
    second = codebook(table)
    assert second["epoch"] > first["epoch"] and second["cells"] > first["cells"]
    assert_good_and_approximate(table, vectors, draw(40))


def test_drift_brings_a_codebook_that_fits_the_new_vectors(cluster):
    table = indexed(cluster, clustered(2)(ROWS))
    first = codebook(table)
    elsewhere = clustered(3, offset=40)
    vectors = elsewhere(ROWS)
    write(table, vectors)
    table.wait_indexed()
    assert codebook(table)["epoch"] > first["epoch"]
    assert_good_and_approximate(table, vectors, elsewhere(40))


def test_recall_is_measured_again_after_writes_and_not_while_nothing_is_written(own_cluster):
    draw = clustered(7)
    table = indexed(own_cluster, draw(ROWS))

    def recall(node=own_cluster.nodes[0]):
        return table.via(node).describe()["indexes"][0]["recall"]

    def metric():
        return float(re.search(r"^lockstep_vector_recall (.*)", own_cluster.nodes[2].send("GET", "/metrics")[1].decode(), re.MULTILINE)[1])

    first = eventually(recall)
    assert min(first["all"], first["recent"]) >= 0.95
    time.sleep(7)
    assert [recall(node) for node in own_cluster.nodes] == [first] * 3
    write(table, clustered(8, offset=3)(ROWS // 10), ROWS)
    eventually(lambda: recall()["measured_at"] > first["measured_at"])
    eventually(lambda: metric() == min(recall()["all"], recall()["recent"]) >= 0.95)


def test_replicas_and_layouts_agree_before_during_and_after_a_switch(cluster):
    draw = clustered(4)
    table, queries = indexed(cluster, draw(ROWS)), draw(4)
    first, answers = codebook(table), {}

    def read_everywhere():
        snapshot = table.query(limit=1)["snapshot"]
        on_each = [poor_answers(table, queries, snapshot=snapshot, replica=node.name) for node in cluster.nodes]
        assert on_each[1:] == on_each[:-1]
        answers[snapshot] = on_each[0]
        return on_each[0]

    read_everywhere()
    table.call("POST", "/flush", {"node": "n3"})
    write(table, draw(ROWS), ROWS // 2)

    def is_ready():
        read_everywhere()
        return table.describe()["indexes"][0]["state"] == "ready"

    eventually(is_ready, 120)
    assert codebook(table)["epoch"] > first["epoch"]
    read_everywhere()
    for label, replica in cluster.layouts(table):
        for snapshot, expected in answers.items():
            assert poor_answers(table, queries, snapshot=snapshot, replica=replica) == expected, label


def test_a_replica_that_missed_a_switch_and_a_restarted_cluster_give_the_same_bits(own_cluster):
    draw = clustered(5)
    table, queries = indexed(own_cluster, draw(ROWS)), draw(4)
    first, absent = codebook(table), own_cluster.node("n3")
    absent.kill()
    rows = draw(ROWS)
    eventually(lambda: write(table, rows, ROWS) or True)
    eventually(lambda: codebook(table)["epoch"] > first["epoch"], 120)
    table.wait_indexed()
    expected = poor_answers(table, queries)
    absent.start()
    assert eventually(lambda: poor_answers(table, queries, replica="n3")) == expected
    own_cluster.kill()
    own_cluster.start()
    for node in own_cluster.nodes:
        assert eventually(lambda name=node.name: poor_answers(table, queries, replica=name)) == expected, node.name


@pytest.fixture(scope="module")
def sparse(cluster):
    """Every third row has no vector, and the rows nearest to the query are deleted."""
    draw = clustered(6)
    vectors, query = draw(2 * ROWS), draw(1)[0]
    table = indexed(cluster, vectors)
    table.upsert({"id": key} for key in range(0, len(vectors), 3))
    nearest_first = np.argsort(np.linalg.norm(vectors - query, axis=1)).tolist()
    table.delete(nearest_first[:1000])
    return table, query.tolist(), [key for key in nearest_first[1000:] if key % 3]


@pytest.mark.parametrize("k", [1, 10, 500, 10_000])
def test_no_filter_or_effort_makes_an_answer_short(sparse, k):
    table, query, live = sparse
    farthest = live[-2000:]
    for where, matches in [
        ({}, live),
        ({"filter": "id % 7 = 0"}, [key for key in live if key % 7 == 0]),
        ({"filter": "id % 3 = 0 OR id < 20"}, [key for key in live if key < 20]),
        ({"filter": "id IN $keys", "params": {"keys": farthest}}, farthest),
        ({"filter": "id < 0"}, []),
    ]:
        for effort in (1e-6, 1.0):
            keys = table.ids(vector={"near": query, "effort": effort, "overfetch": effort}, limit=k, select=["id"], **where)
            assert len(set(keys)) == min(k, len(matches)) and set(keys) <= set(matches), (where.get("filter"), effort)
