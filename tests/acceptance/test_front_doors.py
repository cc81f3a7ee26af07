"""gRPC and HTTP on one port: the same answers, the contract's errors, and an orderly stop."""

import time

import grpc
import pyarrow as pa
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import Cluster, columns_of, eventually, free_address, text_index, vector_index
from wire import Rpc, fetch, half_sent, ipc, lone_node, metric, refusal, rows_of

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


def test_every_part_of_a_search_page_is_there_over_grpc(single, rpc):
    indexes = [text_index(), vector_index(), {"name": "shelf", "kind": "value", "column": "meta", "path": "shelf", "value_type": "int64"}]
    table = single.create(SCHEMA, indexes=indexes)
    table.upsert({"id": i, "body": "raft " * (i % 3 + 1) + "log", "meta": {"shelf": i % 2}, "emb": [i, 0]} for i in range(9))
    page = {"text": {"query": '"raft log" lo', "prefix": True, "weights": {"body": 2}}, "filter": "meta.shelf IN $shelves", "limit": 2,
            "order_by": [{"column": "id", "descending": True}], "offset": 1, "count": True, "facets": [{"column": "body"}], "explain": True}
    expected = table.query(**page, params={"shelves": [0]}, highlight={}, select=["id"])
    # A cursor holds the shards' positions, which an entry that changes no row may move between two reads.
    reply = rpc("Query", table=table.name, **page, params={"shelves": {"list_value": {"values": [{"int_value": 0}]}}},
                highlight={}, select={"names": ["id"]}, options={"snapshot": expected["snapshot"]})
    highlights = [row.pop("_highlights")["body"] for row in expected["rows"]]
    assert (rows_of(reply), reply["total"], reply["cursor"]) == (expected["rows"], "5", expected["cursor"])
    assert [[[match.get("start", 0), match["end"]] for match in row["columns"]["body"]["matches"]]
            for row in reply["highlights"]["rows"]] == [highlight["matches"] for highlight in highlights]
    assert [{"value": each["value"]["string_value"], "count": int(each["count"])}
            for each in reply["facets"][0]["counts"]] == expected["facets"]["body"]
    assert [shard["indexes"] for shard in reply["plan"]["shards"]] == [shard["indexes"] for shard in expected["plan"]["shards"]]

    hybrid = {"text": {"query": "raft"}, "vector": {"near": [4, 0], "k": 5, "exact": True}, "limit": 3}
    hybrid["cursor"] = table.query(**hybrid)["cursor"]
    assert rows_of(rpc("Query", table=table.name, **hybrid)) == table.rows(**hybrid) != []
    grouped = {"text": {"query": "log"}, "filter": "id > 0", "group_by": ["body"], "metrics": ["count(*)", "avg(id)"]}
    assert rows_of(rpc("Aggregate", table=table.name, **grouped)) == table.call("POST", "/aggregate", grouped)["rows"]


def test_snapshots_and_conditional_writes_over_grpc(single, rpc):
    table = single.create({"id": "int64"}, shards=1)
    first = {"table": table.name, "rows": ipc(id=[1, 2]), "request_id": "once"}
    assert rpc("Write", **first) == rpc("Write", **first)
    before = rpc("Query", table=table.name)["snapshot"]
    ops = [{"delete": {}}, {"upsert": {"if_version": 0}}]
    undone = rpc("Write", table=table.name, rows=ipc(id=[1, 2]), ops=ops, all_or_nothing=True)
    assert [result["status"] for result in undone["results"]] == ["OP_STATUS_ABORTED", "OP_STATUS_CONFLICT"]
    after = rpc("Write", table=table.name, rows=ipc(id=[1]), ops=ops[:1])["after"]
    for options, ids in [({"snapshot": before}, [1, 2]), ({"after": after, "consistency": "CONSISTENCY_LOCAL", "replica": "n1"}, [2])]:
        assert [row["id"] for row in rows_of(rpc("Query", table=table.name, options=options))] == ids
    assert rpc("Contains", table=table.name, keys=ipc(id=[1, 2]), since=before)["contains"] == [True, False]


def test_an_error_has_one_code_and_a_status_in_each_protocol(single, rpc):
    table = single.create({"id": "int64"}, history_seconds=0)
    table.upsert([{"id": 1}])
    old = table.query()["snapshot"]
    table.delete([1])
    table.compact()
    other = {"columns": [{"name": "k", "type": "COLUMN_TYPE_BOOL"}], "key": ["k"]}
    for code, statuses, over_http, over_grpc in [
        ("invalid_argument", (400, "INVALID_ARGUMENT"), refusal(table.query, filter="("), refusal(rpc, "Query", table=table.name, filter="(")),
        ("not_found", (404, "NOT_FOUND"), refusal(table.node.call, "GET", "/v1/tables/x"), refusal(rpc, "DescribeTable", table="x")),
        ("already_exists", (409, "ALREADY_EXISTS"), refusal(single.create, {"k": "bool"}, table.name, key=["k"]),
         refusal(rpc, "CreateTable", table=table.name, definition=other)),
        ("snapshot_expired", (410, "FAILED_PRECONDITION"), refusal(table.query, snapshot=old),
         refusal(rpc, "Query", table=table.name, options={"snapshot": old})),
    ]:
        assert (over_http.code, over_grpc.code, (over_http.status, over_grpc.status.name)) == (code, code, statuses)
        assert over_http.message == over_grpc.message


def test_a_scan_streams_and_resumes_in_its_snapshot(single, rpc):
    table = single.create({"id": "int64", "body": "string"})
    rpc("Write", table=table.name, rows=ipc(id=range(30_000), body=["x" * 400] * 30_000))
    first, *rest = rpc("Scan", table=table.name)
    assert rest and "cursor" not in rest[-1]
    table.delete([29_999])
    resumed = rpc("Scan", table=table.name, cursor=first["cursor"])
    assert [row["id"] for chunk in [first, *resumed] for row in rows_of(chunk)] == list(range(30_000))


def test_a_scan_does_not_resume_once_its_filter_names_another_column(single, rpc):
    table = single.create({"id": "int64", "body": "string", "kept": "bool"})
    rpc("Write", table=table.name, rows=ipc(id=range(30_000), body=["x" * 400] * 30_000, kept=[True] * 30_000))
    scan = {"table": table.name, "filter": "kept", "select": {"names": ["id", "body"]}}
    cursor = rpc("Scan", **scan)[0]["cursor"]
    assert rows_of(rpc("Scan", **scan, cursor=cursor)[0])
    table.call("DELETE", "/columns/kept")
    table.call("POST", "/columns", {"name": "kept", "type": "bool"})
    assert refusal(rpc, "Scan", **scan, cursor=cursor).code == "invalid_argument"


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
    ("PATCH", "", {"shards": 1}, 400, "shards"),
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
