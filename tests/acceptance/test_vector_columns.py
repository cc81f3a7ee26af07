"""Half-precision vectors, and NULL ones among others."""

import base64

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from harness import Table, columns_of, vector_index
from operating import refusal

ROWS, DIMENSIONS = 6000, 100


def stored_bytes(table):
    table.compact()
    return sum(replica["bytes"] for replica in table.describe()["layout"])


@pytest.fixture(scope="module")
def twins(cluster):
    """An f16 table, an f32 table of its rounded values, and those. Every seventh row has no vector."""
    generator = np.random.default_rng(1)
    vectors = (generator.normal(size=(20, DIMENSIONS))[np.arange(ROWS) % 20] + 0.3 * generator.normal(size=(ROWS, DIMENSIONS))).round(3)
    rounded = vectors.astype(np.float16).astype(np.float32)
    tables = [cluster.create({"id": "int64", "emb": (DIMENSIONS, element)}, indexes=[vector_index("cosine")], auto_compact=False)
              for element in ("f16", "f32")]
    for table, values in zip(tables, (vectors, rounded), strict=True):
        table.upsert({"id": key, "emb": vector if key % 7 else None} for key, vector in enumerate(values.tolist()))
        table.wait_indexed()
    return *tables, rounded


def test_halves_are_rounded_once_and_answer_as_the_rounded_floats_do(cluster, twins):
    half, full, rounded = twins
    assert [table.describe()["columns"][1].get("element") for table in (half, full)] == ["f16", None]
    requests = [{"vector": {"near": rounded[5].tolist(), "exact": True}, "select": ["id", "emb"]},
                {"vector": {"like": {"id": 8}, "exact": True}, "filter": "id % 2 = 0"},
                {"filter": "emb IS NULL OR id < 20", "select": ["id", "emb"], "limit": 30}]
    expected = [columns_of(full.rows(**request)) for request in requests]
    assert np.array_equal(np.float32(expected[0][0]["emb"]), rounded[5])
    poor = {"vector": {"near": (rounded[3] + rounded[4]).tolist(), "effort": 0.01, "overfetch": 0.01}, "limit": 20, "explain": True}
    first = half.query(**poor)
    assert all(shard["cells_visited"] > 0 and 20 <= shard["rows_reranked"] < ROWS / 10 for shard in first["plan"]["shards"])
    for label, replica in cluster.layouts(half):
        assert [columns_of(half.rows(**request, replica=replica)) for request in requests] == expected, label
        assert half.nearest(rounded[9].tolist(), exact=True, replica=replica) == full.nearest(rounded[9].tolist(), exact=True), label
        assert half.rows(**poor, replica=replica) == first["rows"], label
    assert half.verify() == "identical"


def test_halves_take_half_the_space(twins):
    half, full, _ = twins
    saved_by_one_replica = (stored_bytes(full) - stored_bytes(half)) / 3
    assert saved_by_one_replica == pytest.approx(ROWS * 6 / 7 * DIMENSIONS * 2, rel=0.05)


def test_an_export_loads_back_with_its_element(cluster, twins, tmp_path):
    half, node, path = twins[0], cluster.nodes[0], tmp_path / "rows.parquet"
    assert node.cli("export", half.name, path).returncode == 0
    assert pyarrow.parquet.read_schema(path).field("emb").type.value_type == pa.float16()
    assert (loaded := node.cli("load", "loaded_back", path, "--key", "id")).returncode == 0, loaded.stderr
    copy, request = Table(node, "loaded_back"), {"select": ["id", "emb"], "limit": 50}
    assert copy.describe()["columns"] == half.describe()["columns"]
    assert columns_of(copy.rows(**request)) == columns_of(half.rows(**request))


def test_what_a_half_cannot_hold_is_refused_with_its_place(cluster, tmp_path):
    node = cluster.nodes[0]
    assert node.cli("table", "create", "narrow", "id=int64", "emb=vector(2, f16)", "--key", "id").returncode == 0
    table = Table(node, "narrow")
    table.call("POST", "/indexes", vector_index("cosine"))
    table.upsert([{"id": 1, "emb": [65519, -1e-7]}])
    assert np.array_equal(np.float32(table.rows(select=["emb"])[0]["emb"]), np.float16([65504, -1e-7]))
    message = refusal(table.upsert, [{"id": 2, "emb": [1, 1]}, {"id": 3, "emb": [1, -65520]}]).message
    assert all(part in message for part in ("op 1", '"emb"', "element 1", "f16")), message
    assert "no direction" in refusal(table.upsert, [{"id": 2, "emb": [1e-9, 0]}]).message
    (tmp_path / "rows.jsonl").write_text('{"id": 4, "emb": [1, 2]}\n{"id": 5, "emb": [1e5, 2]}\n')
    loaded = node.cli("load", "narrow", tmp_path / "rows.jsonl")
    assert loaded.returncode != 0 and "f16" in loaded.stderr
    assert "f32, f16" in refusal(cluster.create, {"id": "int64", "emb": (2, "bf16")}).message
    assert "only a vector" in refusal(table.call, "POST", "/columns", {"name": "x", "type": "float64", "element": "f16"}).message


def test_a_batch_in_which_few_rows_have_a_vector_is_small_in_the_log_too(own_cluster):
    table = own_cluster.create({"id": "int64", "emb": 1536}, shards=1)
    table.upsert({"id": key, "emb": [key] * 1536 if key % 500 == 0 else None} for key in range(20_000))
    log = own_cluster.nodes[0].data_dir / "raft" / "log"
    assert sum(path.stat().st_blocks * 512 for path in log.iterdir()) < 10 << 20
    own_cluster.kill()
    own_cluster.start()
    assert table.call("POST", "/aggregate", {"metrics": ["count(emb)"]})["rows"] == [{"count(emb)": 40}]
    assert table.get(1500)["emb"] == [1500] * 1536 and table.get(1501)["emb"] is None
    assert stored_bytes(table) < 3 * (2 << 20)


def test_a_query_vector_may_be_its_bytes_in_base64(twins):
    _, table, rounded = twins

    def packed(values, cut=0):
        return base64.b64encode(np.asarray(values, "<f4").tobytes()[cut:]).decode()

    assert table.rows(vector={"near": packed(rounded[5])}) == table.rows(vector={"near": rounded[5].tolist()})
    for near, cause in [(packed(rounded[5], cut=1), "399 bytes"), (packed(rounded[5], cut=4), "99 dimensions"), ("[1, 2]", "base64"),
                        (packed([np.nan] * DIMENSIONS), "finite"), (7, "array of numbers")]:  # fmt: skip
        error = refusal(lambda near=near: table.rows(vector={"near": near}))
        assert error.code == "invalid_argument" and "near" in error.message and cause in error.message, error.message
