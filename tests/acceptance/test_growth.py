"""Tables gain replicas as a cluster grows, and its status names those that are still at risk."""

import json

import lockstep

from harness import Cluster, Table, eventually
from operating import holders, members, refusal, settle

ID = {"id": "int64"}


def copies(table):
    return {table.describe()["replicas"], *map(len, holders(table))}


def warned_of(node):
    return sorted(warning["table"] for warning in node.call("GET", "/v1/cluster")["warnings"])


def test_growing_from_one_node_to_three_survives_the_loss_of_one(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        follows, stated = cluster.create(ID, shards=3), cluster.create(ID, replicas=1)
        follows.upsert({"id": key} for key in range(100))
        assert warned_of(follows.node) == []
        cluster.join()
        cluster.join()
        eventually(lambda: len(follows.describe()["layout"]) == 9, 60)
        settle(follows.node)
        assert warned_of(follows.node) == [stated.name]
        cluster.nodes[1].kill()
        assert eventually(follows.ids) == list(range(100))


def test_unstated_replicas_grow_to_three_through_a_restore_and_never_shrink(tmp_path):
    with Cluster(tmp_path / "cluster", size=1, flags=["--backup-url", (tmp_path / "store").as_uri()]) as cluster:
        node, follows, patched = cluster.nodes[0], cluster.create(ID, shards=1), cluster.create(ID, shards=1)
        patched.call("PATCH", "", {"replicas": 1})
        follows.call("PATCH", "", {"history_seconds": 5})
        for table in (follows, patched):
            backup = table.call("POST", "/backups", {})["backup"]
            node.call("POST", f"/v1/backups/{backup}/restore", {"table": f"{table.name}-restored"})
        for expected in (2, 3, 3):
            cluster.join()
            for suffix in ("", "-restored"):
                eventually(lambda suffix=suffix, expected=expected: copies(Table(node, follows.name + suffix)) == {expected}, 60)
                settle(node)
                assert copies(Table(node, patched.name + suffix)) == {1}
        assert node.cli("cluster", "remove", "n4", "--wait").returncode == 0
        assert follows.name in refusal(node.call, "DELETE", "/v1/cluster/nodes/n3").message
        assert copies(follows) == {3}


def test_status_and_safe_to_stop_name_the_tables_at_risk(own_cluster):
    node = own_cluster.nodes[0]
    lone, pair, safe = (own_cluster.create(ID, name, shards=3, replicas=number) for number, name in enumerate(["lone", "pair", "sound"], 1))
    eventually(lambda: [member["needed_by"] for member in members(node).values()] == [[lone.name, pair.name]] * 3)
    status = node.call("GET", "/v1/cluster")
    assert warned_of(node) == [lone.name, pair.name]
    assert [status["feature_level"], *(member["feature_level"] for member in status["nodes"])] == [2] * 4
    assert json.loads(node.cli("cluster", "status", "--format", "json").stdout)["warnings"] == status["warnings"]
    with lockstep.Client(f"http://{node.address}") as client:
        assert (client.cluster()["warnings"], client.cluster()["feature_level"]) == (status["warnings"], 2)

    shown, refused = node.cli("cluster", "status", "--format", "table"), node.cli("cluster", "safe-to-stop", "n2")
    assert "feature level 2" in shown.stdout and (shown.returncode, refused.returncode) == (0, 1)
    for said in (shown.stderr, refused.stderr):
        assert [f'"{table.name}"' in said for table in (lone, pair, safe)] == [True, True, False], said

    lone.call("DELETE", "")
    pair.call("PATCH", "", {"replicas": 3})
    settle(node)
    assert node.cli("cluster", "safe-to-stop", "n2", "--wait").returncode == 0
    assert warned_of(node) == []
