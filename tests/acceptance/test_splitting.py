"""Splits and clones beside everything else: nodes that are down or crash, moves, backups, training, scans and recovery."""

import json
import shutil
import subprocess
import time
from collections import Counter

import lockstep

import model
from harness import BINARY, Cluster, Table, eventually, vector_index
from operating import SCHEMA, filled, holders, refusal, restart, settle, steady_writes


def split(table, shards):
    table.call("PATCH", "", {"shards": shards})
    finish(table, shards)


def finish(table, shards):
    eventually(lambda: table.describe()["shards"] == shards, 60)
    settle(table.node)


def answers(table, **request):
    return table.rows(limit=10_000, filter="id < 10000", **request), table.scores("w1 w9", limit=30, **request)


def stored_bytes(node):
    return sum({status.st_ino: status.st_size for status in (path.stat() for path in node.data_dir.glob("shards/*/*"))}.values())


def test_a_replica_that_was_down_for_the_whole_split_catches_up(own_cluster, rng):
    table, absent = filled(own_cluster, rng, rows=2000, shards=1), own_cluster.nodes[2]
    before = answers(table)
    absent.kill()
    eventually(lambda: table.call("PATCH", "", {"shards": 6}) is not None)
    finish(table, 6)
    assert answers(table) == before
    restart(absent)
    assert eventually(lambda: answers(table, replica=absent.name)) == before
    assert table.verify() == "identical"
    eventually(lambda: all(len(list(node.data_dir.glob("shards/*"))) == 6 for node in own_cluster.nodes))


def test_a_split_resumes_after_every_node_is_killed(own_cluster, rng):
    table = filled(own_cluster, rng, rows=2000, shards=1)
    before = answers(table)
    table.call("PATCH", "", {"shards": 24})
    for _ in range(3):
        time.sleep(rng.uniform(0.05, 0.4))
        own_cluster.kill()
        own_cluster.start()
    finish(table, 24)
    assert answers(table) == before and table.verify() == "identical"


def test_children_spread_over_nodes_that_join_during_the_split(own_cluster, rng):
    table = filled(own_cluster, rng, rows=2000, shards=1)
    with steady_writes(table):
        table.call("PATCH", "", {"shards": 10})
        own_cluster.join()
        table.call("POST", "/columns", {"name": "extra", "type": "int64"})
        own_cluster.join()
        finish(table, 10)
    assert set(Counter(node for nodes in holders(table) for node in nodes).values()) == {6}
    assert table.verify() == "identical"


def test_shards_split_by_size_and_one_large_tenant_stays_whole(cluster):
    table = cluster.create({"tenant": "int64", "id": "int64", "body": "string"}, key=["tenant", "id"], shard_by=["tenant"], shards=1,
                           max_shard_bytes=400_000)
    table.upsert({"tenant": 0 if key < 1000 else key, "id": key, "body": "x" * 1000} for key in range(2000))

    def rows_by_shard():
        return sorted({replica["shard"]: replica["rows"] for replica in table.describe()["layout"]}.values())

    eventually(lambda: (rows := rows_by_shard())[-1] == 1000 and rows[-2] < 400, 60)
    settle(table.node)
    count = table.describe()["shards"]
    time.sleep(3)
    assert count == table.describe()["shards"] < 16
    assert table.ids(order_by=[{"column": "id"}]) == list(range(2000))


def test_a_request_id_from_before_two_splits_is_recalled_whole(cluster):
    table = cluster.create({"id": "int64", "n": "int64"}, shards=2)
    table.upsert({"id": key, "n": 0} for key in range(50))
    ops = [{"update_where": "id < 40", "set": {"n": "n + 1"}}, *({"update": {"id": key}, "set": {"n": "n + 1"}} for key in range(30, 60))]
    first = table.write(ops, request_id="once")["results"]
    rows = table.rows(limit=100)
    for shards in (3, 12):
        split(table, shards)
        again = table.via(cluster.nodes[1]).write(ops, request_id="once")
        assert again["results"] == first
        assert table.rows(limit=100, after=again["after"], consistency="local") == rows
        assert "other ops" in refusal(table.write, ops[:-1], request_id="once").message


def test_a_repeat_of_a_batch_that_a_split_has_divided_gets_its_first_results(cluster):
    table = cluster.create({"id": "int64"}, shards=1)
    ops = [{"upsert": {"id": key}, "if_version": 0} for key in range(20)]
    first = table.write(ops, all_or_nothing=True, request_id="once")["results"]
    split(table, 3)
    assert table.write(ops, all_or_nothing=True, request_id="once")["results"] == first
    refused = refusal(table.write, ops, all_or_nothing=True, request_id="new")
    assert (refused.code, refused.outcome) == ("invalid_argument", "not_applied")


def test_a_named_snapshot_and_a_running_scan_outlive_a_split_without_history(cluster):
    table = cluster.create(SCHEMA, shards=1, history_seconds=0)
    table.upsert({"id": key, "body": "x" * 2000} for key in range(12_000))
    table.call("PUT", "/snapshots/kept", {})
    table.delete(range(100))
    with lockstep.Client(f"http://{table.node.address}") as client:
        chunks = client.table(table.name).scan()
        seen = list(next(chunks).to_numpy("id"))
        assert len(seen) < 6000
        split(table, 3)
        table.delete(range(5000, 12_000))
        table.compact()
        seen += [key for chunk in chunks for key in chunk.to_numpy("id")]
    assert seen == list(range(100, 12_000))
    assert table.query(snapshot="kept", count=True, limit=0)["total"] == 12_000


