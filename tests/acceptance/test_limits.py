"""Every limit, over both protocols: what is just within it is served, and what is past it is refused cheaply."""

import gzip
import json
import random
import socket
from contextlib import ExitStack

import grpc
import pyarrow as pa
import pytest
import zstandard

from harness import text_index, vector_index
from wire import Rpc, cpu_seconds, fetch, half_sent, ipc, peak_mebibytes, refusal

MIB = 1 << 20
SCHEMA = {"id": "int64", "body": "string", "meta": "json", "emb": 2}
# For the node's whole life, and for each test. An unguarded node would need gigabytes or minutes for these requests.
MOST_MEBIBYTES, MOST_CPU_SECONDS = 1024, 10


@pytest.fixture(scope="module")
def node(single):
    return single.nodes[0]


@pytest.fixture(scope="module")
def table(single):
    return single.create(SCHEMA, indexes=[text_index(), vector_index("cosine")])


@pytest.fixture
def rpc(node):
    with Rpc(node) as connected:
        yield connected


@pytest.fixture(autouse=True)
def within_the_caps(node):
    before = cpu_seconds(node)
    yield
    assert peak_mebibytes(node) < MOST_MEBIBYTES
    assert cpu_seconds(node) - before < MOST_CPU_SECONDS


@pytest.fixture(scope="module", autouse=True)
def slow_clients(node, table):
    """They stall in a greeting, a head and a body, while every other test here is served."""
    host, port = node.address.split(":")
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection((host, int(port)), timeout=50)) for _ in range(3)]
        for connection, sent in zip(silent, [b"", b"PRI * HT", b"GET /healthz HTTP/1.1\r\nHo"], strict=True):
            connection.sendall(sent)
        yield silent, stack.enter_context(half_sent(node, f"/v1/tables/{table.name}/write", b'{"ops": []}', 3))


def assert_refused(code, named, *errors):
    for error in errors:
        assert (error.code, named in error.message) == (code, True), error.message


def nested(depth):
    return "[" * depth + "]" * depth


def words(count):
    return " ".join(f"w{i}" for i in range(count))


@pytest.mark.parametrize("column, within, past, code, named", [
    ("body", lambda: "x", lambda: "x" * (64 * MIB), "too_large", "64 MiB"),
    ("body", lambda: "x" * (8 * MIB - 100), lambda: "x" * (8 * MIB + 1), "too_large", str(8 * MIB)),
    ("meta", lambda: nested(128), lambda: nested(129), "invalid_argument", "128"),
    ("emb", lambda: [1.0, 1.0], lambda: [1.0], "invalid_argument", "got 1"),
    ("emb", lambda: [9e17, 0.0], lambda: [2e18, 0.0], "invalid_argument", "norm"),
    ("emb", lambda: [2e-18, 0.0], lambda: [9e-19, 0.0], "invalid_argument", "norm"),
    ("emb", lambda: [1.0, 1.0], lambda: [1e39, 0.0], "invalid_argument", '"emb"'),
    ("id", lambda: -2**63, lambda: None, "invalid_argument", '"id"'),
], ids=["request", "row", "json", "dimensions", "long vector", "short vector", "infinite", "null key"])
def test_a_write(table, rpc, column, within, past, code, named):
    def over_grpc(value):
        cells = pa.array([value], pa.int64() if column == "id" else None)
        return rpc("Write", table=table.name, rows=ipc(**{"id": [1], column: cells}))

    def over_http(value):
        return table.upsert([{"id": 1, column: json.loads(value) if column == "meta" else value}])

    for send in (over_grpc, over_http):
        send(within())
        before, error = table.rows(select=["id"]), refusal(send, past())
        assert_refused(code, named, error)
        assert (error.outcome, table.rows(select=["id"])) == ("not_applied", before)


