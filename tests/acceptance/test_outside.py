"""Resolvers, object stores and proxies that behave as their documentation allows. Each is a stand-in on loopback."""

import contextlib
import http.client
import os
import subprocess
import time
from pathlib import Path

import pytest

from fake_s3 import fake_s3
from harness import Cluster, Table, eventually
from operating import filled, members, refusal, restart


@pytest.fixture(scope="module", autouse=True)
def idle_connection(single):
    """It has had one request, and idles while the other tests here run."""
    with contextlib.closing(http.client.HTTPConnection(single.nodes[0].address, timeout=30)) as connection:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        yield connection, time.monotonic()


def test_a_cluster_forms_through_a_slow_resolver_and_outlasts_its_failure(tmp_path, rng):
    library, down, cluster = tmp_path / "resolver.so", tmp_path / "down", Cluster(tmp_path / "cluster")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("slow_resolver.c"), "-ldl"], check=True)
    names = [node.peer_address.replace("127.0.0.1", f"{node.name}.test") for node in cluster.nodes]
    for node, name in zip(cluster.nodes, names, strict=True):
        node.flags = ["--peers", ",".join(names), "--peer-advertise", name]
        node.launcher = ["env", f"LD_PRELOAD={library}", f"RESOLVER_DOWN={down}"]
    with cluster:
        table, returning = filled(cluster, rng), cluster.node("n3")
        down.touch()
        returning.kill()
        eventually(lambda: members(table.node)["n3"]["state"] == "down")
        # Its own resolver works, and the others have only the address that they found before.
        returning.launcher[-1] += "-not"
        restart(returning)
        eventually(lambda: members(table.node)["n3"]["state"] == "up")
        assert eventually(table.verify) == "identical"


@pytest.fixture
def stored(tmp_path, monkeypatch, rng):
    """A bucket, and a table of a node that backs up to it."""
    with fake_s3() as bucket:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in {"ACCESS_KEY_ID": "lockstep", "SECRET_ACCESS_KEY": "not-a-secret", "REGION": "us-east-1",
                            "ENDPOINT_URL_S3": f"http://127.0.0.1:{bucket.server_port}"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        with Cluster(tmp_path, size=1, flags=["--backup-url", "s3://bucket/prefix"]) as cluster:
            yield bucket, filled(cluster, rng, shards=1)


def test_a_backup_outlasts_slow_down_and_is_deleted_without_bulk_delete(stored):
    bucket, table = stored
    bucket.busy_until = time.monotonic() + 7
    backup = table.call("POST", "/backups", {})["backup"]
    assert bucket.slow_downs > 1 and f"prefix/backups/{backup}" in bucket.objects
    table.node.call("DELETE", f"/v1/backups/{backup}")
    assert bucket.objects == {}


def test_a_restore_outlasts_a_download_that_breaks_late(stored):
    bucket, table = stored
    backup, bucket.downloads_to_break = table.call("POST", "/backups", {})["backup"], 1
    table.node.call("POST", f"/v1/backups/{backup}/restore", {"table": "copy"})
    assert bucket.downloads_to_break <= 0 and Table(table.node, "copy").ids() == list(range(300))


def test_a_backup_says_that_a_killed_sweep_holds_the_store_and_for_how_long(stored):
    bucket, table = stored
    lease = "prefix/leases/sweep-0123456789abcdef"
    bucket.put(lease)
    error = refusal(table.call, "POST", "/backups", {})
    assert (error.code, "its lease lapses in" in error.message) == ("unavailable", True), error
    assert "a backup waits" in table.node.log.read_text()
    bucket.objects[lease] = b"", time.time() - 65
    assert table.call("POST", "/backups", {})["rows"] == 300 and lease not in bucket.objects


def test_an_unknown_grpc_encoding_is_unimplemented_and_the_known_ones_are_listed(single):
    command = ["curl", "--silent", "--include", "--noproxy", "*", "--http2-prior-knowledge", "--data-binary", "@-",
               "--header", "content-type: application/grpc", "--header", "grpc-encoding: snappy",
               f"http://{single.nodes[0].address}/lockstep.v1.Lockstep/ListTables"]
    lines = subprocess.run(command, input=b"\1\0\0\0\0", capture_output=True, check=True).stdout.decode().splitlines()
    assert {"grpc-status: 12", "grpc-accept-encoding: identity,gzip,zstd"} <= set(lines)


def test_an_idle_connection_outlasts_a_load_balancers_minute(idle_connection):
    connection, since = idle_connection
    time.sleep(max(0, since + 62 - time.monotonic()))
    connection.request("GET", "/healthz")
    assert connection.getresponse().status == 200
