"""The change feed's pages, waits and named feeds. `test_live_tables.py` has its main promises."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ApiError, eventually
from test_monitoring import ALERTS, promtool

COLUMNS = {"id": "int64", "body": "string"}


def changes(table, since=None, **request):
    return table.call("POST", "/changes", {**request, **({"since": since} if since else {})})


def apply(copy, page):
    for change in page["changes"]:
        if "upsert" in change:
            copy[change["upsert"]["id"]] = change["upsert"]
        else:
            copy.pop(change["delete"]["id"], None)
    return page["next"]


def follow(table, copy, since=None, **request):
    while True:
        page = changes(table, since, **request)
        since = apply(copy, page)
        if not page["more"]:
            return since


def visible(table, **request):
    return {row["id"]: row for row in table.rows(limit=10_000, **request)}


def refusal(call, *arguments, **request):
    with pytest.raises(ApiError) as raised:
        call(*arguments, **request)
    return raised.value.code


def lag(node, table, unit):
    series = rf'^lockstep_feed_lag_{unit}{{table="{table.name}",feed="mirror"}} (.*)'
    found = re.search(series, node.send("GET", "/metrics")[1].decode(), re.MULTILINE)
    return found and float(found[1])


def test_small_pages_under_writes_and_a_split_end_at_a_snapshot(cluster, rng):
    table, copy, since = cluster.create(COLUMNS, shards=3), {}, None
    table.upsert({"id": key, "body": "first"} for key in range(200))
    for step in range(12):
        page = changes(table.via(rng.choice(cluster.nodes)), since, limit=7)
        since = apply(copy, page)
        assert page["more"] and len(page["changes"]) == 7
        table.write([{"delete": {"id": rng.randrange(200)}}, {"upsert": {"id": rng.randrange(200), "body": str(step)}}])
    assert refusal(table.rows, snapshot=since) == "invalid_argument"
    table.call("PUT", "/feeds/mirror", {"since": since})
    table.call("PATCH", "", {"shards": 5})
    eventually(lambda: table.describe()["shards"] == 5, 60)
    table.delete(range(0, 200, 9))
    table.compact()
    for token in [since, table.call("GET", "/feeds/mirror")["since"]]:
        mine = dict(copy)
        token = follow(table, mine, token, limit=25)
        assert mine == visible(table, snapshot=token) == visible(table, after=token)


def test_a_delete_has_its_key_and_version_and_nothing_else(cluster):
    table = cluster.create({"body": "string", "id": "string", "at": "timestamp", "emb": 2}, key=["id", "at"], shards=1)
    table.upsert([{"id": "a\0b", "at": "2020-01-02T03:04:05Z", "body": "text", "emb": [1, 2]}])
    first = changes(table)
    assert first["changes"] == [{"upsert": row} for row in table.rows(select=["body", "id", "at", "emb"])]
    key = {name: first["changes"][0]["upsert"][name] for name in ["id", "at"]}
    [result] = table.write([{"delete": key}])["results"]
    assert changes(table, first["next"])["changes"] == [{"delete": {**key, "_version": result["version"]}}]


def test_a_busy_shard_holds_no_other_back_and_may_fill_a_page(cluster):
    table = cluster.create({"tenant": "int64", "id": "int64"}, key=["tenant", "id"], shard_by=["tenant"], shards=4)
    since = changes(table)["next"]
    table.upsert({"tenant": 0, "id": key} for key in range(300))
    page = changes(table, since, limit=300)
    assert (len(page["changes"]), page["more"]) == (300, False)

    table.upsert({"tenant": tenant, "id": -1} for tenant in range(1, 20))
    tenants = set()
    for _ in range(30):
        page = changes(table, since, limit=1)
        since = page["next"]
        tenants.add(page["changes"][0]["upsert"]["tenant"])
    assert len(tenants) > 5


def test_a_page_is_bounded_in_bytes(cluster):
    table, copy = cluster.create(COLUMNS, shards=4), {}
    table.upsert({"id": key, "body": "x" * (3 << 20)} for key in range(4))
    page = changes(table)
    assert page["more"] and 1 <= len(page["changes"]) <= 2
    follow(table, copy, apply(copy, page))
    assert sorted(copy) == [0, 1, 2, 3]


def test_bad_requests_are_refused(cluster):
    table, other = cluster.create(COLUMNS), cluster.create(COLUMNS)
    of_one_shard = table.query(filter="id = 1")["snapshot"]
    for request in [{"limit": 0}, {"limit": 100_001}, {"wait_seconds": 301}, {"since": "f1.mangled"}, {"since": of_one_shard},
                    {"since": changes(other)["next"]}]:
        assert refusal(changes, table, **request) == "invalid_argument", request
    assert refusal(changes, table, "no-such-snapshot") == "not_found"
    assert refusal(table.call, "PUT", "/feeds/mirror", {"since": of_one_shard}) == "invalid_argument"
    assert refusal(table.call, "PUT", "/feeds/a.b", {}) == "invalid_argument"
    assert refusal(table.call, "GET", "/feeds/mirror") == refusal(table.call, "DELETE", "/feeds/mirror") == "not_found"


def test_only_a_change_ends_a_wait_and_a_drop_fails_it(cluster):
    table = cluster.create(COLUMNS, shards=2, replicas=1, history_seconds=0)
    holders = {replica["node"] for replica in table.describe()["layout"]}
    elsewhere = table.via(next(node for node in cluster.nodes if node.name not in holders))
    table.upsert([{"id": 1}])
    since, started = follow(table, {}), time.monotonic()
    assert changes(elsewhere, since, wait_seconds=0.3)["changes"] == [] and time.monotonic() - started >= 0.3

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(changes, elsewhere, since, wait_seconds=50)
        time.sleep(0.3)
        table.compact()
        table.call("PUT", "/feeds/other", {})
        assert table.statuses([{"delete": {"id": 7}}]) == ["not_found"]
        time.sleep(0.3)
        assert not waiting.done()
        table.upsert([{"id": 2, "body": "news"}])
        page = waiting.result(20)
        assert [change["upsert"]["id"] for change in page["changes"]] == [2]

        waiting = pool.submit(changes, elsewhere, page["next"], wait_seconds=50)
        time.sleep(0.3)
        table.call("DELETE", "")
        assert refusal(waiting.result, 20) == "not_found"


def test_a_wait_outlasts_a_split_and_the_loss_of_a_leader(own_cluster):
    table = own_cluster.create(COLUMNS, shards=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(changes, table, changes(table)["next"], wait_seconds=55)
        table.call("PATCH", "", {"shards": 3})
        eventually(lambda: table.describe()["shards"] == 3)
        own_cluster.nodes[1].kill()
        assert not waiting.done()
        eventually(lambda: table.via(own_cluster.nodes[2]).write([{"upsert": {"id": 1}}], request_id="once"))
        assert [change["upsert"]["id"] for change in waiting.result(20)["changes"]] == [1]


def test_an_expired_place_moves_a_feed_in_no_shard(cluster):
    table = cluster.create(COLUMNS, shards=4, history_seconds=0)
    table.upsert({"id": key} for key in range(20))
    old = follow(table, {})
    table.delete([3])
    table.compact()
    feed = table.call("PUT", "/feeds/mirror", {})
    assert refusal(changes, table, old) == refusal(table.call, "PUT", "/feeds/mirror", {"since": old}) == "snapshot_expired"
    assert table.call("GET", "/feeds")["feeds"] == [feed] and feed["lag_entries"] == 0


def test_a_feed_goes_with_a_rename_and_not_with_a_clone(cluster):
    table = cluster.create(COLUMNS)
    since = table.call("PUT", "/feeds/mirror", {})["since"]
    table.upsert([{"id": 1, "body": "old"}])
    table.call("POST", "/clone", {"table": "feeds-clone"})
    table.call("POST", "/rename", {"table": "feeds-renamed"})
    table.name = "feeds-clone"
    assert table.call("GET", "/feeds")["feeds"] == [] and refusal(changes, table, since) == "invalid_argument"
    assert len(changes(table)["changes"]) == 1
    table.name = "feeds-renamed"
    assert table.call("GET", "/feeds/mirror")["since"] == since and len(changes(table, since)["changes"]) == 1


def test_a_feeds_lag_is_a_metric_until_it_catches_up_or_goes(cluster):
    table, node = cluster.create(COLUMNS, shards=1), cluster.nodes[1]
    since = table.call("PUT", "/feeds/mirror", {})["since"]
    for let_go in [lambda: table.call("PUT", "/feeds/mirror", {"since": follow(table, {}, since)}),
                   lambda: table.call("DELETE", "/feeds/mirror")]:
        table.upsert([{"id": 1}])
        assert table.call("GET", "/feeds/mirror")["lag_entries"] > 0
        eventually(lambda: lag(node, table, "entries") and lag(node, table, "seconds"))
        let_go()
        eventually(lambda: lag(node, table, "entries") == lag(node, table, "seconds") == 0)


def test_a_forgotten_feed_raises_one_alert(tmp_path):
    series = {'{instance="n1", table="t", feed="forgotten"}': "0+60x120", '{instance="n2", table="t", feed="forgotten"}': "0+59x120",
              '{instance="n1", table="t", feed="keeps-up"}': "5x120"}
    firing = {"exp_labels": {"severity": "warning", "table": "t", "feed": "forgotten"},
              "exp_annotations": {"summary": "Feed forgotten of table t is 1h 30m 0s behind, and keeps all history since."}}
    checks = [{"eval_time": at, "alertname": "LockstepFeedBehind", "exp_alerts": alerts} for at, alerts in [("70m", []), ("90m", [firing])]]
    inputs = [{"series": f"lockstep_feed_lag_seconds{labels}", "values": values} for labels, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", tmp_path / "case.yml")
