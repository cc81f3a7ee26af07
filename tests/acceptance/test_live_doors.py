"""Updates, the change feed and a table's new settings at the front doors: gRPC, bad input, and requests that wait."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ApiError, Cluster, eventually
from wire import Rpc, fetch, ipc, metric, refusal, rows_of

COLUMNS = {"id": "int64", "n": "int64", "until": "timestamp"}


@pytest.fixture(scope="module")
def table(single):
    """Stays empty: everything that is sent to it is refused."""
    return single.create(COLUMNS)


@pytest.fixture
def rpc(single):
    with Rpc(single.nodes[0]) as connected:
        yield connected


def as_http(page):
    """The changes of a gRPC page, as HTTP spells them."""
    return [{"delete": {name: row[name] for name in [*page["key"], "_version"]}} if is_delete else {"upsert": row}
            for row, is_delete in zip(rows_of(page), page.get("deleted", []), strict=True)]


def test_updates_over_grpc(single, rpc):
    table = single.create(COLUMNS)
    table.upsert({"id": key, "n": key} for key in range(3))
    ops = [{"update_where": {"filter": "id > 0", "set": {"n": "n * $by"}}}, {"update": {"set": {"n": "n + 1"}}},
           {"update": {"set": {"n": "0"}, "if_version": 1 << 40}}]
    results = rpc("Write", table=table.name, rows=ipc(id=[1, 2]), ops=ops, params={"by": {"int_value": 10}})["results"]
    assert (results[0]["updated"], int(results[1]["version"]), results[2]["status"]) == ("2", table.get(1)["_version"], "OP_STATUS_CONFLICT")
    assert [row["n"] for row in table.rows()] == [0, 11, 20]


def test_both_protocols_give_the_same_changes_and_feeds(single, rpc):
    table = single.create(COLUMNS)
    table.upsert({"id": key, "n": key} for key in range(3))
    since = rpc("SetFeed", table=table.name, name="mirror")["feed"]["since"]
    table.write([{"delete": {"id": 0}}, {"patch": {"id": 1, "n": 7}}])
    page, expected = rpc("Changes", table=table.name, since=since), table.call("POST", "/changes", {"since": since})
    assert as_http(page) == expected["changes"] and {kind for change in expected["changes"] for kind in change} == {"upsert", "delete"}
    assert rpc("GetFeed", table=table.name, name="mirror")["feed"]["since"] == table.call("GET", "/feeds")["feeds"][0]["since"] == since
    rpc("DropFeed", table=table.name, name="mirror")
    assert (rpc("ListFeeds", table=table.name), refusal(table.call, "GET", "/feeds/mirror").code) == ({}, "not_found")


def test_a_stream_catches_up_and_then_follows_until_its_table_is_dropped(single, rpc):
    table = single.create(COLUMNS, shards=1)
    table.upsert({"id": key} for key in range(3))
    pages = rpc.stream("StreamChanges", table=table.name, limit=2)
    assert [(len(page["deleted"]), page.get("more", False)) for page in (next(pages), next(pages))] == [(2, True), (1, False)]
    version = table.write([{"delete": {"id": 1}}])["results"][0]["version"]
    assert as_http(next(pages)) == [{"delete": {"id": 1, "_version": version}}]
    table.call("DELETE", "")
    assert refusal(next, pages).code == "not_found"


def test_a_setting_is_left_out_set_or_turned_off(single, rpc):
    def settings():
        return [table.describe()[field] for field in ("expires", "max_shard_bytes")]

    table = single.create(COLUMNS, expires="until", max_shard_bytes=1 << 30)
    table.call("PATCH", "", {"history_seconds": 5})
    assert settings() == ["until", 1 << 30]
    table.call("PATCH", "", {"expires": None, "max_shard_bytes": None})
    assert settings() == [None, None]
    rpc("AlterTable", table=table.name, configure={"expires": "until", "max_shard_bytes": 1 << 31})
    assert settings() == ["until", 1 << 31] and rpc("DescribeTable", table=table.name)["definition"]["expires"] == "until"
    rpc("AlterTable", table=table.name, configure={"expires": ""})
    assert settings() == [None, 1 << 31]


@pytest.mark.parametrize("op, named", [
    ({"update": {"id": 1}}, '"set"'),
    ({"update": {"id": 1, "n": 2}, "set": {"n": "1"}}, "only the key"),
    ({"update": {"id": 1}, "set": {"n": 1}}, 'column "n"'),
    ({"update": {"id": 1}, "set": ["n"]}, "set"),
    ({"update": {"id": 1}, "set": {"id": "2"}}, "key"),
    ({"update": {"id": 1}, "set": {"m": "2"}}, '"m"'),
    ({"update": {"id": 1}, "set": {"n": "1"}, "sequence": 1}, "no sequence"),
    ({"update": {"id": 1}, "update_where": "true", "set": {"n": "1"}}, "exactly one"),
    ({"update_where": "true", "set": {"n": "1"}, "if_version": 1}, "if_version"),
    ({"patch": {"id": 1}, "set": {"n": "1"}}, "belongs to an update"),
])
def test_a_bad_update_is_refused_with_its_place(table, op, named):
    error = refusal(table.write, [{"upsert": {"id": 1}}, op])
    assert (error.code, error.outcome) == ("invalid_argument", "not_applied")
    assert "op 1" in error.message and named in error.message


@pytest.mark.parametrize("method, suffix, body, status, named", [
    ("POST", "/changes", {"wait_seconds": -1}, 400, "wait_seconds"),
    ("POST", "/changes", {"wait_seconds": 301}, 400, "wait_seconds"),
    ("POST", "/changes", {"wait_seconds": 1e300}, 400, "wait_seconds"),
    ("POST", "/changes", {"limit": 0}, 400, "limit"),
    ("POST", "/changes", {"from": "monday"}, 400, "from"),
    ("POST", "/changes", {"since": "monday"}, 404, "monday"),
    ("PUT", "/feeds/a%20b", {}, 400, "a b"),
    ("PUT", "/feeds/mirror", {"since": "monday"}, 404, "monday"),
    ("PATCH", "", {"shards": 1}, 400, "shards"),
    ("PATCH", "", {"shards": 1025}, 400, "shards"),
    ("PATCH", "", {"expires": "n"}, 400, "timestamp"),
    ("PATCH", "", {"max_shard_bytes": -1}, 400, "max_shard_bytes"),
    ("POST", "/clone", {}, 400, "table"),
    ("POST", "/clone", {"table": "../t"}, 400, "../t"),
    ("POST", "/rename", {"table": "../t"}, 400, "../t"),
])
def test_a_bad_request_names_its_cause(table, method, suffix, body, status, named):
    error = refusal(table.call, method, suffix, body)
    assert error.status == status and named in error.message


@pytest.mark.parametrize("seconds", ["NaN", "Infinity", -1])
def test_grpc_refuses_a_wait_that_is_no_duration(table, rpc, seconds):
    assert "wait_seconds" in refusal(rpc, "Changes", table=table.name, wait_seconds=seconds).message


def test_a_wait_ends_in_time_for_the_requests_deadline(table):
    page = fetch(table.node, "POST", f"/v1/tables/{table.name}/changes", {"wait_seconds": 300}, {"Lockstep-Timeout-Ms": "4000"})
    assert (page["changes"], page["more"]) == ([], False)


def is_full_of_waits(table):
    try:
        table.call("POST", "/changes", {"wait_seconds": 0.001})
    except ApiError as error:
        return error.code == "overloaded" and "wait for changes" in error.message
    return False


def wait_for_changes(table):
    """The probe above may have the place for a moment."""
    return eventually(lambda: table.call("POST", "/changes", {"wait_seconds": 300}))


def test_waits_keep_out_only_each_other_and_are_not_slow_queries(tmp_path):
    with ThreadPoolExecutor(2) as pool, Cluster(tmp_path, size=1, flags=["--max-requests", "2", "--slow-query-ms", "3000"]) as cluster:
        table = cluster.create(COLUMNS)
        waits = [pool.submit(wait_for_changes, table) for _ in range(2)]
        eventually(lambda: is_full_of_waits(table))
        time.sleep(3)
        table.upsert([{"id": 1}])
        assert [[change["upsert"]["id"] for change in wait.result()["changes"]] for wait in waits] == [[1], [1]]
        assert "changes over" not in str(table.node.call("GET", "/v1/cluster/events"))
        eventually(lambda: metric(table.node, "lockstep_inflight_requests") == 0)
        assert not is_full_of_waits(table)


def test_a_stop_answers_a_wait_and_ends_a_stream(tmp_path):
    with ThreadPoolExecutor(1) as pool, Cluster(tmp_path, size=1, flags=["--max-requests", "2"]) as cluster, Rpc(cluster.nodes[0]) as rpc:
        table = cluster.create(COLUMNS)
        pages = rpc.stream("StreamChanges", table=table.name)
        next(pages)
        wait = pool.submit(wait_for_changes, table)
        eventually(lambda: is_full_of_waits(table))
        table.node.process.terminate()
        assert (wait.result()["changes"], refusal(next, pages).code) == ([], "unavailable")
        assert table.node.process.wait(30) == 0 and "cutting off" not in table.node.log.read_text()
