"""A node short of memory, descriptors or maps refuses what does not fit, names the limit, and is unharmed."""

import contextlib
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lockstep
import numpy as np
import pytest

from disks import slow_flushes
from harness import ApiError, Cluster, eventually
from operating import filled, largest, restart
from test_bounds import heap_growth
from wire import Rpc, failed_start, metric, refusal, rows_of

MIB = 1 << 20


def load(table, rows):
    for start in range(0, len(rows), 100):
        eventually(lambda start=start: table.write([{"upsert": row} for row in rows[start:start + 100]]))


def test_a_query_past_its_share_of_the_budget_is_refused_and_others_go_on(tmp_path):
    assert "at least 64MiB" in failed_start(tmp_path, "--memory-bytes", "1MiB")
    with Cluster(tmp_path, size=1, flags=["--memory-bytes", "64MiB"]) as cluster:
        table = cluster.create({"id": "int64", "doc": "string"}, shards=4)
        load(table, [{"id": key, "doc": f"{key:010000}"} for key in range(2000)])
        for path, request in [("/query", {"limit": 2000}), ("/get", {"keys": [{"id": key} for key in range(2000)]}),
                              ("/query", {"limit": 1, "facets": [{"column": "doc"}]}),
                              ("/query", {"limit": 2000, "select": ["id"], "order_by": [{"column": "doc"}]}),
                              ("/aggregate", {"metrics": ["count(distinct doc)"]})]:
            # It is `overloaded`, and so tried again, while the shards of the query before are still stopping.
            error = refusal(eventually, lambda path=path, request=request: table.call("POST", path, request))
            assert (error.code, "--memory-bytes" in error.message) == ("too_large", True), request
        assert len(eventually(lambda: table.rows(limit=300))) == 300
        eventually(lambda: metric(table.node, "lockstep_query_bytes") == 0)


def test_a_query_that_another_node_answers_counts_on_both(tmp_path):
    with Cluster(tmp_path, size=2) as cluster:
        table, (small, ample) = cluster.create({"id": "int64", "doc": "string"}, shards=4, replicas=2), cluster.nodes
        load(table, [{"id": key, "doc": f"{key:050000}"} for key in range(2400)])
        table.call("POST", "/flush", {})
        restart(small, [*small.flags, "--memory-bytes", "64MiB"])

        def facet(coordinator, replica, rows):
            request = {"limit": 1, "filter": f"id < {rows}", "facets": [{"column": "doc", "limit": 1}], "replica": replica.name}
            return eventually(lambda: table.via(coordinator).call("POST", "/query", request))

        assert facet(small, ample, 100)["facets"] == facet(ample, small, 100)["facets"]
        # The shards' replies come to 120 MB, and must be refused before they arrive.
        with heap_growth(small) as growth:
            assert refusal(facet, small, ample, 2400).code == "too_large"
        assert growth[0] < 40
        # Each shard's share would fit by itself.
        assert refusal(facet, ample, small, 800).code == "too_large"
        eventually(lambda: not any(metric(node, "lockstep_query_bytes") for node in cluster.nodes))


