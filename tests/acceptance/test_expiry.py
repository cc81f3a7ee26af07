"""Rows expire through the log: on time, without waking an idle table, and whatever one node's clock says."""

import datetime
import time
from pathlib import Path

import pytest

from harness import Cluster, eventually

COLUMNS = {"id": "int64", "until": "timestamp"}


def after(seconds):
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)).isoformat()


def test_expiry_starts_with_a_patch_and_tombstones_keep_their_sequence(cluster):
    table = cluster.create(COLUMNS | {"seq": "int64"}, sequence="seq", shards=1)
    table.upsert({"id": key, "seq": 5, "until": after(-key) if key else None} for key in range(10_500))
    table.call("POST", "/flush", {"node": "n2"})
    assert table.query(count=True)["total"] == 10_500
    table.call("PATCH", "", {"expires": "until"})
    eventually(lambda: table.ids(limit=2) == [0])
    assert table.statuses([{"upsert": {"id": 1, "seq": 4}}, {"upsert": {"id": 2, "seq": 5}}]) == ["stale", "applied"]
    assert table.verify() == "identical"


def test_a_table_with_nothing_due_writes_nothing(cluster):
    table = cluster.create(COLUMNS, expires="until", shards=1)
    table.upsert([{"id": 1, "until": after(3600)}, {"id": 2, "until": after(-1)}])
    eventually(lambda: table.ids() == [1])
    idle = table.query()["snapshot"]
    time.sleep(2.5)
    assert table.query()["snapshot"] == idle


@pytest.fixture
def skewable(tmp_path):
    """Gives a cluster, and a function that shifts one node's wall clock."""
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if not library:
        pytest.skip("needs libfaketime")

    def shift(node, offset):
        (tmp_path / "next").write_text(offset)
        (tmp_path / "next").replace(tmp_path / f"{node.name}.clock")

    cluster = Cluster(tmp_path / "cluster")
    for node in cluster.nodes:
        shift(node, "+0")
        node.launcher = ["env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={tmp_path / node.name}.clock",
                         "FAKETIME_DONT_FAKE_MONOTONIC=1", "FAKETIME_CACHE_DURATION=1", "NO_FAKE_STAT=1"]
    with cluster:
        yield cluster, shift
    # libfaketime leaves these behind in a process that is killed.
    for node in cluster.nodes:
        for name in ("faketime_shm", "sem.faketime_sem"):
            Path(f"/dev/shm/{name}_{node.process.pid}").unlink(missing_ok=True)


def test_one_wrong_clock_or_lost_node_neither_hastens_nor_stops_expiry(skewable):
    cluster, shift = skewable
    wrong, live = cluster.nodes[1], list(range(30))
    # Each node leads a shard of each table, and is the only replica of one.
    tables = [cluster.create(COLUMNS, expires="until", shards=3, replicas=replicas) for replicas in (3, 1)]
    for table in tables:
        table.upsert({"id": key, "until": after(86_400)} for key in live)

    def only_due_rows_expire(tables):
        due = time.time() + 2
        rows = [{"id": key, "until": after(2)} for key in range(100, 130)]
        for table in tables:
            eventually(lambda table=table: table.upsert(rows) is None)
        for table in tables:
            while (count := eventually(lambda table=table: table.query(count=True))["total"]) > len(live):
                assert count == len(live) + len(rows) or time.time() >= due
                assert time.time() < due + 30
                time.sleep(0.1)
            assert time.time() >= due and eventually(table.ids) == live

    for offset in ("+5y", "-5y"):
        shift(wrong, offset)
        only_due_rows_expire(tables)
    assert "clocks disagree" in wrong.log.read_text()
    shift(wrong, "+5y")
    cluster.nodes[2].kill()
    only_due_rows_expire(tables[:1])
