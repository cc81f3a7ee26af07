"""Restarting nodes one by one, and builds that do not match."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import lockstep
import pytest

from harness import Cluster, eventually
from operating import filled, members, refused_start, restart, steady_writes, stop


def test_a_rolling_restart_fails_no_request_of_a_client_that_knows_every_node(own_cluster, rng):
    table, done = filled(own_cluster, rng, shards=6), threading.Event()

    def write_and_read(first_key):
        with lockstep.Client([f"http://{node.address}" for node in own_cluster.nodes]) as client:
            rows = client.table(table.name)
            for key in itertools.count(first_key):
                rows.upsert([{"id": key, "body": f"k{key}"}])
                assert [row["id"] for row in rows.query(text=f"k{key}")] == [key]
                if done.wait(0.01):
                    return key + 1 - first_key

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(write_and_read, first_key) for first_key in (10**6, 10**7)]
        try:
            for node in own_cluster.nodes:
                assert node.cli("cluster", "safe-to-stop", node.name, "--wait").returncode == 0
                stop(node)
                restart(node)
        finally:
            done.set()
        written = sum(client.result() for client in clients)
    assert table.query(count=True)["total"] == 300 + written
    assert table.verify() == "identical"


def test_a_stop_fails_no_write_through_another_node_and_leaders_spread_again(own_cluster, rng):
    table = filled(own_cluster, rng, shards=6)
    for node, through in zip(own_cluster.nodes, own_cluster.nodes[1:] + own_cluster.nodes[:1]):
        eventually(lambda node=node, through=through: members(through)[node.name]["safe_to_stop"])
        with steady_writes(table.via(through)):
            stop(node)
            status = members(through)
            assert status[node.name]["state"] == "down"
            assert not status[through.name]["safe_to_stop"]
            assert "majority" in through.cli("cluster", "safe-to-stop", through.name).stderr
            restart(node)
        table.via(through).call("POST", "/delete", {"filter": "id >= 10000"})
    eventually(lambda: [member["leaders"] for member in members(table.node).values()] == [2, 2, 2])


def test_the_command_line_shows_the_cluster_and_tells_whether_a_node_is_ready(own_cluster, rng):
    filled(own_cluster, rng, shards=3)
    first, second, third = own_cluster.nodes
    shown = first.cli("cluster", "status", "--format", "table").stdout
    assert all(word in shown for word in ["n1", "n3", "leaders", "lag", "safe_to_stop", "0 replica moves"])
    nodes = json.loads(first.cli("cluster", "status", "--format", "json").stdout)["nodes"]
    assert [(node["state"], node["replicas"]) for node in nodes] == [("up", 3)] * 3
    assert first.cli("cluster", "ready").returncode == 0

    second.kill()
    third.kill()
    assert "not ready" in second.cli("cluster", "ready").stderr
    eventually(lambda: first.cli("cluster", "ready").returncode != 0)
    assert [member["state"] for member in members(first).values()] == ["up", "down", "down"]


def test_a_peer_of_another_protocol_version_is_refused(cluster):
    with grpc.insecure_channel(cluster.nodes[0].peer_address) as channel, pytest.raises(grpc.RpcError) as caught:
        exchange = channel.stream_stream("/lockstep.peer.v1.Peer/Exchange")
        next(exchange(iter([]), metadata=[("lockstep-protocol", "99")], timeout=20))
    assert "peer protocol 1, not 99" in caught.value.details()


def test_a_newer_data_directory_is_refused_untouched(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        node = cluster.nodes[0]
    identity = node.data_dir / "identity"
    identity.write_bytes(identity.read_bytes()[:8] + (99).to_bytes(4, "little") + identity.read_bytes()[12:])

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in node.data_dir.rglob("*")}

    before = contents()
    assert "format 99" in refused_start(node)
    assert contents() == before