@pytest.mark.parametrize("query, most, code, named", [
    (lambda size: {"limit": size - 2, "offset": 2}, 10_000, "invalid_argument", "10000"),
    (lambda size: {"vector": {"near": [1, 0], "k": size}}, 10_000, "invalid_argument", "10000"),
    (lambda size: {"filter": "(" * size + "id = 1" + ")" * size}, 64, "invalid_argument", "64"),
    (lambda size: {"filter": "id = 1".ljust(size)}, MIB, "too_large", str(MIB)),
    (lambda size: {"text": {"query": words(size)}}, 1024, "invalid_argument", "1024"),
    (lambda size: {"text": {"query": "a".ljust(size * MIB)}}, 7, "too_large", "8 MiB"),
], ids=["rows", "k", "filter depth", "filter bytes", "terms", "request"])
def test_a_query(table, rpc, query, most, code, named):
    for send in (table.query, lambda **fields: rpc("Query", table=table.name, **fields)):
        send(**query(most))
        assert_refused(code, named, refusal(send, **query(most + 1)))


def test_keys(single, rpc):
    table = single.create({"id": "string"})
    for send in (lambda key: table.upsert([{"id": key}]), lambda key: rpc("Write", table=table.name, rows=ipc(id=[key])),
                 table.get, lambda key: rpc("Get", table=table.name, keys=ipc(id=[key]))):
        send("k" * 4096)
        assert_refused("too_large", "key", refusal(send, "k" * 4097))


def test_dimensions(single, rpc):
    def over_grpc(dimensions):
        columns = [{"name": "id", "type": "COLUMN_TYPE_INT64"}, {"name": "v", "type": "COLUMN_TYPE_VECTOR", "dimensions": dimensions}]
        rpc("CreateTable", table=f"wide{dimensions}", definition={"key": ["id"], "columns": columns})

    for create in (over_grpc, lambda dimensions: single.create({"id": "int64", "v": dimensions})):
        create(16_384)
        assert_refused("invalid_argument", "16384 dimensions", refusal(create, 16_385))


def test_groups(single, rpc):
    table, groups = single.create({"id": "int64"}), {"group_by": ["id"], "metrics": ["count(*)"]}
    rpc("Write", table=table.name, rows=ipc(id=range(100_001)))
    for send in (lambda **fields: table.call("POST", "/aggregate", fields), lambda **fields: rpc("Aggregate", table=table.name, **fields)):
        send(**groups, filter="id > 0")
        assert_refused("too_large", "groups", refusal(send, **groups))


def test_ops(table, rpc):
    assert_refused("too_large", "ops", refusal(table.write, [{}] * 1_000_001),
                   refusal(rpc.send, "Write", Rpc.encode("Write", ops=[{}]) * 20_000_000))


def test_nesting_far_past_a_limit(table, rpc):
    deep = nested(1_000_000)
    assert_refused("invalid_argument", "128", refusal(rpc, "Write", table=table.name, rows=ipc(id=[1], meta=[deep])),
                   refusal(table.call, "POST", "/write", f'{{"ops": [{{"upsert": {{"id": 1, "meta": {deep}}}}}]}}'.encode()))
    assert_refused("invalid_argument", "params", refusal(table.call, "POST", "/query", f'{{"params": {{"a": {deep}}}}}'.encode()))
    for chain in ("(" * 400_000, "NOT " * 200_000 + "id = 1", "- " * 400_000 + "1 = id", "lower(" * 100_000):
        assert_refused("invalid_argument", "64", refusal(table.query, filter=chain), refusal(rpc, "Query", table=table.name, filter=chain))


def test_a_small_write_of_rows_that_are_huge_with_their_nulls(single, rpc):
    table, vectors = single.create({"id": "int64", "v": 16_384}), [[1.0] * 16_384] + [None] * 100_000
    assert_refused("too_large", "", refusal(table.write, [{"upsert": {"id": i, "v": vector}} for i, vector in enumerate(vectors)]))
    # From Arrow they are never widened.
    rpc("Write", table=table.name, rows=ipc(id=range(len(vectors)), v=vectors))
    table.flush()
    described = table.describe()
    assert described["rows"] == len(vectors) and sum(replica["bytes"] for replica in described["layout"]) < 16 * MIB
    assert_refused("too_large", "256 MiB", refusal(table.query, select=["v"], limit=10_000))


