"""Damaged files, full disks and failed syncs, under real nodes."""

import contextlib
import itertools
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pyarrow as pa
import pytest

import model
from disks import failing_syncs, small_disk
from harness import UNREACHABLE, ApiError, Cluster, eventually, text_index, vector_index
from operating import filled, holders, refused_start, restart, settle
from wire import metric

SHARD_FILES = ["MANIFEST", "*.arrow", "*.tombstones", "*.keys", "*.hides", "*.zones", "*.values", "*.text", "*.codes",
               "*.codebook", "*.requests", "*.versions"]


def written(path):
    """Without the zeros that the log allocates ahead."""
    return len(path.read_bytes().rstrip(b"\0"))


def flip_a_bit(path, place=None):
    place = written(path) // 2 if place is None else place
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 4]), place)


def truncate(path):
    os.truncate(path, (written(path) - 1) // 2)


HARMS = [flip_a_bit, truncate, os.remove]


def largest(root, pattern):
    return max(root.glob(pattern), key=lambda path: path.stat().st_size)


def with_every_kind_of_file(cluster, rng):
    """A table with a shard for each way to harm each kind of file."""
    table = cluster.create({"id": "int64", "n": "int64", "body": "string", "emb": 4}, auto_compact=False,
                           shards=len(SHARD_FILES) * len(HARMS),
                           indexes=[text_index(), vector_index(), {"name": "n", "kind": "value", "column": "n"}])
    table.upsert({"id": i, "n": i % 50, "body": model.sentence(rng), "emb": [rng.random() for _ in range(4)]} for i in range(5000))
    table.wait_indexed()
    table.flush()
    table.delete(range(500))
    table.flush()
    return table


def harm_every_kind_of_file(node):
    shards = sorted(node.data_dir.glob("shards/*"))
    harmed = []
    for shard, (pattern, harm) in zip(shards, itertools.product(SHARD_FILES, HARMS), strict=True):
        assert all(any(path.match(known) for known in SHARD_FILES) for path in shard.iterdir())
        harmed.append(largest(shard, pattern))
        harm(harmed[-1])
    return harmed


def answers(table, **options):
    return [table.rows(limit=5000, select=["id", "n", "body", "emb"], **options), table.ids(filter="n = 7", **options),
            table.scores("w1 w5", **options), table.nearest([0.5] * 4, **options)]


def repairs(node):
    lines = node.send("GET", "/metrics")[1].decode().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("lockstep_replica_repairs_total"))


def failure(call):
    """The error that `call` gets, if it gets one."""
    try:
        call()
    except ApiError as error:
        return error
    return None


def is_full(table):
    error = failure(lambda: table.upsert([{"id": 0}]))
    return error is not None and (error.status, error.code, error.outcome) == (507, "disk_full", "not_applied")


def fill(disk, leaving=0):
    with open(disk / "hog", "ab", buffering=0) as hog, contextlib.suppress(OSError):
        while shutil.disk_usage(disk).free > leaving:
            hog.write(bytes(1 << 18))


def test_each_harm_to_each_kind_of_shard_file_is_rebuilt_from_a_peer(own_cluster, rng):
    table, victim = with_every_kind_of_file(own_cluster, rng), own_cluster.node("n3")
    expected = answers(table)
    victim.kill()
    harmed = harm_every_kind_of_file(victim)
    restart(victim)
    assert eventually(lambda: answers(table.via(victim), replica="n3")) == expected
    eventually(lambda: repairs(victim) == len(harmed), 60)
    assert eventually(lambda: table.verify() == "identical")
    own_cluster.node("n1").kill()
    assert eventually(lambda: answers(table.via(victim), replica="n3")) == expected


