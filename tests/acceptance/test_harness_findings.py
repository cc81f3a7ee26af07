"""Quick tests of what the fault harness and the simulation once found."""

import pytest

from harness import ApiError, Cluster, Node, eventually, free_address
from operating import events, holders, members, restart


def test_a_node_that_has_not_seen_the_catalog_does_not_call_a_table_unknown(own_cluster):
    late = own_cluster.nodes[2]
    late.kill()
    unseen = eventually(lambda: own_cluster.create({"id": "int64"}, name="unseen"))
    own_cluster.kill()
    late.start()
    eventually(lambda: late.send("GET", "/healthz")[0] == 200)
    with pytest.raises(ApiError) as refusal:
        unseen.via(late).query(consistency="local")
    assert refusal.value.code == "unavailable"


def test_a_node_that_stops_before_its_first_catalog_arrives_reports_no_damage(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        first, late = cluster.nodes[0], Node(tmp_path, "n2")
        cluster.nodes.append(late)
        # Nothing listens where it says it does, so it is admitted and then hears nothing.
        late.flags = ["--join", first.peer_address, "--peer-advertise", free_address()]
        late.start()
        eventually(lambda: "joined a cluster" in late.log.read_text())
        eventually(lambda: late.send("GET", "/healthz")[0] == 200)
        restart(late, ["--join", first.peer_address])
        assert "ERROR" not in late.log.read_text()


def test_a_node_catches_up_although_every_member_it_knew_has_left(tmp_path):
    with Cluster(tmp_path, flags=["--log-slack-entries", "1"]) as cluster:
        *leaving, away = cluster.nodes
        away.kill()
        newcomer, _ = cluster.join(), cluster.join()
        for node in leaving:
            eventually(lambda node=node: newcomer.call("DELETE", f"/v1/cluster/nodes/{node.name}") or True)
            node.process.wait(60)
        restart(away)
        assert sorted(members(away)) == ["n3", "n4", "n5"]


@pytest.mark.parametrize(("change", "remedy"), [("drop", "resume"), ("switch", "kill"), ("drop", "remove")])
def test_a_name_gets_no_new_table_while_a_silent_node_could_serve_the_old_one(tmp_path, change, remedy):
    with Cluster(tmp_path) as cluster:
        tables = {}
        while len(tables) < 3:
            table = cluster.create({"id": "int64"}, shards=1, replicas=1)
            tables[holders(table)[0].pop()] = table
        leader = cluster.node(events(cluster.nodes[0], "election", "the catalog")[0]["node"])
        silent = next(node for node in cluster.nodes if node is not leader)
        old, new = tables[silent.name], tables[leader.name]
        leader.call("PUT", "/v1/aliases/live", {"table": old.name})
        silent.pause()
        eventually(lambda: members(leader)[silent.name]["state"] == "down")

        definition = {"columns": [{"name": "id", "type": "int64"}], "key": ["id"], "replicas": 1}
        switch = ("PUT", "/v1/aliases/live", {"table": new.name})
        requests = [("DELETE", f"/v1/tables/{old.name}"), ("PUT", f"/v1/tables/{old.name}", definition), switch]
        requests = requests if change == "drop" else [switch]
        for request in requests * 2:
            with pytest.raises(ApiError, match=f"do not answer: {silent.name};") as refusal:
                leader.call(*request)
            assert refusal.value.code == "unavailable"
        leader.call("PUT", "/v1/tables/unrelated", definition)

        if remedy == "remove":
            leader.call("DELETE", f"/v1/cluster/nodes/{silent.name}")
        else:
            getattr(silent, remedy)()
        for request in requests[-2:]:
            eventually(lambda request=request: leader.call(*request) is not None)


def test_a_lost_table_is_dropped_at_once_if_its_node_is_stopped_and_is_not_served_when_that_starts_alone(tmp_path):
    with Cluster(tmp_path) as cluster:
        table = cluster.create({"id": "int64"}, shards=1, replicas=1)
        holder = cluster.node(holders(table)[0].pop())
        other = next(node for node in cluster.nodes if node is not holder)
        holder.kill()
        eventually(lambda: members(other)[holder.name]["state"] == "down")
        other.call("DELETE", f"/v1/tables/{table.name}")
        cluster.kill()
        holder.start()
        eventually(lambda: holder.send("GET", "/healthz")[0] == 200)
        with pytest.raises(ApiError) as refusal:
            table.via(holder).upsert([{"id": 1}])
        assert refusal.value.code == "unavailable"