def test_children_keep_the_codebook_and_give_back_the_disk(own_cluster, rng):
    table, node = own_cluster.create({"id": "int64", "emb": 16}, indexes=[vector_index()], shards=1), own_cluster.nodes[0]
    vectors = [[rng.gauss(0, 1) for _ in range(16)] for _ in range(6000)]
    table.upsert({"id": key, "emb": vector} for key, vector in enumerate(vectors))
    table.wait_indexed()
    table.compact()
    codebook, exact, size = table.describe()["indexes"][0]["codebook"], table.nearest(vectors[7], exact=True), stored_bytes(node)
    search = {"vector": {"near": vectors[7], "k": 20}, "limit": 5}
    cursor = table.query(**search)["cursor"]

    table.call("POST", "/clone", {"table": "branch"})
    branch = Table(node, "branch")
    assert stored_bytes(node) < 1.02 * size
    assert branch.nearest(vectors[7]) == table.nearest(vectors[7])
    branch.wait_indexed()
    assert branch.describe()["indexes"][0]["codebook"] == codebook
    branch.call("DELETE", "")

    split(table, 4)
    table.wait_indexed()
    assert table.describe()["indexes"][0]["codebook"] == codebook
    assert table.nearest(vectors[7], exact=True) == exact and table.nearest(vectors[7])[0] == exact[0]
    assert refusal(table.query, **search, cursor=cursor).code == "snapshot_expired"
    eventually(lambda: not any(replica["hidden_rows"] for replica in table.describe()["layout"]))


def test_backups_made_during_and_after_a_split_restore_whole(tmp_path, rng):
    with Cluster(tmp_path, flags=["--backup-url", (tmp_path / "store").as_uri()]) as cluster:
        table, made = filled(cluster, rng, rows=1000, auto_compact=False), []
        before = answers(table)
        table.call("PATCH", "", {"shards": 9})
        while len(made) < 3 or table.node.call("GET", "/v1/cluster")["moves"]:
            made.append(table.call("POST", "/backups", {})["backup"])
        for number, backup in enumerate({*made[:3], made[-1]}):
            table.node.call("POST", f"/v1/backups/{backup}/restore", {"table": f"copy{number}"})
            copy = Table(table.node, f"copy{number}")
            assert answers(copy) == before
            copy.upsert({"id": key, "body": "again"} for key in range(1000))
            assert copy.query(count=True)["total"] == 1000


def test_a_split_that_was_cut_off_is_ended_by_recovery(own_cluster, rng):
    table, survivor = filled(own_cluster, rng, rows=3000, shards=1), own_cluster.nodes[0]
    before = answers(table)
    table.call("PATCH", "", {"shards": 4})
    deadline = time.monotonic() + 30
    while b"splitting" not in (survivor.data_dir / "catalog").read_bytes():
        assert time.monotonic() < deadline
    own_cluster.kill()
    # As if no child had been made yet. None has taken a write, so that loses nothing.
    for child in sorted(survivor.data_dir.glob("shards/*"), key=lambda path: int(path.name))[1:]:
        shutil.rmtree(child)
    done = subprocess.run([BINARY, "recover", "--data-dir", survivor.data_dir, "--yes"], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "ALL ROWS" not in done.stdout, done.stdout + done.stderr
    restart(survivor)
    assert table.describe()["shards"] == 4 and answers(table) == before
    table.upsert({"id": key, "body": "again"} for key in range(3000))
    assert table.query(count=True)["total"] == 3000


def test_a_clone_under_writes_is_the_same_on_every_replica_and_on_one_that_was_down(own_cluster, rng):
    table, absent = filled(own_cluster, rng), own_cluster.nodes[2]
    absent.kill()
    eventually(lambda: table.write([{"upsert": {"id": key, "body": model.sentence(rng)}} for key in range(20)]))
    with steady_writes(table):
        clones = [Table(table.node, f"clone{number}") for number in range(3)]
        for clone in clones:
            acknowledged = table.query(count=True)["total"]
            table.call("POST", "/clone", {"table": clone.name})
            assert acknowledged <= clone.query(count=True)["total"] <= table.query(count=True)["total"]
    restart(absent)
    for clone in clones:
        assert eventually(lambda clone=clone: clone.verify() == "identical")
    assert refusal(table.call, "POST", "/clone", {"table": "clone0"}).code == "already_exists"


def test_a_renamed_table_keeps_its_aliases_and_tokens_and_frees_its_name(cluster, rng):
    table = filled(cluster, rng, name="old")
    table.node.call("PUT", "/v1/aliases/current", {"table": "old"})
    page = table.query(limit=5)
    table.call("POST", "/rename", {"table": "new"})
    for node in cluster.nodes:
        assert refusal(table.via(node).query).code == "not_found"
        assert Table(node, "new").rows(limit=5, snapshot=page["snapshot"]) == Table(node, "current").rows(limit=5) == page["rows"]
    assert cluster.create(SCHEMA, name="old").ids() == []
    assert refusal(table.call, "POST", "/rename", {"table": "current"}).code == "already_exists"
    assert "alias" in refusal(Table(table.node, "current").call, "POST", "/rename", {"table": "other"}).message


def test_placement_evens_out_bytes(tmp_path):
    with Cluster(tmp_path, size=2) as cluster:
        tables = [cluster.create(SCHEMA, shards=1, replicas=1) for _ in range(4)]
        crowded = holders(tables[0])
        large = [table for table in tables if holders(table) == crowded]
        assert len(large) == 2
        for table in large:
            table.upsert({"id": key, "body": json.dumps([key] * 300)} for key in range(1000))
        eventually(lambda: holders(large[0]) != holders(large[1]))
        settle(cluster.nodes[0])
        assert set(Counter(node for table in tables for node in holders(table)[0]).values()) == {2}
