"""gRPC and HTTP on one port: the same answers, the contract's errors, limits, overload and an orderly stop."""

import gzip
import http.client
import json
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pyarrow as pa
import pytest
import zstandard
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import Cluster, columns_of, eventually, free_address, text_index, vector_index
from wire import Rpc, fetch, ipc, lone_node, metric, refusal, rows_of

MIB = 1 << 20
SCHEMA = {"id": "int64", "body": "string", "meta": "json", "emb": 2}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    root = tmp_path_factory.mktemp("single")
    (root / "backups").mkdir()
    with Cluster(root, size=1, flags=["--backup-url", (root / "backups").as_uri()]) as running:
        yield running


@pytest.fixture(scope="module")
def node(single):
    return single.nodes[0]


@pytest.fixture(scope="module")
def table(single):
    """Stays empty: everything that is sent to it is refused."""
    return single.create(SCHEMA, indexes=[text_index(), vector_index()])


@pytest.fixture
def rpc(node):
    with Rpc(node) as connected:
        yield connected


def test_both_protocols_give_the_same_answers(single, rpc):
    table = single.create(SCHEMA, indexes=[text_index(), vector_index()])
    vectors = pa.array([[0.5, 1], [2, 3], [4, 5]], pa.list_(pa.float32(), 2))
    written = rpc("Write", table=table.name, rows=ipc(id=[1, 2, 3], body=["raft log", "log", None], emb=vectors))
    assert [result["status"] for result in written["results"]] == ["OP_STATUS_APPLIED"] * 3
    ops = [{"patch": {"columns": ["body"]}}, {"delete_where": {"filter": "id = $n"}}, {"upsert": {"if_version": 0}}]
    written = rpc("Write", table=table.name, rows=ipc(id=[3, 1], body=["raft", "x"]), ops=ops, params={"n": {"int_value": 2}})
    assert (written["results"][1]["deleted"], written["results"][2]["status"]) == ("1", "OP_STATUS_CONFLICT")

    for request in [{}, {"text": {"query": "raft"}}, {"vector": {"near": [0, 0]}}, {"filter": "id > 1"}]:
        assert rows_of(rpc("Query", table=table.name, **request)) == table.rows(**request) != []
    got = rpc("Get", table=table.name, keys=ipc(id=[2, 3]))
    assert (got["found"], rows_of(got)) == ([False, True], [table.get(3)])
    assert rpc("Contains", table=table.name, keys=ipc(id=[2, 3]))["contains"] == [False, True]
    assert rows_of(rpc("Aggregate", table=table.name, metrics=["sum(id)"])) == [{"sum(id)": 4}]
    assert [row for chunk in rpc("Scan", table=table.name) for row in rows_of(chunk)] == [table.get(1), table.get(3)]


def test_a_scan_streams_and_resumes_in_its_snapshot(single, rpc):
    table = single.create({"id": "int64", "body": "string"})
    rpc("Write", table=table.name, rows=ipc(id=range(30_000), body=["x" * 400] * 30_000))
    first, *rest = rpc("Scan", table=table.name)
    assert rest and "cursor" not in rest[-1]
    table.delete([29_999])
    resumed = rpc("Scan", table=table.name, cursor=first["cursor"])
    assert [row["id"] for chunk in [first, *resumed] for row in rows_of(chunk)] == list(range(30_000))