def test_many_small_patches_of_a_huge_row(single):
    table = single.create({"id": "int64", "n": "int64", "body": "string"})
    table.upsert([{"id": 1, "body": "x" * (7 * MIB)}])
    table.write([{"patch": {"id": 1, "n": n}} for n in range(500)])
    assert table.get(1, select=["n"])["n"] == 499


def test_a_small_read_with_a_huge_reply(single, rpc):
    table = single.create({"id": "int64", "body": "string"})
    table.upsert([{"id": 1, "body": "x" * (7 * MIB)}])
    assert_refused("too_large", "256 MiB", refusal(rpc, "Get", table=table.name, keys=ipc(id=[1] * 5000)),
                   refusal(table.call, "POST", "/get", {"keys": [{"id": 1}] * 5000}))


def test_a_small_filter_that_is_huge_with_its_params(table, rpc):
    chain, long = " OR ".join(["body > $a"] * 50_000), "x" * MIB
    assert_refused("too_large", "", refusal(table.query, filter=chain, params={"a": long}),
                   refusal(rpc, "Query", table=table.name, filter=chain, params={"a": {"string_value": long}}))


def test_arrow_with_compressed_buffers(table, rpc):
    rows, sink = pa.table({"id": [1], "body": ["x" * (200 * MIB)]}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(rows)
    assert_refused("invalid_argument", "compressed", refusal(rpc, "Write", table=table.name, rows=sink.getvalue().to_pybytes()))


def test_malformed_protobuf_and_arrow_are_refused(single, rpc):
    assert refusal(rpc.send, "Query", b"\xff" * 9).code == "invalid_argument"
    table, rng = single.create(SCHEMA), random.Random(1)
    whole = ipc(id=[1, None], body=["a", "b"], emb=[[1.0, 2.0], None], unknown=[1, 2])
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        error = refusal(rpc, "Write", table=table.name, rows=bytes(damaged[:rng.choice([None, -20])]))
        assert (error.code, error.outcome) == ("invalid_argument", "not_applied")


@pytest.mark.parametrize("encoding, pack", [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_compressed_bodies_are_limited_by_their_plain_size(single, node, encoding, pack):
    table = single.create({"id": "int64"})

    def send(body):
        return fetch(node, "POST", f"/v1/tables/{table.name}/write", body, {"Content-Encoding": encoding})

    packed = pack(b'{"ops": [{"upsert": {"id": 1}}]}')
    assert refusal(send, packed[:-3]).code == "invalid_argument"
    assert refusal(send, pack(b" " * MIB) * 4096).code == "too_large"
    send(packed)
    assert table.ids() == [1]


def test_compressed_messages_are_limited_by_their_plain_size(single, rpc):
    table = single.create({"id": "int64", "body": "string"})

    def send(size):
        message = Rpc.encode("Write", table=table.name, rows=ipc(id=[size], body=["x" * size]))
        return rpc.send("Write", message, compression=grpc.Compression.Gzip)

    assert refusal(send, 65 * MIB).message.startswith("once decompressed")
    send(5000)
    assert table.ids() == [5000]


def test_a_body_of_unknown_length_is_cut_off_at_the_limit(node, table):
    error = refusal(fetch, node, "POST", f"/v1/tables/{table.name}/write", (b" " * MIB for _ in range(70)))
    assert (error.status, error.outcome) == (413, "not_applied")


def test_slow_clients_are_dropped(slow_clients):
    silent, stalled = slow_clients
    assert "stalled" in json.load(stalled.getresponse())["error"]["message"]
    for connection in silent:
        # This times out unless the node closes it.
        while connection.recv(4096):
            pass
