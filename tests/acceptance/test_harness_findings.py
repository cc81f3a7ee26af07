"""Quick tests of what the fault harness and the simulation once found."""

import contextlib
import http.client
import json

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


@pytest.mark.parametrize("change", ["drop", "switch"])
def test_a_change_that_was_cut_off_is_not_called_done_while_its_shard_has_yet_to_hear(tmp_path, change):
    with Cluster(tmp_path) as cluster:
        tables = {}
        while len(tables) < 3:
            table = cluster.create({"id": "int64"}, shards=1, replicas=1)
            tables[holders(table)[0].pop()] = table
        leader = cluster.node(events(cluster.nodes[0], "election", "the catalog")[0]["node"])
        frozen = next(node for node in cluster.nodes if node is not leader)
        old, new = tables[frozen.name], tables[leader.name]
        leader.call("PUT", "/v1/aliases/live", {"table": old.name})
        request = ("DELETE", f"/v1/tables/{old.name}", {}) if change == "drop" else ("PUT", "/v1/aliases/live", {"table": new.name})
        gave_up = leader.log.read_text().count("peer is down")
        frozen.pause()
        with contextlib.closing(http.client.HTTPConnection(leader.address)) as connection:
            connection.request(*request[:2], json.dumps(request[2]), {"Lockstep-Timeout-Ms": "300"})
            connection.getresponse().read()
        with contextlib.suppress(ApiError):
            leader.call(*request)
        # The shard cannot have heard, so the repeat may end only once its node is taken for dead.
        assert leader.log.read_text().count("peer is down") > gave_up