def test_a_table_is_managed_over_grpc(node, rpc):
    rpc("CreateTable", table="managed", definition={"columns": [{"name": "id", "type": "COLUMN_TYPE_INT64"}], "key": ["id"]})
    rpc("AlterTable", table="managed", add_column={"name": "a/b c", "type": "COLUMN_TYPE_STRING"})
    rpc("AlterTable", table="managed", add_index={"name": "words", "column": "a/b c", "text": {}})
    rpc("AlterTable", table="managed", settings={"history_seconds": 5})
    rpc("SetAlias", alias="current", table="managed")
    rpc("Write", table="current", rows=ipc(id=[1]))
    described = node.call("GET", "/v1/tables/current")
    assert (described["name"], described["history_seconds"], described["indexes"][0]["analyzer"]) == ("managed", 5, "standard")
    node.call("DELETE", "/v1/tables/managed/columns/a%2Fb%20c")
    assert [column["name"] for column in rpc("DescribeTable", table="managed")["definition"]["columns"]] == ["id"]
    assert {"name": "managed", "aliases": ["current"]} in rpc("ListTables")["tables"]

    snapshot = rpc("CreateSnapshot", table="managed", name="kept")["snapshot"]
    assert rpc("ListSnapshots", table="managed")["snapshots"] == [snapshot]
    rpc("DropSnapshot", table="managed", name="kept")
    rpc("Flush", table="managed")
    rpc("Compact", table="managed", node="n1")
    assert rpc("Verify", table="managed")["status"] == "VERDICT_IDENTICAL"
    assert rpc("DescribeCluster")["nodes"][0]["state"] == "NODE_STATE_UP"
    assert refusal(rpc, "RemoveNode", name="n9").code == "not_found"

    backup = rpc("CreateBackup", table="managed")["backup"]["backup"]
    assert backup in [listed["backup"] for listed in rpc("ListBackups")["backups"]]
    rpc("RestoreBackup", backup=backup, table="restored")
    rpc("DeleteBackup", backup=backup)
    rpc("DropAlias", alias="current")
    rpc("DropTable", table="managed")
    assert rpc("DescribeTable", table="restored")["rows"] == "1"
    assert refusal(rpc, "DescribeTable", table="managed").status == grpc.StatusCode.NOT_FOUND


def health(rpc):
    return health_pb2_grpc.HealthStub(rpc.channel).Check(health_pb2.HealthCheckRequest(), timeout=10).status


def test_health_and_reflection(rpc):
    eventually(lambda: health(rpc) == health_pb2.HealthCheckResponse.SERVING)
    database = ProtoReflectionDescriptorDatabase(rpc.channel)
    assert sorted(database.get_services()) == ["grpc.health.v1.Health", "lockstep.v1.Lockstep"]
    assert database.FindFileContainingSymbol("lockstep.v1.Lockstep").name == "lockstep/v1/lockstep.proto"
    with pytest.raises(grpc.RpcError) as unknown:
        rpc.channel.unary_unary("/lockstep.v1.Lockstep/Nope")(b"", timeout=10)
    assert unknown.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_node_without_its_cluster_is_up_but_not_ready(tmp_path):
    with lone_node(tmp_path, "--join", free_address(), wait=False) as lonely, Rpc(lonely) as rpc:
        eventually(lambda: fetch(lonely, "GET", "/healthz"))
        assert refusal(fetch, lonely, "GET", "/readyz").status == 503
        assert health(rpc) == health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.mark.parametrize("method, suffix, body, status, named", [
    ("GET", "/nothing", None, 404, "nothing"),
    ("GET", "/query", None, 405, "POST"),
    ("POST", "/query?limit=1", None, 400, "query string"),
    ("POST", "/query", b"\xff", 400, "UTF-8"),
    ("POST", "/query", b'{"limit": 1', 400, "column 11"),
    ("POST", "/query", {"text": {"query": "a", "fuzzy": True}}, 400, "text.fuzzy"),
    ("POST", "/get", {"keys": [{"id": 1}, {"id": 2, "body": "a"}]}, 400, "key 1"),
    ("POST", "/get", {"keys": [{}]}, 400, "id"),
    ("POST", "/verify", {"deep": True}, 400, "deep"),
    ("PATCH", "", {"shards": 9}, 400, "shards"),
    ("POST", "/indexes", {**text_index(), "metric": "l2"}, 400, "metric"),
    ("POST", "/write", b"{", 400, "JSON"),
    ("POST", "/write", {"ops": [{"upsert": {"id": 1}, "delete": {"id": 1}}]}, 400, "op 0"),
    ("POST", "/write", {"ops": [{"upsert": {"id": 1}, "if_version": -1}]}, 400, "ops[0].if_version"),
    ("POST", "/delete", {}, 400, "filter"),
])
def test_every_failure_has_the_contracts_shape(table, method, suffix, body, status, named):
    error = refusal(table.call, method, suffix, body)
    assert (error.status, error.outcome) == (status, "not_applied" if suffix in ("/write", "/delete") else None)
    assert named in error.message


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("row", [
    {"id": 1, "body": "x" * (65 * MIB)}, {"id": 1, "body": "x" * (9 * MIB)}, {"id": 1, "meta": nested(129)},
    {"id": 1, "emb": [1.0]}, {"id": 1, "emb": [1e19, 0.0]}, {"body": "no key"},
], ids=["request", "row", "json", "dimensions", "norm", "key"])
def test_a_write_past_a_limit_is_refused_over_both_protocols(table, rpc, row):
    over_grpc = refusal(rpc, "Write", table=table.name, rows=ipc(**{name: [value] for name, value in row.items()}))
    over_http = refusal(table.upsert, [{name: json.loads(value) if name == "meta" else value for name, value in row.items()}])
    assert over_grpc.code == over_http.code in ("too_large", "invalid_argument")
    assert (over_grpc.outcome, over_http.outcome, table.ids()) == ("not_applied", "not_applied", [])


