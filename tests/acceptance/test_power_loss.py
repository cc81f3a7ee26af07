"""A node's real system calls are recorded, and a node is started on what a power loss would leave at each sync.

Each test tries a sample of the points, drawn from LOCKSTEP_SEED; with LOCKSTEP_EVERY_POINT=1 it tries them all.
"""

import os
import shutil

from disks import Recording
from harness import Cluster, Table, eventually, text_index

TABLE = {"columns": [{"name": "id", "type": "int64"}, {"name": "body", "type": "string"}],
         "key": ["id"], "shards": 1, "indexes": [text_index()]}


def upserts(ids, body):
    return {"ops": [{"upsert": {"id": i, "body": body}} for i in ids]}


# Each request, and the rows of each table once it is acknowledged.
STEPS = [
    ("PUT", "a", TABLE, {"a": {}}),
    ("POST", "a/write", upserts([1, 2, 3], "x"), {"a": {1: "x", 2: "x", 3: "x"}}),
    ("POST", "a/flush", {}, {"a": {1: "x", 2: "x", 3: "x"}}),
    ("POST", "a/write", upserts([3, 4], "y"), {"a": {1: "x", 2: "x", 3: "y", 4: "y"}}),
    ("POST", "a/write", {"ops": [{"delete": {"id": 1}}]}, {"a": {2: "x", 3: "y", 4: "y"}}),
    ("POST", "a/compact", {}, {"a": {2: "x", 3: "y", 4: "y"}}),
    ("DELETE", "a", None, {}),
    ("PUT", "a", TABLE, {"a": {}}),
    ("POST", "a/write", upserts([5], "z"), {"a": {5: "z"}}),
]


def contents(node, **options):
    names = [table["name"] for table in node.call("GET", "/v1/tables")["tables"]]
    return {name: {row["id"]: row["body"] for row in Table(node, name).rows(limit=100, **options)} for name in names}


def record(cluster, node):
    """Moves the node to a directory of its own, in which it is recorded when it next starts."""
    root = cluster.root / "recorded"
    root.mkdir()
    node.data_dir = node.data_dir.rename(root / "data") if node.data_dir.exists() else root / "data"
    recording = Recording(root, cluster.root / "trace")
    node.launcher = recording.launcher
    return recording


def end(recording, node):
    node.kill()
    node.launcher = []
    eventually(lambda: f"{node.process.pid} +++ killed" in " ".join(recording.trace.read_text()[-10_000:].split()))


def power_losses(recording, node, rng, share):
    """Gives the node what is left at each point: once with all that is unsynced lost, and once with parts of it."""
    left, tried = recording.root.with_name("left"), 0
    for number, point in enumerate(recording.replay()):
        for chance in (None, rng):
            if rng.random() < share or os.environ.get("LOCKSTEP_EVERY_POINT"):
                shutil.rmtree(left, ignore_errors=True)
                recording.lose_power(left, chance)
                node.data_dir, tried = left / "data", tried + 1
                print(f"point {number}: {point}")
                yield
    assert tried > 0


def test_a_node_keeps_what_it_acknowledged_from_its_first_start_on(tmp_path, rng):
    cluster = Cluster(tmp_path, size=1)
    node = cluster.nodes[0]
    recording = record(cluster, node)
    with cluster:
        for method, path, body, _ in STEPS:
            node.call(method, f"/v1/tables/{path}", body)
        end(recording, node)
    polls = recording.trace.read_text().count("".join(f"\\x{byte:02x}" for byte in b"HTTP/1.1 ")) - len(STEPS)
    states = [{}, *(state for *_, state in STEPS)]

    for _ in power_losses(recording, node, rng, share=0.15):
        acknowledged = max(0, recording.replies - polls)
        with cluster:
            # The request in flight may or may not have taken effect.
            assert contents(node) in states[acknowledged:acknowledged + 2]
            Table(node, "new").call("PUT", "", TABLE)
    assert recording.replies == polls + len(STEPS)


def test_a_rebuild_from_peers_can_lose_power_at_any_step(tmp_path, rng):
    cluster = Cluster(tmp_path)
    victim = cluster.node("n3")
    with cluster:
        for method, path, body, _ in STEPS[:6]:
            victim.call(method, f"/v1/tables/{path}", body)
    for path in [victim.data_dir / "catalog", *victim.data_dir.glob("shards/*/MANIFEST")]:
        path.write_bytes(b"damaged")
    recording = record(cluster, victim)

    def is_rebuilt():
        return eventually(lambda: contents(victim, replica="n3")) == STEPS[5][-1]

    with cluster:
        assert is_rebuilt()
        end(recording, victim)
    peers = {peer: peer.data_dir for peer in cluster.nodes[:2]}

    for _ in power_losses(recording, victim, rng, share=0.08):
        for peer, original in peers.items():
            peer.data_dir = shutil.copytree(original, victim.data_dir.with_name(peer.name))
        with cluster:
            assert is_rebuilt()
