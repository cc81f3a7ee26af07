"""Backups to a directory and to S3, and restores from them."""

import contextlib
import http.client
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import model
from harness import Cluster, Table, columns_of, eventually, free_address, text_index, vector_index
from operating import SCHEMA, filled, flip_a_bit, largest, refusal, restart, settle, steady_writes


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
        flip_a_bit(store / "backups" / second)
        assert "checksum" in refusal(lambda: restore(node, second, "half")).message
        assert backups(node) == []
        cluster.create(SCHEMA, name="half")
        node.call("DELETE", f"/v1/backups/{second}")
        assert [path for path in store.rglob("*") if path.is_file()] == []


def test_a_backup_under_writes_holds_each_shard_as_it_was_at_one_moment(tmp_path, rng):
    with Cluster(tmp_path / "cluster", flags=["--backup-url", (tmp_path / "store").as_uri()]) as cluster:
        table = filled(cluster, rng, rows=2000, shards=1)
        with steady_writes(table):
            taken = [(table.ids(filter="id >= 10000"), table.call("POST", "/backups", {})) for _ in range(4)]
        for number, (acknowledged, backup) in enumerate(taken):
            held = restore(table.node, backup["backup"], f"copy{number}").ids(filter="id >= 10000")
            assert held == list(range(10_000, 10_000 + backup["rows"] - 2000))
            assert len(held) >= len(acknowledged)


def test_an_interrupted_backup_is_not_listed_and_the_next_one_completes(tmp_path, rng):
    store = tmp_path / "store"
    with Cluster(tmp_path / "cluster", flags=["--backup-url", store.as_uri()]) as cluster:
        table, frozen = filled(cluster, rng, shards=3, replicas=1), cluster.node("n3")
        frozen.pause()
        assert refusal(lambda: back_up(table)).code == "unavailable"
        assert backups(table.node) == []
        restart(frozen)
        backup = eventually(lambda: table.call("POST", "/backups", {}))
        assert backups(table.node) == [backup["backup"]]
        assert sum(path.stat().st_size for path in (store / "files").iterdir()) <= backup["bytes"]
        assert restore(table.node, backup["backup"], "copy").ids() == list(range(300))


def test_a_restore_keeps_the_codebook_so_approximate_answers_are_the_same(tmp_path, rng):
    flags, queries = ["--backup-url", (tmp_path / "store").as_uri()], [model.point(rng, 16) for _ in range(10)]

    def poor_answers(table):
        return [table.rows(vector={"column": "emb", "near": query, "effort": 0.05}, select=["id"]) for query in queries]

    def stored_indexes(table):
        # Recall is no part of a backup: each cluster measures it in the background, in its own time.
        return [{**index, "recall": None} for index in table.describe()["indexes"]]

    with Cluster(tmp_path / "source", size=1, flags=flags) as source:
        table = source.create({"id": "int64", "emb": 16}, indexes=[vector_index()])
        table.upsert({"id": i, "emb": model.point(rng, 16)} for i in range(6000))
        table.wait_indexed()
        backup, answers, indexes = back_up(table), poor_answers(table), stored_indexes(table)
        assert answers != [table.rows(vector={"column": "emb", "near": query, "exact": True}, select=["id"]) for query in queries]
    with Cluster(tmp_path / "target", size=2, flags=flags) as target:
        restored = restore(target.nodes[0], backup, "restored")
        assert poor_answers(restored) == answers
        restored.wait_indexed()
        assert stored_indexes(restored) == indexes
        assert eventually(lambda: restored.describe()["indexes"][0]["recall"], 60)["all"] >= 0.95


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A bucket of a SeaweedFS server on loopback, with the keys and the endpoint in the environment."""
    weed = shutil.which("weed")
    assert weed, "needs SeaweedFS's `weed` on the PATH"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    services = ["master", "volume", "filer", "s3"]
    ports = {f"{name}.port{kind}": free_address().split(":")[1] for name in services for kind in ("", ".grpc")}
    for name, value in {"ACCESS_KEY_ID": "lockstep", "SECRET_ACCESS_KEY": "not-a-secret", "REGION": "us-east-1",
                        "ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "weed").mkdir()
    command = [weed, "server", "-s3", f"-dir={tmp_path / 'weed'}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
               "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-s3.port.iceberg=0",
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


@contextlib.contextmanager
def slow_store(monkeypatch):
    """Relays to the S3 server. It sets `held` at a request about a replica's file, and holds each until `released`."""
    host, port = os.environ["AWS_ENDPOINT"].removeprefix("http://").split(":")
    held, released = threading.Event(), threading.Event()

    def relay(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if re.match(rb"HEAD \S+/files/", data):
                    held.set()
                    released.wait()
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Connection(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as store:
                threading.Thread(target=relay, args=(self.request, store), daemon=True).start()
                relay(store, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as server:
        server.daemon_threads = True
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield held, released
        finally:
            released.set()
            server.shutdown()


def test_a_backup_outlasts_the_replica_that_it_reads(tmp_path, rng, s3, monkeypatch):
    with (slow_store(monkeypatch) as (held, released), ThreadPoolExecutor() as pool,
          Cluster(tmp_path / "cluster", size=1, flags=["--backup-url", s3]) as cluster):
        table = filled(cluster, rng, shards=2, replicas=1)

        def shards_on_first_node():
            return len(list((tmp_path / "cluster").glob("n1/shards/*")))

        backup = pool.submit(back_up, table)
        assert held.wait(20) and shards_on_first_node() == 2
        cluster.join()
        eventually(lambda: shards_on_first_node() == 1)
        released.set()
        assert restore(table.node, backup.result(), "copy").ids() == list(range(300))

        held.clear()
        released.clear()
        table.delete(range(100))
        backup = pool.submit(back_up, table)
        assert held.wait(20)
        table.call("DELETE", "")
        eventually(lambda: shards_on_first_node() == 1)
        released.set()
        assert "dropped" in refusal(backup.result).message
