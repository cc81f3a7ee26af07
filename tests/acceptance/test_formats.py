"""Every build opens the data directories and backups in tests/fixtures, and gives the answers that their writer did."""

import json
import tarfile
from pathlib import Path

import pytest

from harness import Cluster, Table, eventually
from operating import holders, settle

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=sorted(path.name.removesuffix(".tar.xz") for path in FIXTURES.glob("*.tar.xz")))
def stored(request, tmp_path):
    """A node that is not started yet, and what is expected of the files beside it."""
    with tarfile.open(FIXTURES / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cluster = Cluster(tmp_path, size=1, flags=["--backup-url", f"file://{tmp_path}/backups"])
    return cluster, {**json.loads((tmp_path / "expected.json").read_text()), "format": request.param}


def assert_whole(table, answers, stale):
    """The answers hold as stored, and again once a compaction has read and rewritten every generation."""
    for step in (table.describe, table.compact):
        step()
        for answer in answers:
            reply = table.call("POST", answer["path"], answer["body"])
            assert answer["reply"]["rows"], answer["body"]
            assert (reply["rows"], reply.get("total")) == (answer["reply"]["rows"], answer["reply"].get("total")), answer["body"]
        assert table.statuses(stale) == ["stale"]
    assert "damaged" not in table.node.log.read_text()


def test_a_stored_data_directory_opens_whole(stored):
    cluster, expected = stored
    node = cluster.nodes[0]
    node.data_dir = cluster.root / "data"
    kinds = {path.name.split(".")[-1] for path in node.data_dir.glob("shards/*/*")}
    assert kinds >= {"MANIFEST", "arrow", "codebook", "codes", "hides", "keys", "requests", "text", "tombstones", "values", "zones"}
    with cluster:
        table = Table(node, "alias")
        assert table.call("POST", "/write", expected["remembered"]["body"])["results"] == expected["remembered"]["results"]
        assert_whole(table, expected["answers"], expected["stale"])
        if expected["format"] == "format-1":
            return
        assert table.call("POST", "/changes", {"since": table.call("GET", "/feeds/mirror")["since"], "limit": 1})["changes"]
        for name, answers in expected["notes"].items():
            notes = Table(node, name)
            assert_whole(notes, answers, [{"upsert": {"id": 0, "seq": 0}}])
            notes.upsert([{"id": 0, "seq": 9, "until": "2000-01-01T00:00:00Z"}])
            eventually(lambda notes=notes: notes.ids() == [1, 2])


def test_a_stored_backup_restores_whole(stored):
    cluster, expected = stored
    with cluster:
        node = cluster.nodes[0]
        node.call("POST", f"/v1/backups/{expected['backup']}/restore", {"table": "restored"})
        assert_whole(Table(node, "restored"), expected["backed_up"], expected["stale"])


def test_only_a_codebook_of_format_1_is_replaced(stored):
    cluster, expected = stored
    node = cluster.nodes[0]
    node.data_dir = cluster.root / "data"
    with cluster:
        table = Table(node, "things")
        epoch = table.describe()["indexes"][4]["codebook"]["epoch"]
        eventually(lambda: node.call("GET", "/v1/cluster")["feature_level"] > 1)
        assert eventually(lambda: table.describe()["indexes"][4]["recall"], 60)["all"] >= 0.95
        table.wait_indexed()
        assert table.describe()["indexes"][4]["codebook"]["epoch"] == epoch + (expected["format"] == "format-1")
        assert_whole(table, [answer for answer in expected["answers"] if "snapshot" in answer["body"]], expected["stale"])


def test_replicas_count_as_stated_in_format_1_only(stored):
    cluster, expected = stored
    node = cluster.nodes[0]
    node.data_dir = cluster.root / "data"
    with cluster:
        eventually(lambda: node.call("GET", "/v1/cluster")["feature_level"] > 1)
        node.call("POST", f"/v1/backups/{expected['backup']}/restore", {"table": "restored"})
        new = cluster.create({"id": "int64"})
        cluster.join()
        eventually(lambda: new.describe()["replicas"] == 2)
        settle(node)
        copies, shards = (1, 2) if expected["format"] == "format-1" else (2, 3)
        assert [len(nodes) for name in ("things", "restored") for nodes in holders(Table(node, name))] == [copies] * 2 * shards