def test_scans_that_nobody_reads_are_counted_and_one_alone_always_fits(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--memory-bytes", "64MiB"]) as cluster:
        table, node = cluster.create({"id": "int64", "doc": "string"}, shards=16), cluster.nodes[0]
        for key in range(64):
            load(table, [{"id": key, "doc": "x" * (2 * MIB)}])
        with Rpc(node) as slow, Rpc(node) as other:
            unread = slow.stream("Scan", table=table.name)
            first = next(unread)
            # Its chunks come to 32 MiB, and queries have 14.
            eventually(lambda: metric(node, "lockstep_query_bytes") == 7 * MIB)
            assert refusal(other, "Scan", table=table.name).code == "overloaded"
            assert [row["id"] for reply in (first, *unread) for row in rows_of(reply)] == list(range(64))
        eventually(lambda: metric(node, "lockstep_query_bytes") == 0)


def test_a_scan_counts_for_more_once_its_rows_grow(tmp_path):
    with Cluster(tmp_path, size=1) as cluster, Rpc(cluster.nodes[0]) as slow:
        table, node = cluster.create({"id": "int64", "doc": "string"}, shards=1), cluster.nodes[0]
        for key, size in enumerate([2] + [7] * 8):
            load(table, [{"id": key, "doc": "x" * (size * MIB)}])
        unread = slow.stream("Scan", table=table.name)
        assert [len(rows_of(next(unread))) for _ in range(2)] == [1, 1]
        eventually(lambda: 7 * MIB <= metric(node, "lockstep_query_bytes") < 9 * MIB)
        assert len(list(unread)) >= 7
        eventually(lambda: metric(node, "lockstep_query_bytes") == 0)


def test_an_update_that_would_copy_more_than_its_share_is_refused(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--memory-bytes", "64MiB"]) as cluster:
        table = cluster.create({"id": "int64", "n": "int64", "doc": "string"}, shards=1)
        load(table, [{"id": key, "n": 0, "doc": "x" * 10_000} for key in range(2000)])
        error = refusal(eventually, lambda: table.write([{"update_where": "true", "set": {"n": "1"}}]))
        assert (error.code, "--memory-bytes" in error.message) == ("too_large", True)
        assert eventually(lambda: table.write([{"update_where": "id < 1000", "set": {"n": "1"}}]))["results"][0]["updated"] == 1000


def test_the_shares_of_a_write_take_turns_when_they_pass_the_budget_for_proposals(tmp_path):
    with Cluster(tmp_path, size=1, flags=["--memory-bytes", "64MiB", "--memtable-bytes", "64MiB"]) as cluster:
        table = cluster.create({"id": "int64", "doc": "string"}, shards=16)
        assert set(table.statuses([{"upsert": {"id": key, "doc": "x" * 100_000}} for key in range(160)])) == {"applied"}


def test_rows_that_shards_give_at_once_and_rows_that_they_announce_keep_their_order(cluster):
    table = cluster.create({"id": "int64", "doc": "string"}, shards=6, replicas=1)
    docs = {key: str(key) * (MIB if key in (3, 4) else 1) for key in range(60)}
    load(table, [{"id": key, "doc": doc} for key, doc in docs.items()])
    keys = [*range(59, -1, -1), 99, 3]
    for node in cluster.nodes:
        rows = table.via(node).call("POST", "/get", {"keys": [{"id": key} for key in keys]})["rows"]
        assert [row and row["doc"] for row in rows] == [docs.get(key) for key in keys]


def test_one_follower_that_flushes_slowly_stays_bounded_and_two_hold_writes_back(tmp_path):
    with Cluster(tmp_path, flags=["--memtable-bytes", "4MiB"]) as cluster:
        table, keys = cluster.create({"id": "int64", "doc": "string"}, shards=1), iter(range(1 << 20))
        [leader] = eventually(lambda: [replica["node"] for replica in table.describe()["layout"] if replica["leader"]])
        table, (first, second) = table.via(cluster.node(leader)), [node for node in cluster.nodes if node.name != leader]

        def write():
            """Gives the refusal, if there is one."""
            try:
                table.upsert([{"id": next(keys), "doc": "x" * (MIB // 2)}])
            except ApiError as error:
                assert error.code == "overloaded"
                return error.message
            return ""

        with slow_flushes(first, seconds=4):
            written, most = 0, 0
            while written < 80:
                written += not write()
                most = max(most, metric(first, "lockstep_memtable_bytes"))
            time.sleep(1.5)
            assert 4 * MIB < max(most, metric(first, "lockstep_memtable_bytes")) < 12 * MIB
            with slow_flushes(second, seconds=4):
                eventually(lambda: any(f"node {node.name} takes writes faster" in why for why in [write()] for node in (first, second)), 60)
        eventually(lambda: not write())
        assert eventually(table.verify) == "identical"


def test_a_flush_does_not_hold_the_millions_of_hides_that_it_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("MIMALLOC_PURGE_DELAY", "20")
    with Cluster(tmp_path, size=1, flags=["--memory-bytes", "256MiB"]) as cluster, heap_growth(cluster.nodes[0]) as growth:
        name = cluster.create({"id": "int64"}, shards=1).name
        with lockstep.Client(f"http://{cluster.nodes[0].address}", retry_seconds=120) as client:
            for _ in range(3):
                client.table(name).upsert({"id": np.arange(3_000_000)})
                assert client.table(name).delete_where("id % 10 != 0") == 2_700_000
    assert growth[0] < 300


def test_a_full_disk_takes_deletes_of_rows_but_not_tombstones_of_absent_keys(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        table, node = cluster.create({"id": "int64", "seq": "int64"}, sequence="seq", shards=1), cluster.nodes[0]
        table.upsert({"id": key, "seq": 1} for key in range(100))
        restart(node, [*node.flags, "--disk-reserve-bytes", "1000TiB"])
        eventually(lambda: metric(node, "lockstep_disk_full") == 1)
        error = refusal(table.write, [{"delete": {"id": key, "seq": 2}} for key in range(99, 200)])
        assert (error.code, error.outcome) == ("disk_full", "not_applied")
        for _attempt in range(2):
            reply = table.write([{"delete": {"id": key, "seq": 2}} for key in (98, 99, 100)], request_id="once")
            assert [result["status"] for result in reply["results"]] == ["applied", "applied", "not_found"]
        assert table.call("POST", "/delete", {"filter": "id >= 10", "sequence": 2})["deleted"] == 88


def assert_never_damaged(node):
    assert not any(word in node.log.read_text() for word in ("damaged", "set aside"))


@pytest.fixture
def alone(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        yield cluster


def test_running_out_of_descriptors_is_named_and_passes(alone, rng):
    table = filled(alone, rng)
    limits = resource.prlimit(table.node.process.pid, resource.RLIMIT_NOFILE)
    assert table.ids() == list(range(300))
    # The connection that is open stays so.
    resource.prlimit(table.node.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    error = refusal(table.flush)
    assert (error.code, "ulimit -n" in error.message) == ("overloaded", True), error
    table.delete([0])
    resource.prlimit(table.node.process.pid, resource.RLIMIT_NOFILE, limits)
    table.flush()
    assert table.ids() == list(range(1, 300))
    assert_never_damaged(table.node)


def test_the_log_waits_for_a_descriptor_to_start_its_next_file(alone):
    table, node = alone.create({"id": "int64", "doc": "string"}, shards=1), alone.nodes[0]
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    assert table.ids() == []

    def relieve():
        eventually(lambda: "until the Raft log can grow" in node.log.read_text())
        resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, limits)

    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with ThreadPoolExecutor(1) as pool:
        relief = pool.submit(relieve)
        for key in range(80):
            eventually(lambda key=key: table.write([{"upsert": {"id": key, "doc": "x" * MIB}}]))
        relief.result()
    assert any("Raft log can grow" in line and "ulimit -n" in line for line in node.log.read_text().splitlines())
    restart(node)
    assert table.ids(select=["id"]) == list(range(80))
    assert_never_damaged(node)


def test_a_replica_that_cannot_be_mapped_waits_and_then_starts(alone, rng):
    table, node = filled(alone, rng, rows=5000, shards=1), alone.nodes[0]
    table.compact()
    node.kill()
    rows = largest(node.data_dir, "*.arrow")
    node.launcher = ["strace", "-D", "-f", "-o", "/dev/null", "-P", rows, "-e", "trace=mmap", "-e", "inject=mmap:error=ENOMEM"]
    node.start()
    eventually(lambda: "vm.max_map_count" in node.log.read_text())
    assert "vm.max_map_count" in refusal(table.ids).message
    tracer = int(Path(f"/proc/{node.process.pid}/status").read_text().partition("TracerPid:")[2].split()[0])
    assert tracer > 0
    os.kill(tracer, signal.SIGKILL)
    assert eventually(table.ids) == list(range(5000))
    assert_never_damaged(node)


def test_clients_cannot_take_the_descriptors_that_storage_needs(alone, rng):
    node = alone.nodes[0]
    node.launcher = ["prlimit", "--nofile=256"]
    restart(node)
    table, (host, port) = filled(alone, rng), node.address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection((host, port)))
        table.flush()
    assert "room for 128 client connections" in node.log.read_text()
