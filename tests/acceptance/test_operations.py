"""What an operator does: grow, drain, replace, recover, back up, and live through bad disks."""

import contextlib
import http.client
import itertools
import os
import shutil
import subprocess
import threading
from collections import Counter

import pytest

import model
from harness import BINARY, ApiError, Cluster, Node, Table, columns_of, eventually, free_address, text_index

SCHEMA = {"id": "int64", "body": "string"}
NO_SPACE = ["--disk-reserve-bytes", str(2**62)]


def filled(cluster, rng, rows=300, **options):
    table = cluster.create(SCHEMA, indexes=[text_index()], **options)
    table.upsert({"id": i, "body": model.sentence(rng)} for i in range(rows))
    return table


def members(node):
    return {member["name"]: member for member in node.call("GET", "/v1/cluster")["nodes"]}


def settle(node):
    eventually(lambda: node.call("GET", "/v1/cluster")["moves"] == 0, 60)


def holders(table):
    """The nodes of each shard."""
    shards = {}
    for replica in table.describe()["layout"]:
        shards.setdefault(replica["shard"], set()).add(replica["node"])
    return list(shards.values())


def refusal(call):
    with pytest.raises(ApiError) as caught:
        call()
    return caught.value


def refused_start(node):
    """What a node that must not start has to say."""
    already = node.log.stat().st_size if node.log.exists() else 0
    node.start()
    try:
        assert node.process.wait(20) != 0
    finally:
        node.kill()
    return node.log.read_bytes()[already:].decode()


def stop(node):
    node.process.terminate()
    assert node.process.wait(20) == 0


def restart(node, flags=None):
    node.kill()
    node.flags = node.flags if flags is None else flags
    node.start()
    node.wait_ready()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def largest(root, pattern):
    return max((path for path in root.rglob(pattern) if path.is_file()), key=lambda path: path.stat().st_size)


@contextlib.contextmanager
def steady_writes(table):
    """Writes keys from 10,000 on, and fails if one write does or is lost."""
    done, written, failures = threading.Event(), [], []

    def write():
        try:
            for key in itertools.count(10_000):
                table.upsert([{"id": key, "body": "steady"}])
                written.append(key)
                if done.wait(0.02):
                    return
        except Exception as failure:  # noqa: BLE001 (the main thread asserts on it)
            failures.append(failure)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join()
    assert failures == []
    assert table.ids(filter="id >= 10000") == written