@pytest.mark.parametrize("query", [
    {"limit": 9_999, "offset": 2}, {"vector": {"near": [0, 0], "k": 10_001}}, {"filter": "NOT (" * 65 + "id = 1" + ")" * 65},
    {"filter": "id = 1" + " " * MIB}, {"text": {"query": " ".join(f"w{i}" for i in range(1025))}}, {"cursor": "x" * (9 * MIB)},
], ids=["rows", "k", "filter depth", "filter bytes", "terms", "request"])
def test_a_query_past_a_limit_is_refused_over_both_protocols(table, rpc, query):
    over_grpc, over_http = refusal(rpc, "Query", table=table.name, **query), refusal(table.query, **query)
    assert over_grpc.code == over_http.code in ("too_large", "invalid_argument")


def test_keys_dimensions_groups_and_ops_are_limited_over_both_protocols(single, rpc):
    table, long = single.create({"id": "string"}, shards=1), "k" * 5000
    wide = {"key": ["v"], "columns": [{"name": "v", "type": "COLUMN_TYPE_VECTOR", "dimensions": 16_385}]}
    groups = {"group_by": ["id"], "metrics": ["count(*)"]}
    rpc("Write", table=table.name, rows=ipc(id=[str(i) for i in range(100_001)]))
    one_op = Rpc.encode("Write", ops=[{}])
    for over_grpc, over_http, named in [
        (refusal(rpc, "Write", table=table.name, rows=ipc(id=[long])), refusal(table.upsert, [{"id": long}]), "key"),
        (refusal(rpc, "CreateTable", table="wide", definition=wide), refusal(single.create, {"v": 16_385}), "dimensions"),
        (refusal(rpc, "Aggregate", table=table.name, **groups), refusal(table.call, "POST", "/aggregate", groups), "groups"),
        (refusal(rpc.send, "Write", one_op * 2_000_000), refusal(table.write, [{}] * 1_000_001), "ops"),
    ]:
        assert over_grpc.code == over_http.code in ("too_large", "invalid_argument")
        assert named in over_grpc.message and named in over_http.message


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


@contextmanager
def half_sent(node, path, body, sent):
    """A request whose body stops after `sent` bytes."""
    with closing(http.client.HTTPConnection(node.address, timeout=60)) as connection:
        connection.putrequest("POST", path)
        connection.putheader("Content-Length", str(len(body)))
        connection.endheaders(body[:sent])
        yield connection


