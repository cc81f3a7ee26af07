"""Reads while the cluster or the schema changes under them, history's end, and the edges of text search."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import model
from harness import ApiError, Table, eventually, text_index, vector_index
from operating import refusal
from wire import metric


def hidden_rows(table):
    return sum(replica["hidden_rows"] for replica in table.describe()["layout"])


def test_paging_goes_on_after_the_loss_of_the_node_that_served_the_last_page(own_cluster, rng):
    table = own_cluster.create({"id": "int64", "body": "string"}, indexes=[text_index()], shards=3)
    model.churn(table, rng, lambda key: {"id": key, "body": model.sentence(rng, 8)}, 400)
    request = {"text": {"query": "w0 w1"}, "limit": 40}
    whole, paged, cursor = table.rows(**{**request, "limit": 1000}), [], None
    for node in own_cluster.nodes:
        reply = table.via(node).query(**request, cursor=cursor, replica=node.name)
        paged, cursor = paged + reply["rows"], reply["cursor"]
        table.via(node).upsert({"id": rng.randrange(400), "body": "w0 w1"} for _ in range(50))
        node.kill()
        survivor = next(other for other in own_cluster.nodes if other is not node)
        reply = table.via(survivor).query(**request, cursor=cursor)
        paged, cursor = paged + reply["rows"], reply["cursor"]
        node.start()
        node.wait_ready()
    assert paged == whole[:240]


def test_history_lasts_as_long_as_promised_and_is_then_reclaimed_unasked(cluster):
    table = cluster.create({"id": "int64", "v": "string"}, history_seconds=3)
    table.upsert({"id": key, "v": "old"} for key in range(2000))
    table.flush()
    first = table.query(limit=1)
    overwritten = time.monotonic()
    table.upsert({"id": key, "v": "new"} for key in range(2000))
    table.flush()

    def expired():
        try:
            assert table.rows(limit=1, cursor=first["cursor"])[0]["v"] == "old"
        except ApiError as error:
            return error
    assert eventually(expired, 60).code == "snapshot_expired"
    assert time.monotonic() - overwritten >= 3
    eventually(lambda: hidden_rows(table) == 0, 60)
    assert refusal(table.query, snapshot=first["snapshot"]).code == "snapshot_expired"


def test_a_token_or_cursor_serves_only_its_own_table_query_and_shards(cluster):
    table, other = (cluster.create({"id": "int64"}, shards=4) for _ in range(2))
    table.upsert({"id": key} for key in range(50))
    page, narrow = table.query(), table.query(filter="id = 1")
    for call, request in [(other.query, {"snapshot": page["snapshot"]}), (other.query, {"cursor": page["cursor"]}),
                          (table.query, {"cursor": page["cursor"], "filter": "id > 3"}), (table.query, {"snapshot": narrow["snapshot"]})]:
        assert refusal(call, **request).code == "invalid_argument", request
    assert table.ids(filter="id = 1", snapshot=narrow["snapshot"]) == [1]


def test_a_name_that_is_used_again_inherits_nothing(cluster):
    table = cluster.create({"id": "int64"})
    ops = [{"upsert": {"id": 1}, "if_version": 0}]
    token = table.write(ops, request_id="once")["after"]
    table.call("PUT", "/snapshots/kept", {})
    table.via(cluster.nodes[1]).call("DELETE", "")
    assert refusal(table.write, ops, request_id="once").code == "not_found"
    cluster.create({"id": "int64"}, name=table.name)
    for node in cluster.nodes:
        assert table.via(node).ids() == []
        assert refusal(table.via(node).query, after=token).code == "invalid_argument"
        assert refusal(table.via(node).query, snapshot="kept").code == "not_found"
    table.write(ops, request_id="once")
    assert table.ids() == [1]


def test_a_dropped_column_comes_back_empty(cluster):
    table = cluster.create({"id": "int64", "v": "string"})
    table.upsert([{"id": 1, "v": "flushed"}])
    table.flush()
    table.upsert([{"id": 2, "v": "in memory"}])
    table.call("DELETE", "/columns/v")
    table.via(cluster.nodes[1]).call("POST", "/columns", {"name": "v", "type": "int64"})
    table.write([{"patch": {"id": 1}}, {"upsert": {"id": 3, "v": 3}}])
    for label, replica in cluster.layouts(table):
        assert [row["v"] for row in table.rows(replica=replica)] == [None, None, 3], label
        assert table.ids(filter="v IS NULL", replica=replica) == [1, 2], label


def test_a_cursor_is_refused_once_its_filter_names_another_column(cluster):
    table = cluster.create({"id": "int64", "s": "string"})
    table.upsert({"id": key, "s": "old"} for key in range(6))
    cursor = table.query(filter="s = 'old'", limit=2)["cursor"]
    table.call("DELETE", "/columns/s")
    table.call("POST", "/columns", {"name": "s", "type": "string"})
    assert refusal(table.query, filter="s = 'old'", limit=2, cursor=cursor).code == "invalid_argument"


def test_a_snapshot_cannot_be_older_than_after(cluster):
    table = cluster.create({"id": "int64"})
    before = table.query()["snapshot"]
    after = table.write([{"upsert": {"id": 1}}])["after"]
    assert refusal(table.query, snapshot=before, after=after).code == "invalid_argument"
    assert table.ids(snapshot=table.query()["snapshot"], after=after) == [1]


def test_a_table_with_a_lost_shard_is_not_described_or_flushed_in_part(own_cluster):
    indexes = [{"name": path, "kind": "value", "column": "meta", "path": path} for path in "abc"]
    table = own_cluster.create({"id": "int64", "meta": "json"}, shards=3, replicas=1, indexes=indexes)
    own_cluster.nodes[2].kill()
    assert refusal(table.describe).code == "unavailable"
    assert refusal(table.flush).code == "unavailable"


def test_a_table_is_embedded_again_and_its_alias_switched_with_no_failed_request(cluster):
    columns = {"id": "int64", "body": "string"}
    old, new = cluster.create({**columns, "emb": 2}, indexes=[vector_index()]), cluster.create(columns)
    old.upsert({"id": key, "body": "old", "emb": [key, 0]} for key in range(100))
    new.upsert({"id": key, "body": "new"} for key in range(100))
    cluster.nodes[0].call("PUT", "/v1/aliases/live", {"table": old.name})
    stop = threading.Event()

    def write_and_read(node):
        live, written = Table(node, "live"), []
        while not stop.is_set():
            written.append(1000 * (1 + len(written)) + int(node.name[1]))
            live.upsert([{"id": written[-1], "body": "late"}])
            assert len({row["body"] for row in live.rows(limit=100)}) == 1
        return written

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(write_and_read, node) for node in cluster.nodes]
        try:
            new.call("POST", "/columns", {"name": "emb", "type": "vector", "dimensions": 3})
            new.via(cluster.nodes[1]).write([{"patch": {"id": key, "emb": [key, 0, 1]}} for key in range(100)])
            new.via(cluster.nodes[2]).call("POST", "/indexes", vector_index())
            cluster.nodes[1].call("PUT", "/v1/aliases/live", {"table": new.name})
            assert [Table(node, "live").nearest([7, 0, 1], 1) for node in cluster.nodes] == [[(7, 0)]] * 3
            new.call("POST", "/indexes", text_index())
            assert new.via(cluster.nodes[2]).query(text={"query": "new"}, count=True)["total"] == 100
            new.call("DELETE", "/indexes/emb")
            new.call("DELETE", "/columns/emb")
        finally:
            stop.set()
        written = sorted(key for client in clients for key in client.result())
    assert sorted(old.ids(filter="id >= 1000") + new.ids(filter="id >= 1000")) == written


def test_a_json_index_infers_its_type_when_values_arrive_and_a_new_replica_keeps_it(own_cluster):
    index = {"name": "p", "kind": "value", "column": "meta", "path": "p"}
    table = own_cluster.create({"id": "int64", "meta": "json"}, indexes=[index], history_seconds=0)
    assert table.describe()["indexes"][0].get("value_type") is None
    table.upsert({"id": key, "meta": {"p": key + 0.5}} for key in range(100))
    eventually(lambda: table.describe()["indexes"][0].get("value_type") == "float64")
    table.call("POST", "/delete", {"filter": "id >= 0"})
    table.upsert({"id": key, "meta": {"p": str(key)}} for key in range(100))
    table.compact()
    joined = table.via(own_cluster.join())
    joined.call("PATCH", "", {"replicas": 4})
    eventually(lambda: joined.node.call("GET", "/v1/cluster")["moves"] == 0 and len(joined.describe()["layout"]) == 8, 60)
    joined.wait_indexed()
    assert joined.describe()["indexes"][0]["value_type"] == "float64"
    assert joined.ids(filter="meta.p = '7'", replica="n4") == [7]


@pytest.mark.parametrize(("words", "expected"), [
    ("数据库", [0]), ('"分布式"', [0]), ("検索", [1]), ("エンジン", [1]), ("데이터베이스", [2]), ("검색", [2]), ("ｒａｆｔ", [3]), ('"库数"', []),
])
def test_chinese_japanese_and_korean_are_searchable(cluster, words, expected):
    table = cluster.create({"id": "int64", "body": "string"}, indexes=[text_index()])
    bodies = ["一个分布式数据库系统", "全文検索エンジンを作る", "분산 데이터베이스 검색", "Raft共识"]
    table.upsert({"id": key, "body": body} for key, body in enumerate(bodies))
    assert table.ids(text={"query": words, "operator": "and"}) == expected


def test_weights_keywords_and_json_paths_add_up_column_by_column(cluster, rng):
    indexes = [text_index(), {**text_index("meta"), "path": "title"}, text_index("sku", "keyword"), text_index("tag", "keyword_lowercase")]
    table = cluster.create({"id": "int64", "body": "string", "meta": "json", "sku": "string", "tag": "string"}, indexes=indexes)
    visible = model.churn(table, rng, lambda key: {
        "id": key, "body": model.sentence(rng, 9), "meta": {"title": model.sentence(rng, 3)}, "sku": f"AB {key}", "tag": f"AB {key}"}, 300)
    bodies = dict(model.bm25({key: row["body"] for key, row in visible.items()}, "w1 w5"))
    titles = dict(model.bm25({key: row["meta"]["title"] for key, row in visible.items()}, "w1 w5"))
    ranking = sorted(((key, bodies.get(key, 0) + 2.5 * titles.get(key, 0)) for key in bodies | titles), key=lambda hit: (-hit[1], hit[0]))
    rows = table.rows(text={"query": "w1 w5", "columns": ["body", "meta.title"], "weights": {"meta.title": 2.5}}, limit=30)
    model.assert_top([(row["id"], row["_score"]) for row in rows], ranking, 30)
    key = min(visible)
    found = {(column, words): table.ids(text={"query": f"{words} {key}", "columns": [column]}) for column in ("sku", "tag") for words in ("AB", "ab")}
    assert found == {("sku", "AB"): [key], ("sku", "ab"): [], ("tag", "AB"): [key], ("tag", "ab"): [key]}


def test_a_page_from_one_shard_on_another_node_takes_one_round_and_is_the_same(cluster, rng):
    columns = {"id": "int64", "body": "string", "emb": 4, "pad": "string"}
    table = cluster.create(columns, indexes=[text_index(), vector_index()], shards=1, replicas=1)
    table.upsert({"id": key, "body": model.sentence(rng, 8), "emb": model.point(rng, 4), "pad": "x" * 20_000} for key in range(60))
    [replica] = table.describe()["layout"]
    here, elsewhere = sorted(cluster.nodes, key=lambda node: node.name != replica["node"])[:2]
    text, vector = {"query": "w0 w1"}, {"column": "emb", "near": model.point(rng, 4), "k": 20}
    for rounds, request in [
        (1, {"text": text, "highlight": {}, "count": True}),
        (1, {"text": text, "offset": 3}),
        (1, {"filter": "id > 5", "order_by": [{"column": "body"}], "collapse": {"column": "body"}}),
        (1, {"vector": vector, "offset": 15}),
        (3, {"vector": vector, "text": text}),
        # The search, the size of the rows, and the rows.
        (3, {"text": text, "select": ["pad"]}),
    ]:
        request, before = {"select": ["id", "body"], "limit": 10, **request}, metric(elsewhere, "lockstep_remote_reads_total")
        remote, local = table.via(elsewhere).query(**request), table.via(here).query(**request)
        assert metric(elsewhere, "lockstep_remote_reads_total") - before == rounds, request
        assert (remote["rows"], remote.get("total")) == (local["rows"], local.get("total")) and remote["rows"]


def test_reads_through_every_node_never_go_back_while_large_updates_apply(cluster):
    table, updates = cluster.create({"id": "int64", "n": "int64"}, shards=1), 25
    table.upsert({"id": key, "n": 0} for key in range(20_000))
    shown = [0]

    def read(node):
        while (least := max(shown)) < updates:
            seen = table.via(node).get(7)["n"]
            assert seen >= least
            if seen > least:
                shown.append(seen)

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, node) for node in cluster.nodes]
        try:
            for done in range(1, updates + 1):
                table.write([{"update_where": "id >= 0", "set": {"n": "n + 1"}}])
                shown.append(done)
        finally:
            shown.append(updates)
        for reader in readers:
            reader.result()
