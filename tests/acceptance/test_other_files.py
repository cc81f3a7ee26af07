"""Wherever Lockstep deletes or overwrites, it touches only what it made or was told to replace."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, Cluster, Node, Table, eventually
from operating import filled, refusal, restart, stop

ROOT = Path(__file__).resolve().parents[2]
THEIRS = "somebody else's"


def plant(root, names):
    paths = [root / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(THEIRS)
        # Old enough for a lease that has run out.
        os.utime(path, (1e9, 1e9))
    return paths


def harmed(paths):
    return [path for path in paths if not path.is_file() or path.read_text() != THEIRS]


def test_a_backup_leaves_other_files_in_its_folder_alone(tmp_path, rng):
    store, md5 = tmp_path / "store", hashlib.md5(THEIRS.encode()).hexdigest()
    theirs = plant(store, ["files/invoice.pdf", f"files/{md5}", f"files/2024/{md5}", "leases/office.txt", "leases/backup-plan",
                           "leases/old/sweep-0123456789abcdef", "backups/notes.txt", "backups/monday", "backups/2024/notes", "readme"])
    # What macOS leaves, and a name in Latin-1.
    theirs += plant(store, [f"{folder}/{name}" for folder in ("files", "leases", "backups") for name in ("Icon\r", "caf\udce9.pdf")])
    (store / "leases/office.txt").touch()
    with Cluster(tmp_path / "cluster", 1, ["--backup-url", store.as_uri()]) as cluster:
        table = filled(cluster, rng)
        backup = table.call("POST", "/backups", {})["backup"]
        assert [listed["backup"] for listed in table.node.call("GET", "/v1/backups")["backups"]] == [backup]
        for name in ("notes.txt", "monday"):
            assert refusal(table.node.call, "DELETE", f"/v1/backups/{name}").code in ("not_found", "invalid_argument")
        table.node.call("DELETE", f"/v1/backups/{backup}")
    assert harmed(theirs) == []
    # Nor did they keep the backup's own files from being freed.
    assert {path for path in store.rglob("*") if path.is_file()} == set(theirs)


@pytest.mark.parametrize("name", ["scratch/draft.txt", "shards/7/pottery.jpg", "catalog", "identity", "raft/plans.txt",
                                  "raft/incoming/letter.txt", "events", "events/db", "catalog.next", "identity.next", "notes.txt"])
def test_a_node_leaves_other_files_in_its_data_directory_alone_or_refuses_it(tmp_path, name):
    node = Node(tmp_path, "n1")
    theirs = plant(node.data_dir, [name])
    node.start()
    try:
        eventually(lambda: node.process.poll() is not None or node.send("GET", "/readyz")[0] == 200)
        if node.process.poll() is None:
            Table(node, "t").call("PUT", "", {"columns": [{"name": "id", "type": "int64"}], "key": ["id"]})
            Table(node, "t").call("DELETE", "")
            stop(node)
            restart(node)
        else:
            assert name != "notes.txt" and node.process.returncode == 1
            assert str(node.data_dir) in node.log.read_text().splitlines()[-1]
    finally:
        node.kill()
    assert harmed(theirs) == []


def test_an_export_replaces_only_the_file_that_it_is_given(cluster, rng, tmp_path):
    table, theirs = filled(cluster, rng), plant(tmp_path, [".export-abc123", "private.jsonl"])
    private, link, pipe = theirs[1], tmp_path / "link.jsonl", tmp_path / "pipe.jsonl"
    private.chmod(0o600)
    link.symlink_to(private)
    os.mkfifo(pipe)
    assert table.node.cli("export", table.name, private, "--filter", "absent = 1").returncode == 1
    assert "regular file" in table.node.cli("export", table.name, pipe).stderr
    assert harmed(theirs) == [] and pipe.is_fifo()

    assert table.node.cli("export", table.name, link).returncode == 0
    assert (link.is_symlink(), private.stat().st_mode & 0o777, len(private.read_text().splitlines())) == (True, 0o600, 300)
    assert harmed(theirs) == [private] and set(tmp_path.iterdir()) == {*theirs, link, pipe}


@pytest.mark.parametrize("source", ["rows.csv", "soft.csv", "hard.csv", "-"])
def test_rejects_never_overwrite_the_file_that_is_loaded(cluster, tmp_path, source):
    (rows := tmp_path / "rows.csv").write_text("id\n1\n")
    (tmp_path / "soft.csv").symlink_to(rows)
    (tmp_path / "hard.csv").hardlink_to(rows)
    with open(rows) as stdin:
        command = [BINARY, "load", "rejecting", source, "--rejects", rows, "--url", f"http://{cluster.nodes[0].address}"]
        ended = subprocess.run(command, stdin=stdin, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert "would overwrite" in ended.stderr and rows.read_text() == "id\n1\n"


def test_packing_an_image_empties_only_a_folder_that_it_filled(tmp_path):
    command = [shutil.copy(ROOT / "cluster/pack.sh", tmp_path), shutil.which("true")]
    for _ in range(2):
        subprocess.run(command, check=True)
    theirs = plant(tmp_path, ["rootfs/data/identity"])
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 1 and "data/identity" in ended.stderr and harmed(theirs) == []
