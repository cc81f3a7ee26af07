"""The way back from the loss of a majority."""

import subprocess

from harness import BINARY, Cluster, eventually
from operating import filled, holders, members, refusal, refused_start, restart, settle


def recover(node, *flags):
    command = [BINARY, "recover", "--data-dir", node.data_dir, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def contents(node):
    """All but the log, whose torn tail is cut off by whoever opens it."""
    paths = [node.data_dir / "identity", node.data_dir / "catalog", *node.data_dir.glob("shards/*/*")]
    return {path: path.read_bytes() for path in paths}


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

    untouched = contents(survivor)
    plan = recover(survivor)
    assert plan.returncode != 0
    assert plan.stdout.count("ALL ROWS") == 2
    assert "n2, n3" in plan.stdout
    assert contents(survivor) == untouched
    assert recover(survivor, "--yes").returncode == 0
    restart(survivor)
    for abandoned in own_cluster.nodes[1:]:
        abandoned.start()

    assert table.rows(limit=1000) == before["rows"]
    assert 0 < len(scattered.ids()) < 300
    assert list(members(survivor)) == ["n1"]
    assert refusal(lambda: table.query(snapshot=before["snapshot"])).code in ("invalid_argument", "snapshot_expired")
    assert refusal(lambda: table.query(after=lost["after"])).code == "invalid_argument"
    assert table.write([{"upsert": {"id": 1}}])["results"][0]["version"] > lost["results"][0]["version"]
    scattered.upsert({"id": i} for i in range(300))
    own_cluster.join()
    settle(survivor)
    assert holders(table) == [{"n1", "n4"}] * 2
    assert table.verify() == "identical"


def test_each_shard_is_taken_from_the_survivor_that_has_most_of_it(tmp_path, rng):
    with Cluster(tmp_path, size=5) as cluster:
        table, (heir, *donors) = filled(cluster, rng, rows=1000, shards=10), cluster.nodes[:4]
        table.flush()
        heir.kill()
        elsewhere = table.via(donors[0])
        eventually(lambda: elsewhere.call("POST", "/columns", {"name": "late", "type": "bool"}) is not None)
        elsewhere.delete(range(100))
        before = elsewhere.rows(limit=1000)
        assert "in use" in recover(heir, "--also", donors[0].data_dir).stderr
        cluster.kill()

        assert "ALL ROWS" in recover(heir).stdout
        untouched = [contents(donor) for donor in donors]
        result = recover(heir, "--yes", *(f"--also={donor.data_dir}" for donor in donors))
        assert (result.returncode, result.stdout.count("no acknowledged write")) == (0, 10), result.stderr
        assert [contents(donor) for donor in donors] == untouched
        assert "another cluster" in recover(heir, "--also", donors[0].data_dir).stderr
        restart(heir)
        assert table.rows(limit=1000) == before


def test_an_interrupted_recovery_keeps_the_node_down_until_it_is_run_again(own_cluster, rng):
    table, survivor = filled(own_cluster, rng), own_cluster.nodes[0]
    before = table.rows(limit=1000, replica="n1")
    own_cluster.kill()
    obstacle = survivor.data_dir / "catalog.next"
    obstacle.unlink(missing_ok=True)
    obstacle.mkdir()
    assert recover(survivor, "--yes").returncode != 0
    obstacle.rmdir()
    assert "interrupted" in refused_start(survivor)
    assert recover(survivor, "--yes").returncode == 0
    restart(survivor)
    assert table.rows(limit=1000) == before