def test_with_no_peer_each_damaged_file_is_named_and_other_tables_go_on(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = with_every_kind_of_file(cluster, rng), cluster.nodes[0]
        node.kill()
        harmed = harm_every_kind_of_file(node)
        restart(node)
        message = failure(lambda: answers(table)).message
        assert any(str(path) in message for path in harmed), message
        eventually(lambda: all(f"{path} is damaged" in node.log.read_text() for path in harmed))
        assert filled(cluster, rng).ids() == list(range(300))
        table.call("DELETE", "")
        eventually(lambda: not any(path.parent.exists() for path in harmed))


def test_the_scrub_finds_damage_that_no_read_touches(own_cluster, rng):
    table, victim = filled(own_cluster, rng, rows=5000, shards=1), own_cluster.node("n3")
    table.compact()
    restart(victim)
    expected = table.rows(limit=5000, replica="n3")
    flip_a_bit(largest(victim.data_dir, "shards/*/*.arrow"))
    eventually(lambda: repairs(victim) == 1, 90)
    assert eventually(lambda: table.rows(limit=5000, replica="n3")) == expected


def test_a_damaged_catalog_and_a_lost_shard_directory_are_rebuilt_from_a_peer(own_cluster, rng):
    table, victim = filled(own_cluster, rng), own_cluster.node("n3")
    table.flush()
    for harm in HARMS:
        victim.kill()
        harm(victim.data_dir / "catalog")
        shutil.rmtree(victim.data_dir / "shards")
        restart(victim)
        assert eventually(lambda: table.via(victim).ids(replica="n3")) == list(range(300))


def test_a_damaged_log_entry_is_rebuilt_from_a_peer(own_cluster, rng):
    table, other, victim = filled(own_cluster, rng), filled(own_cluster, rng), own_cluster.node("n3")
    for written_to, body in [(table, "the entry to damage"), (other, "a later one")]:
        written_to.upsert([{"id": 1, "body": body}])
        assert written_to.get(1, replica="n3")["body"] == body
    victim.kill()
    log = largest(victim.data_dir, "raft/log/*.raftlog")
    flip_a_bit(log, log.read_bytes().index(b"the entry to damage"))
    restart(victim)
    assert eventually(lambda: table.via(victim).get(1, replica="n3"))["body"] == "the entry to damage"
    assert repairs(victim) == 1 and str(log) in victim.log.read_text()


VOTE_HARMS = [*itertools.product(["identity", "raft/format"], HARMS), ("raft/log/*.raftlog", lambda path: flip_a_bit(path, 40)),
              ("raft/log/*.raftlog", truncate), ("raft/log/*.raftlog", os.remove), ("raft", shutil.rmtree)]


def harm_the_votes(node, pattern, harm):
    """Gives the name that the node must report. Nothing records that of the log's last file, so for its loss it is the directory's."""
    path = largest(node.data_dir, pattern)
    harm(path)
    return str(path.parent if path.suffix and not path.exists() else path)


def test_a_node_that_may_have_lost_its_votes_is_rebuilt_from_its_peers(own_cluster, rng):
    table, victim = filled(own_cluster, rng, shards=2), own_cluster.node("n3")
    for number, (pattern, harm) in enumerate(VOTE_HARMS, 300):
        victim.kill()
        victim.log.write_bytes(b"")
        name = harm_the_votes(victim, pattern, harm)
        eventually(lambda number=number: table.upsert([{"id": number}]) or True)
        restart(victim)
        assert name in victim.log.read_text(), (pattern, harm)
        eventually(lambda: holders(table) == [{"n1", "n2", "n3"}] * 2)
        settle(victim)
        assert eventually(lambda: table.via(victim).ids(replica="n3")) == list(range(number + 1))
    own_cluster.node("n1").kill()
    eventually(lambda: table.via(victim).upsert([{"id": 0}]) or True)


def test_with_no_peer_a_node_that_may_have_lost_its_votes_names_the_file_and_keeps_its_rows(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = filled(cluster, rng, shards=1), cluster.nodes[0]
        table.flush()
        node.kill()
        sound, stored = node.data_dir.rename(tmp_path / "sound"), len(list(tmp_path.glob("sound/shards/*/*")))
        for pattern, harm in VOTE_HARMS:
            shutil.copytree(sound, node.data_dir)
            name = harm_the_votes(node, pattern, harm)
            assert name in refused_start(node), (pattern, harm)
            assert len(list(node.data_dir.glob("shards/*/*"))) == stored
            shutil.rmtree(node.data_dir)


def test_a_node_is_not_started_over_while_a_shard_needs_its_files(own_cluster, rng):
    lone, victim = filled(own_cluster, rng, shards=3, replicas=1), own_cluster.node("n3")
    victim.kill()
    identity = victim.data_dir / "identity"
    sound = identity.read_bytes()
    flip_a_bit(identity)
    refusal = refused_start(victim)
    assert str(identity) in refusal and lone.name in refusal
    identity.write_bytes(sound)
    restart(victim)
    assert eventually(lone.ids) == list(range(300))


def test_a_node_is_not_started_over_while_one_of_its_shards_is_moving(tmp_path):
    """The shard has a majority without the node, before and after the move, so only the move stands in the way."""
    with Cluster(tmp_path, size=4, flags=["--move-bytes-per-second", "16KiB"]) as cluster:
        table = cluster.create({"id": "int64", "body": "string"}, shards=1, replicas=3)
        table.upsert({"id": i, "body": "x" * 4096} for i in range(1024))
        table.flush()
        follower = next(replica["node"] for replica in table.describe()["layout"] if not replica["leader"])
        victim = cluster.node(follower)
        table = table.via(next(node for node in cluster.nodes if node is not victim))
        table.call("PATCH", "", {"replicas": 4})
        eventually(lambda: any(metric(node, "lockstep_raft_snapshot_sent_bytes_total") for node in cluster.nodes))
        victim.kill()
        stored = set(victim.data_dir.glob("shards/*/*"))
        name = harm_the_votes(victim, "raft/log/*.raftlog", lambda path: flip_a_bit(path, 40))
        refusal = refused_start(victim)
        assert name in refusal and f'"{table.name}" is moving' in refusal
        assert set(victim.data_dir.glob("shards/*/*")) == stored
        assert len(eventually(table.ids)) == 1024


@pytest.mark.parametrize("call", ["pread64", "fsync,fdatasync"])
def test_a_disk_that_fails_at_a_start_is_not_taken_for_damage(own_cluster, rng, call):
    table, victim = filled(own_cluster, rng, shards=1), own_cluster.node("n3")
    victim.kill()
    log = largest(victim.data_dir, "raft/log/*.raftlog")
    victim.launcher = ["strace", "-f", "-o", "/dev/null", "-P", log, "-e", f"trace={call}", "-e", f"inject={call}:error=EIO"]
    refusal = refused_start(victim)
    assert str(log.parent) in refusal and "damaged" not in refusal
    victim.launcher = []
    restart(victim)
    assert eventually(lambda: table.ids(replica="n3")) == list(range(300)) and repairs(victim) == 0


def test_the_scrub_writes_a_damaged_identity_and_catalog_again(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = filled(cluster, rng, shards=1), cluster.nodes[0]
        restart(node)
        paths = [node.data_dir / "identity", node.data_dir / "catalog"]
        for path in paths:
            truncate(path)
        sizes = [path.stat().st_size for path in paths]
        eventually(lambda: all(path.stat().st_size > size for path, size in zip(paths, sizes, strict=True)), 90)
        restart(node)
        assert table.ids() == list(range(300))


def test_with_no_peer_a_damaged_catalog_is_named(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = filled(cluster, rng, shards=1), cluster.nodes[0]
        node.kill()
        path = node.data_dir / "catalog"
        sound = path.read_bytes()
        for harm in HARMS:
            harm(path)
            assert str(path) in refused_start(node)
            path.write_bytes(sound)
        restart(node)
        assert table.ids() == list(range(300))


def test_a_filling_disk_refuses_only_what_adds_data_and_recovers(tmp_path, rng):
    cluster = Cluster(tmp_path / "cluster", size=1)
    node = cluster.nodes[0]
    with small_disk(tmp_path / "disk", 128) as disk:
        node.data_dir = disk / "data"
        with cluster:
            table, spare = filled(cluster, rng), filled(cluster, rng)
            fill(disk, leaving=16 << 20)
            ids = list(range(300))
            while not is_full(table):
                if not failure(lambda: table.upsert([{"id": len(ids), "body": "x" * 100_000}])):
                    ids.append(len(ids))
                time.sleep(0.02)
            assert len(ids) > 300 and table.ids() == ids
            table.delete(ids[100:])
            table.compact()
            spare.call("DELETE", "")

            fill(disk)
            table.delete([99])
            assert failure(table.flush).code == "disk_full"
            with contextlib.suppress(ApiError, TimeoutError):
                table.call("PATCH", "", {"history_seconds": 5}, timeout=1)
            assert is_full(table) and table.ids() == ids[:99]

            os.remove(disk / "hog")
            eventually(lambda: not failure(lambda: table.upsert([{"id": 99}])))
            table.compact()
            restart(node)
            assert table.ids() == ids[:100]


def test_writes_go_on_while_a_majority_has_space(tmp_path, rng):
    cluster = Cluster(tmp_path / "cluster")
    with small_disk(tmp_path / "second", 128) as second, small_disk(tmp_path / "third", 128) as third:
        cluster.node("n2").data_dir, cluster.node("n3").data_dir = second / "data", third / "data"
        with cluster:
            table = filled(cluster, rng, shards=3)
            fill(third)
            for i in range(300, 340):
                eventually(lambda i=i: table.write([{"upsert": {"id": i, "body": "x" * 100_000}}]))
            spare = filled(cluster, rng)
            fill(second, leaving=10 << 20)
            eventually(lambda: is_full(table))
            assert table.ids() == list(range(340))
            for disk in (second, third):
                os.remove(disk / "hog")
            eventually(lambda: not failure(lambda: table.upsert([{"id": 340}])))
            assert eventually(lambda: table.ids(replica="n3")) == list(range(341))
            assert eventually(lambda: (table.verify(), spare.verify()) == ("identical", "identical"))


@pytest.mark.parametrize("pattern, method, suffix, body", [
    ("raft/log/*.raftlog", "POST", "/write", {"ops": [{"upsert": {"id": 0}}]}),
    ("shards/*", "POST", "/flush", {}),
    (None, "POST", "/flush", {}),
    (".", "PATCH", "", {"history_seconds": 5}),
], ids=["log", "shard directory", "any file", "catalog"])
def test_a_failed_sync_is_never_success(tmp_path, rng, pattern, method, suffix, body):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = filled(cluster, rng, shards=1), cluster.nodes[0]
        path = node.data_dir if pattern == "." else pattern and largest(node.data_dir, pattern)
        with failing_syncs(node, path), pytest.raises((ApiError, *UNREACHABLE)):
            table.call(method, suffix, body, timeout=3)
        restart(node)
        assert table.ids() == list(range(300))


def test_a_node_whose_log_cannot_be_synced_stops_and_the_others_go_on(own_cluster, rng):
    table, victim = filled(own_cluster, rng, shards=3), own_cluster.node("n3")
    with failing_syncs(victim):
        eventually(lambda: table.write([{"delete": {"id": i}} for i in range(100)]))
        assert victim.process.wait(10) > 0
    assert str(victim.data_dir / "raft") in victim.log.read_text()
    restart(victim)
    assert eventually(lambda: table.ids(replica="n3")) == list(range(100, 300))


def test_a_generation_is_an_arrow_file_and_history_goes_once_nothing_needs_it(tmp_path, rng):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = filled(cluster, rng, shards=1, history_seconds=0), cluster.nodes[0]

        def stored():
            files = node.data_dir.glob("shards/*/*.arrow")
            return sorted((row for path in files for row in pa.ipc.open_file(path).read_all().to_pylist()), key=lambda row: row["id"])

        rows = table.rows(limit=300)
        table.call("PUT", "/snapshots/kept", {})
        table.delete(range(100, 300))
        table.compact()
        assert stored() == rows
        table.call("DELETE", "/snapshots/kept")
        eventually(lambda: table.describe()["layout"][0]["hidden_rows"] == 0)
        eventually(lambda: len(list(node.data_dir.glob("shards/*/*.arrow"))) == 1)
        assert stored() == rows[:100]


def test_the_heap_stays_far_below_the_data_through_load_compaction_restart_and_scan(tmp_path, monkeypatch):
    # The allocator keeps what was freed in the last second, which grows with the machine's speed and not with the data.
    monkeypatch.setenv("MIMALLOC_PURGE_DELAY", "0")
    rows, padding = 8192, "x" * 65536

    def heap():
        """Mapped files are left out: the kernel takes those pages back when it needs them."""
        return int(Path(f"/proc/{node.process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) << 10

    def peak_during(work):
        with ThreadPoolExecutor(1) as pool:
            done, peak = pool.submit(work), heap()
            while not wait([done], 0.02).done:
                peak = max(peak, heap())
            done.result()
        return peak

    def load():
        for start in range(0, rows, 32):
            ops = [{"upsert": {"id": i, "body": f"{i}{padding}"}} for i in range(start, start + 32)]
            eventually(lambda ops=ops: table.write(ops))
        table.compact()

    def scan():
        assert table.ids(filter="body LIKE '%191x%'") == list(range(191, rows, 1000))

    with Cluster(tmp_path, size=1, flags=["--memtable-bytes", "16MiB"]) as cluster:
        table, node = cluster.create({"id": "int64", "body": "string"}, shards=1), cluster.nodes[0]
        loading = peak_during(load)
        restart(node)
        assert max(loading, peak_during(scan)) < rows * len(padding) / 3
    shutil.rmtree(node.data_dir)