def test_a_cluster_grows_from_one_node_to_five_and_drains_its_first(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        first, table = cluster.nodes[0], filled(cluster, rng, shards=5)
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


def test_a_move_resumes_after_every_node_is_killed(tmp_path, rng):
    with Cluster(tmp_path, flags=["--move-bytes-per-second", "100000"]) as cluster:
        table = filled(cluster, rng, rows=8000, shards=4)
        table.compact()
        expected = table.scores("w1 w5", limit=50)
        cluster.join()
        assert table.node.call("GET", "/v1/cluster")["moves"] > 0
        cluster.kill()
        cluster.start()
        settle(table.node)
        assert Counter(itertools.chain(*holders(table))) == {node.name: 3 for node in cluster.nodes}
        assert table.scores("w1 w5", limit=50, replica="n4") == expected


def test_replicas_spread_over_zones(tmp_path, rng):
    cluster = Cluster(tmp_path, size=2, flags=["--zone", "a"])
    with cluster:
        table = filled(cluster, rng, shards=4)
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


def test_a_rolling_restart_fails_no_write_and_leaders_spread_again(own_cluster, rng):
    table = filled(own_cluster, rng, shards=6)
    for node, through in zip(own_cluster.nodes, own_cluster.nodes[1:] + own_cluster.nodes[:1]):
        eventually(lambda node=node, through=through: members(through)[node.name]["safe_to_stop"])
        with steady_writes(table.via(through)):
            stop(node)
            status = members(through)
            assert status[node.name]["state"] == "down"
            assert not status[through.name]["safe_to_stop"]
            restart(node)
        table.via(through).call("POST", "/delete", {"filter": "id >= 10000"})
    eventually(lambda: [member["leaders"] for member in members(table.node).values()] == [2, 2, 2])


def test_a_lost_majority_is_recovered_from_one_data_directory(own_cluster, rng):
    table, survivor = filled(own_cluster, rng), own_cluster.nodes[0]
    scattered = filled(own_cluster, rng, shards=3, replicas=1)
    table.flush()
    table.delete(range(100))
    before = table.query(limit=1000, replica="n1")
    survivor.kill()
    elsewhere = table.via(own_cluster.nodes[1])
    lost = eventually(lambda: elsewhere.write([{"upsert": {"id": 1}}]))
    own_cluster.kill()

    def recover(*flags):
        command = [BINARY, "recover", "--data-dir", survivor.data_dir, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    plan = recover()
    assert plan.returncode != 0
    assert plan.stdout.count("ALL ROWS") == 2
    assert "n2, n3" in plan.stdout
    assert recover("--yes").returncode == 0
    own_cluster.start()

    assert table.rows(limit=1000) == before["rows"]
    assert 0 < len(scattered.ids()) < 300
    assert list(members(survivor)) == ["n1"]
    assert refusal(lambda: table.query(snapshot=before["snapshot"])).code in ("invalid_argument", "snapshot_expired")
    assert table.write([{"upsert": {"id": 1}}])["results"][0]["version"] > lost["results"][0]["version"]
    scattered.upsert({"id": i} for i in range(300))
    own_cluster.join()
    settle(survivor)
    assert holders(table) == [{"n1", "n4"}] * 2
    assert table.verify() == "identical"


@pytest.mark.parametrize("harm", [flip_a_bit, os.remove], ids=["flipped", "missing"])
def test_each_kind_of_damaged_file_is_rebuilt_from_a_peer(own_cluster, rng, harm):
    table, victim = filled(own_cluster, rng, rows=2000, shards=1), own_cluster.node("n3")
    table.compact()
    expected = table.scores("w1 w5", limit=50)
    kinds = {f"*{path.suffix}" if path.suffix else path.name for path in victim.data_dir.glob("shards/*/*")}
    for kind in ["catalog", *sorted(kinds)]:
        table.wait_indexed()
        victim.kill()
        harm(largest(victim.data_dir, kind))
        restart(victim)
        assert eventually(lambda: table.via(victim).scores("w1 w5", limit=50, replica="n3")) == expected, kind
        assert eventually(lambda: table.verify() == "identical"), kind


def test_the_scrub_finds_damage_that_no_read_touches(own_cluster, rng):
    table, victim = filled(own_cluster, rng, rows=5000, shards=1), own_cluster.node("n3")
    table.compact()
    victim.kill()
    flip_a_bit(largest(victim.data_dir, "*.arrow"))
    restart(victim)
    eventually(lambda: b"lockstep_replica_repairs_total 1" in victim.send("GET", "/metrics")[1])
    assert eventually(lambda: table.verify() == "identical")


def test_with_no_peer_the_error_names_the_damaged_file(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        table, other, node = filled(cluster, rng, rows=5000, shards=1), filled(cluster, rng), cluster.nodes[0]
        table.compact()
        node.kill()
        path = largest(node.data_dir, "*.arrow")
        os.truncate(path, path.stat().st_size // 2)
        restart(node)
        assert path.name in refusal(lambda: table.rows(limit=5000)).message
        assert other.ids() == list(range(300))
        table.call("DELETE", "")
        eventually(lambda: not path.exists())


def test_writes_go_on_while_a_majority_has_space(own_cluster, rng):
    table, spare = filled(own_cluster, rng), filled(own_cluster, rng)
    _, second, third = own_cluster.nodes
    flags = third.flags
    restart(third, flags + NO_SPACE)
    table.upsert([{"id": 1000}])
    restart(second, flags + NO_SPACE)

    def is_refused():
        try:
            table.upsert([{"id": 1000}])
        except ApiError as error:
            return (error.status, error.code, error.outcome) == (507, "disk_full", "not_applied")
        return False

    eventually(is_refused)
    table.delete(range(200))
    table.compact()
    spare.call("DELETE", "")
    assert table.ids() == [*range(200, 300), 1000]
    restart(second, flags)
    eventually(lambda: not is_refused())
    restart(third, flags)
    assert eventually(lambda: table.verify() == "identical")


def back_up(table):
    return table.call("POST", "/backups", {})["backup"]


def restore(node, backup, name):
    node.call("POST", f"/v1/backups/{backup}/restore", {"table": name})
    return Table(node, name)


def backups(node):
    return [backup["backup"] for backup in node.call("GET", "/v1/backups")["backups"]]


def test_deleting_a_backup_frees_what_no_other_needs_and_damage_is_reported(tmp_path, rng):
    store = tmp_path / "store"
    with Cluster(tmp_path / "cluster", size=1, flags=["--backup-url", store.as_uri()]) as cluster:
        table, node = filled(cluster, rng, rows=3000, auto_compact=False), cluster.nodes[0]
        first = back_up(table)
        table.delete(range(10))
        second, files = back_up(table), set((store / "files").iterdir())
        assert backups(node) == [first, second]
        node.call("DELETE", f"/v1/backups/{first}")
        assert set() < set((store / "files").iterdir()) < files
        assert refusal(lambda: restore(node, first, "gone")).code == "not_found"
        assert restore(node, second, "copy").ids() == list(range(10, 3000))
        assert refusal(lambda: restore(node, second, "copy")).code == "already_exists"

        for harm in (flip_a_bit, os.remove):
            harm(largest(store / "files", "*"))
            assert second in refusal(lambda: restore(node, second, "half")).message
            assert refusal(Table(node, "half").describe).code == "not_found"
        cluster.create(SCHEMA, name="half")
        node.call("DELETE", f"/v1/backups/{second}")
        assert [path for path in store.rglob("*") if path.is_file()] == []


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A bucket of a SeaweedFS server on loopback, with the keys and the endpoint in the environment."""
    weed = shutil.which("weed")
    if not weed:
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    services = ["master", "volume", "filer", "s3"]
    ports = {f"{name}.port{kind}": free_address().split(":")[1] for name in services for kind in ("", ".grpc")}
    for name, value in {"ACCESS_KEY_ID": "lockstep", "SECRET_ACCESS_KEY": "not-a-secret", "REGION": "us-east-1",
                        "ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "weed").mkdir()
    command = [weed, "server", "-s3", f"-dir={tmp_path / 'weed'}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
               "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32",
               *(f"-{name}={port}" for name, port in ports.items())]

    def answers(port, method, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(ports[port]), timeout=5)) as connection:
            connection.request(method, path)
            return connection.getresponse().status

    with open(tmp_path / "weed.log", "wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=tmp_path / "weed")
    try:
        eventually(lambda: answers("filer.port", "POST", "/buckets/backups/") < 300, 90)
        eventually(lambda: answers("s3.port", "GET", "/healthz") == 200, 90)
        yield "s3://backups/prefix"
    finally:
        server.kill()
        server.wait()


def test_a_backup_in_s3_restores_in_a_larger_cluster(tmp_path, rng, s3):
    flags = ["--backup-url", s3]
    with Cluster(tmp_path / "source", size=1, flags=flags) as source:
        price = {"name": "price", "kind": "value", "column": "meta", "path": "price"}
        table = source.create({**SCHEMA, "meta": "json", "pad": "string", "seq": "int64"},
                              indexes=[text_index(), price], sequence="seq", shards=1)
        # Enough for a file that is uploaded in several parts.
        table.upsert({"id": i, "body": model.sentence(rng), "meta": {"price": i}, "pad": "x" * 6000, "seq": 1}
                     for i in range(2000))
        table.write([{"delete": {"id": 7, "seq": 9}}])
        table.wait_indexed()
        backup, page, indexes = back_up(table), table.query(limit=100), table.describe()["indexes"]
        scores = table.scores("w1 w5", limit=50)
    with Cluster(tmp_path / "target", flags=flags) as target:
        assert backups(target.nodes[2]) == [backup]
        restored = restore(target.nodes[1], backup, "restored")
        restored.call("PATCH", "", {"replicas": 3})
        settle(restored.node)
        restored.wait_indexed()
        assert restored.describe()["indexes"] == indexes
        assert columns_of(restored.rows(limit=100)) == columns_of(page["rows"])
        assert all(restored.scores("w1 w5", limit=50, replica=node.name) == scores for node in target.nodes)
        assert restored.statuses([{"upsert": {"id": 7, "seq": 2}}]) == ["stale"]
        assert refusal(lambda: restored.query(snapshot=page["snapshot"])).code == "invalid_argument"
        target.nodes[0].call("DELETE", f"/v1/backups/{backup}")
        assert backups(target.nodes[2]) == []