def test_bytes_in_flight_are_bounded_and_small_requests_still_pass(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--max-inflight-bytes", "8MiB"]) as small, Rpc(small.nodes[0]) as rpc:
        table, rows = small.create({"id": "int64", "body": "string"}), [{"id": 1, "body": "x" * 2 * MIB}]
        with half_sent(table.node, f"/v1/tables/{table.name}/write", b" " * 7 * MIB, 6 * MIB):
            eventually(lambda: metric(table.node, "lockstep_inflight_bytes") == 6 * MIB)
            shed = refusal(table.upsert, rows)
            assert (shed.status, shed.outcome) == (429, "not_applied")
            assert refusal(table.write, [{"upsert": rows[0]}], request_id="perhaps-sent-before").outcome == "unknown"
            assert refusal(rpc, "Write", table=table.name, rows=ipc(id=[1], body=[rows[0]["body"]])).code == "overloaded"
            assert table.ids() == []
        eventually(lambda: metric(table.node, "lockstep_inflight_bytes") == 0)
        table.upsert(rows)


def test_requests_are_bounded_and_end_with_their_deadline_or_their_client(tmp_path):
    with Cluster(tmp_path, flags=["--max-requests", "2"]) as cluster, Rpc(cluster.nodes[0]) as rpc:
        table, node = cluster.create({"id": "int64"}), cluster.nodes[0]
        # Without a majority, a request waits.
        for other in cluster.nodes[1:]:
            other.kill()
        path, write = f"/v1/tables/{table.name}", {"ops": [{"upsert": {"id": 1}}]}
        late = refusal(fetch, node, "POST", f"{path}/write", write, {"Lockstep-Timeout-Ms": "50"})
        assert (late.code, late.outcome, "deadline" in late.message) == ("unavailable", "unknown", True)

        with half_sent(node, f"{path}/query", b"{}", 2):
            waiting = rpc.channel.unary_unary("/lockstep.v1.Lockstep/Query").future(Rpc.encode("Query", table=table.name))
            eventually(lambda: metric(node, "lockstep_inflight_requests") == 2)
            assert refusal(table.ids, consistency="local").status == 429
            assert refusal(rpc, "ListTables").status == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert fetch(node, "GET", "/healthz")
            waiting.cancel()
        for protocol in ("http", "grpc"):
            sample = f'lockstep_requests_total{{operation="query",protocol="{protocol}",code="cancelled"}}'
            eventually(lambda sample=sample: metric(node, sample) == 1)
        assert table.ids(consistency="local") == []


def test_slow_clients_are_dropped_and_hold_up_nobody(node, table):
    host, port = node.address.split(":")

    def is_dropped_after(sent):
        with socket.create_connection((host, int(port)), timeout=50) as connection:
            connection.sendall(sent)
            while connection.recv(4096):
                pass
        return True

    with ThreadPoolExecutor() as pool, half_sent(node, f"/v1/tables/{table.name}/write", b'{"ops": []}', 3) as stalled:
        dropped = pool.map(is_dropped_after, [b"", b"PRI * HT", b"GET /healthz HTTP/1.1\r\nHo"])
        assert table.ids() == []
        assert "stalled" in json.load(stalled.getresponse())["error"]["message"]
        assert all(dropped)


def test_sigterm_answers_the_requests_in_flight_and_exits_cleanly(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        table, node, body = cluster.create({"id": "int64"}), cluster.nodes[0], b'{"ops": [{"upsert": {"id": 1}}]}'
        with half_sent(node, f"/v1/tables/{table.name}/write", body, 5) as connection:
            eventually(lambda: metric(node, "lockstep_inflight_bytes") == 5)
            node.process.terminate()
            eventually(lambda: "stopping" in node.log.read_text())
            time.sleep(0.5)
            connection.send(body[5:])
            assert connection.getresponse().status == 200
        assert node.process.wait(30) == 0
        cluster.start()
        assert columns_of(table.rows()) == [{"id": 1}]


def test_the_server_keeps_to_its_openapi_document(tmp_path):
    (tmp_path / "backups").mkdir()
    with Cluster(tmp_path, size=1, flags=["--backup-url", (tmp_path / "backups").as_uri()]) as cluster:
        table = cluster.create(SCHEMA, indexes=[text_index(), vector_index()])
        table.upsert([{"id": 1, "body": "raft", "meta": {"a": 1}, "emb": [1, 2]}])
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.table" = "{table.name}"\n')
        checks = ("not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,"
                  "negative_data_rejection,unsupported_method")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"http://{table.node.address}/openapi.json", "--checks", checks,
                   "--phases", "coverage,fuzzing", "--max-examples", "25", "--seed", "1", "--suppress-health-check", "all"]
        # The table goes last, so that every other operation meets a real one.
        for choice in ("--exclude-operation-id", "--include-operation-id"):
            run = subprocess.run([*command, choice, "drop_table"], cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
            assert run.returncode == 0, run.stdout[-6000:] + run.stderr
        assert refusal(table.describe).code == "not_found"
