"""Short runs of `lockstep-bench`, which checks every answer that it gets, and the comparisons' command. Nothing here asserts a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BINARY

ROOT = Path(__file__).resolve().parents[2]
KINDS = {
    "a": {"read", "update"},
    "b": {"read", "update"},
    "c": {"read"},
    "d": {"read", "insert"},
    "e": {"scan", "insert"},
    "f": {"read", "read-modify-write"},
    "write": {"update"},
    "text": {"text"},
    "vector": {"vector"},
    "hybrid": {"hybrid"},
    "churn": {"update", "text", "vector"},
}


def bench(cluster, *arguments):
    urls = ",".join(f"http://{node.address}" for node in cluster.nodes)
    command = [Path(BINARY).with_name("lockstep-bench"), *arguments, "--url", urls, "--rows", "2000", "--dimensions", "16", "--seconds", "1"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("workload", KINDS)
def test_each_workload_gets_right_answers(cluster, workload):
    result = bench(cluster, workload, "--json")
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)["run"]
    assert (run["failed"], run["wrong"], set(run["latency_ms"])) == (0, 0, KINDS[workload])
    assert sum(kind["count"] for kind in run["latency_ms"].values()) == run["succeeded"]


def test_a_fixed_rate_accounts_for_every_request_that_was_due(cluster):
    run = json.loads(bench(cluster, "a", "--json", "--rate", "200", "--keys", "uniform").stdout)["run"]
    assert run["succeeded"] + run["not_started"] == 200


def test_it_leaves_an_existing_table_alone(cluster):
    table = cluster.create({"id": "int64"})
    table.upsert([{"id": 1}])
    result = bench(cluster, "a", "--table", table.name)
    assert (result.returncode, "exists" in result.stderr, table.ids()) == (1, True, [1])


def test_the_comparisons_are_one_command_and_answer_to_their_script_names(tmp_path):
    def python(*arguments, cwd=ROOT):
        # With -S no installed package can be imported, and the listing must need none.
        return subprocess.run([sys.executable, "-S", *arguments], cwd=cwd, capture_output=True, text=True, timeout=60, check=False)

    listing = python("-m", "bench")
    summaries = dict(line.split(maxsplit=1) for line in listing.stdout.splitlines() if line.startswith("  "))
    assert (listing.returncode, "etcd" in summaries["keys"]) == (0, True)
    assert {path.stem for path in ROOT.glob("bench/[a-z]*.py")} <= set(summaries)

    unknown = python("-m", "bench", "failovr")
    assert (unknown.returncode, "`failovr`. Did you mean `failover`?" in unknown.stderr) == (2, True)

    for result in (python("-m", "bench", "keys", "--help"), python(ROOT / "bench/keys.py", "--help", cwd=tmp_path)):
        assert (result.returncode, result.stdout.startswith("usage: python -m bench keys [-h]")) == (0, True), result.stderr
