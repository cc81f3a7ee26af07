"""Nodes join, leave, move and are replaced, and replicas follow."""

import contextlib
import itertools
import shutil
import time
from collections import Counter

import pytest

import model
from harness import ApiError, Cluster, Node, eventually, free_address, text_index, vector_index
from operating import SCHEMA, filled, holders, members, refusal, refused_start, restart, settle, steady_writes
from wire import metric


def test_a_cluster_grows_from_one_node_to_five_and_drains_its_first(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        first, table = cluster.nodes[0], filled(cluster, rng, shards=5, replicas=1)
        assert "last" in refusal(lambda: first.call("DELETE", "/v1/cluster/nodes/n1")).message
        table = table.via(cluster.join())
        with steady_writes(table):
            for _ in range(3):
                cluster.join()
            settle(first)
            assert sorted(map(sorted, holders(table))) == [[node.name] for node in cluster.nodes]
            table.call("PATCH", "", {"replicas": 3})
            settle(first)
            assert Counter(itertools.chain(*holders(table))) == {node.name: 3 for node in cluster.nodes}
            assert [member["catalog_voter"] for member in members(first).values()] == [True] * 5
            eventually(lambda: all(member["leaders"] for member in members(first).values()))

            first.call("DELETE", "/v1/cluster/nodes/n1")
            first.process.wait(60)
            settle(table.node)
        assert "removed" in refused_start(first)
        assert sorted(member["catalog_voter"] for member in members(table.node).values()) == [False, True, True, True]
        assert all(len(nodes) == 3 and "n1" not in nodes for nodes in holders(table))
        assert table.verify() == "identical"

        table.call("PATCH", "", {"replicas": 1})
        settle(table.node)
        eventually(lambda: sum(len(list((node.data_dir / "shards").iterdir())) for node in cluster.nodes[1:]) == 5)
        assert all(table.via(node).ids(filter="id < 10000") == list(range(300)) for node in cluster.nodes[1:])


def test_a_node_stays_when_its_replicas_have_nowhere_to_go(cluster):
    cluster.create(SCHEMA)
    assert "nowhere" in refusal(lambda: cluster.nodes[0].call("DELETE", "/v1/cluster/nodes/n2")).message
    assert refusal(lambda: cluster.nodes[0].call("DELETE", "/v1/cluster/nodes/n9")).code == "not_found"


def test_a_data_directory_has_one_process(cluster, tmp_path):
    second = Node(tmp_path, "n1")
    second.data_dir = cluster.nodes[0].data_dir
    assert "in use" in refused_start(second)


def test_a_dropped_table_leaves_no_files(own_cluster, rng):
    table = filled(own_cluster, rng)
    table.flush()
    own_cluster.node("n3").kill()
    table.call("DELETE", "")
    again = own_cluster.create(SCHEMA, name=table.name)
    assert again.ids() == []
    again.call("DELETE", "")
    restart(own_cluster.node("n3"))
    eventually(lambda: not any(own_cluster.root.glob("*/shards/*")))


def copied_bytes(cluster):
    return sum(metric(node, "lockstep_raft_snapshot_sent_bytes_total") for node in cluster.nodes)


@pytest.mark.parametrize("victims", [["n4"], ["n1", "n2", "n3"], ["n1", "n2", "n3", "n4"]], ids=["receiver", "senders", "all"])
def test_a_throttled_move_resumes_after_a_crash(tmp_path, rng, victims):
    with Cluster(tmp_path, flags=["--move-bytes-per-second", "256KiB"]) as cluster:
        table = filled(cluster, rng, rows=6000, shards=4)
        table.compact()
        expected = table.scores("w1 w5", limit=50)
        cluster.join()
        eventually(lambda: copied_bytes(cluster) > 100_000)
        assert table.node.call("GET", "/v1/cluster")["moves"] > 0
        for name in victims:
            cluster.node(name).kill()
        for name in victims:
            cluster.node(name).start()
        eventually(lambda: all(member["state"] == "up" for member in members(table.node).values()))
        settle(table.node)
        assert Counter(itertools.chain(*holders(table))) == {node.name: 3 for node in cluster.nodes}
        assert table.scores("w1 w5", limit=50, replica="n4") == expected
        eventually(lambda: len(list(tmp_path.glob("*/shards/*"))) == 12)


def test_a_move_ends_although_its_new_replica_could_not_be_opened_at_first(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        table = cluster.create({"id": "int64"}, shards=1, replicas=1)
        table.upsert({"id": key} for key in range(10))
        newcomer = cluster.join()
        settle(table.node)
        [group] = (cluster.nodes[0].data_dir / "shards").iterdir()
        (newcomer.data_dir / "shards" / group.name).write_text("in the way")
        table.call("PATCH", "", {"replicas": 2})
        eventually(lambda: holders(table) == [{"n1", "n2"}])
        assert table.verify() == "identical"


def test_a_copy_takes_as_long_as_its_rate_demands(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--move-bytes-per-second", "1MiB"]) as cluster:
        table = cluster.create(SCHEMA, shards=1, replicas=1)
        table.upsert({"id": i, "body": "x" * 4096} for i in range(1024))
        table.flush()
        cluster.join()
        start = time.monotonic()
        table.call("PATCH", "", {"replicas": 2})
        settle(table.node)
        # Of the four mebibytes, the first need not wait.
        assert time.monotonic() - start > 3


def test_a_copy_that_outlasts_the_logs_slack_is_made_once(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--move-bytes-per-second", "1MiB", "--log-slack-entries", "2"]) as cluster:
        table = cluster.create(SCHEMA, shards=1, replicas=1)
        table.upsert({"id": i, "body": "x" * 4096} for i in range(768))
        table.flush()
        cluster.join()

        def flushed_and_settled():
            table.flush()
            return table.node.call("GET", "/v1/cluster")["moves"] == 0

        with steady_writes(table):
            table.call("PATCH", "", {"replicas": 2})
            eventually(flushed_and_settled)
        assert copied_bytes(cluster) < 6 * 2**20


def test_a_node_with_no_copy_answers_as_one_with_a_copy_does(tmp_path, rng):
    with Cluster(tmp_path, size=4) as cluster:
        table = cluster.create({**SCHEMA, "emb": 4}, indexes=[text_index(), vector_index()], shards=1)
        (holding,) = holders(table)
        inside = table.via(next(node for node in cluster.nodes if node.name in holding))
        outside = table.via(next(node for node in cluster.nodes if node.name not in holding))
        model.churn(outside, rng, lambda key: {"id": key, "body": model.sentence(rng), "emb": model.point(rng, 4)}, keys=300)
        outside.compact()
        outside.call("PUT", "/snapshots/kept")
        text, vector = {"query": "w1 w5"}, {"column": "emb", "near": [0.5] * 4}
        for request in [{"filter": "id > 7"}, {"text": text}, {"vector": vector}, {"text": text, "vector": vector}, {"snapshot": "kept"}]:
            assert outside.rows(**request) == inside.rows(**request) != []
        assert outside.rows(cursor=inside.query()["cursor"]) == inside.rows(offset=10)
        assert outside.rows(consistency="local") == inside.rows()
        sums = {"metrics": ["count(*)", "sum(id)"]}
        assert outside.call("POST", "/aggregate", sums)["rows"] == inside.call("POST", "/aggregate", sums)["rows"]
        assert outside.verify() == "identical"

        cluster.node(next(replica["node"] for replica in outside.describe()["layout"] if replica["leader"])).kill()
        outside.upsert([{"id": 5000}])
        assert outside.get(5000)


def test_a_removed_node_that_was_down_learns_of_it_and_its_name_can_be_used_again(tmp_path, rng):
    with Cluster(tmp_path, size=4) as cluster:
        table, gone = filled(cluster, rng, shards=4), cluster.node("n4")
        gone.kill()
        assert table.node.cli("cluster", "remove", "n4", "--wait").returncode == 0
        assert holders(table) == [{"n1", "n2", "n3"}] * 4
        assert "removed" in refused_start(gone)
        shutil.rmtree(gone.data_dir)
        assert "--join" in refused_start(gone)
        restart(gone, ["--join", table.node.peer_address])
        settle(table.node)
        assert members(table.node)["n4"]["replicas"] == 3


def test_replicas_spread_over_zones(tmp_path, rng):
    cluster = Cluster(tmp_path, size=2, flags=["--zone", "a"])
    with cluster:
        table = filled(cluster, rng, shards=4, replicas=2)
        cluster.flags = ["--zone", "b"]
        cluster.join()
        settle(table.node)
        assert all(len(nodes) == 2 and "n3" in nodes for nodes in holders(table))
        assert all("n3" in nodes for nodes in holders(filled(cluster, rng, shards=4, replicas=2)))


def test_a_wiped_node_needs_replace(own_cluster, rng):
    table, wiped = filled(own_cluster, rng), own_cluster.node("n3")
    wiped.kill()
    shutil.rmtree(wiped.data_dir)
    assert "--replace" in refused_start(wiped)
    restart(wiped, [*wiped.flags, "--replace"])
    settle(table.node)
    assert holders(table) == [{"n1", "n2", "n3"}] * 2
    own_cluster.node("n2").kill()
    assert eventually(lambda: table.ids(replica="n3")) == list(range(300))


def test_a_node_comes_back_at_a_new_address(own_cluster, rng):
    table, moved = filled(own_cluster, rng), own_cluster.node("n3")
    moved.kill()
    table.delete(range(100))
    moved.peer_address = free_address()
    restart(moved)
    eventually(lambda: members(table.node)["n3"]["peer_address"] == moved.peer_address)
    own_cluster.node("n2").kill()
    assert eventually(lambda: table.ids(replica="n3")) == list(range(100, 300))


def test_a_node_of_another_cluster_is_refused(cluster, tmp_path):
    with Cluster(tmp_path, size=1) as other:
        stranger = other.nodes[0]
    stranger.flags = ["--join", cluster.nodes[0].peer_address]
    assert "cluster" in refused_start(stranger)
    assert list(members(cluster.nodes[0])) == ["n1", "n2", "n3"]


def test_a_replica_that_was_deleted_cannot_elect_a_stale_leader(tmp_path):
    """A holds an old membership {A, B, C}. C's replica is deleted and then placed again, empty, while B is down."""
    def nodes_of(table):
        return sorted(holders(table)[0])

    def values(table):
        return [(row["id"], row["v"]) for row in table.rows()]

    with Cluster(tmp_path, size=5) as cluster:
        table = cluster.create({"id": "int64", "v": "string"}, shards=1, replicas=3)
        table.upsert([{"id": 1, "v": "old"}])
        time.sleep(1)
        first = nodes_of(table)
        table = table.via(next(node for node in cluster.nodes if node.name not in first))
        stale = cluster.node(first[0])
        stale.kill()
        time.sleep(3)
        eventually(lambda: table.call("PATCH", "", {"replicas": 1}) is not None)
        eventually(lambda: len(nodes_of(table)) == 1)
        settle(table.node)
        time.sleep(4)
        only = cluster.node(nodes_of(table)[0])
        acknowledged = [(1, "new"), (2, "new")]
        table.upsert({"id": key, "v": v} for key, v in acknowledged)

        only.kill()
        time.sleep(3)
        with contextlib.suppress(ApiError):
            table.call("PATCH", "", {"replicas": 5})
        time.sleep(2)
        stale.start()
        time.sleep(8)
        with pytest.raises(ApiError, match="unavailable"):
            print("read without the only copy:", values(table))

        only.start()
        for node in cluster.nodes:
            assert eventually(lambda node=node: values(table.via(node)), 60) == acknowledged, node.name
        settle(table.node)
        eventually(lambda: table.verify() == "identical", 60)
