"""Runs the fault harness on fixed seeds, and shows that its checkers catch planted bugs."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import BINARY

ROOT = Path(__file__).parents[2]
HARNESS = Path(BINARY).with_name("lockstep-faults")
EVERY_FAULT = {"kill", "kill-all", "pause", "restart", "partition", "one-way", "bridge", "delay", "drop", "clock-jump",
               "flush", "compact", "index", "replicas", "split", "join", "remove"}


def run(out, binary, *arguments, bug=""):
    """Gives the finished process, and the verdict of each seed."""
    result = subprocess.run([HARNESS, "--binary", binary, "--out", out, *arguments], capture_output=True, text=True,
                            env={**os.environ, "LOCKSTEP_PLANTED_BUG": bug}, check=False)
    assert (out / "summary.json").exists(), result.stderr
    return result, json.loads((out / "summary.json").read_text())


def faults_of(verdicts):
    return {kind for verdict in verdicts for kind in verdict["faults"]}


@pytest.fixture(scope="module")
def planted():
    if built := os.environ.get("LOCKSTEP_PLANTED_BIN"):
        return built
    subprocess.run(["cargo", "build", "--workspace", "--features", "planted-bugs", "--bin", "lockstep-planted"], cwd=ROOT, check=True)
    return ROOT / "target/debug/lockstep-planted"


def test_fixed_seeds_pass_under_every_fault(tmp_path):
    # The variable is set to show that a release ignores it.
    result, verdicts = run(tmp_path, BINARY, "--seeds", "1-12", "--jobs", "2", bug="bm25-counts-hidden-rows")
    assert result.returncode == 0, result.stdout
    assert (len(verdicts), faults_of(verdicts)) == (12, EVERY_FAULT)
    assert "<svg" in (tmp_path / "seed-1/report.html").read_text()
    years = {line[:4] for log in tmp_path.glob("seed-*/*.log") for line in log.read_text().splitlines() if line[:4].isdigit()}
    assert len(years) > 1, "the nodes' clocks did not jump"


def test_the_compose_cluster_passes_with_its_network_cut(tmp_path):
    result, verdicts = run(tmp_path, BINARY, "--compose", ROOT / "docker-compose.yml", "--seeds", "1", "--seconds", "15")
    assert result.returncode == 0, result.stdout
    assert "partition" in faults_of(verdicts)


@pytest.mark.parametrize(("bug", "faults", "check"), [
    ("read-skips-read-index", "partition,delay", "linearizable"),
    ("ack-before-fsync", "kill-all", "no_lost_write"),
    ("compaction-loses-bitmap", "compact", "no_returned_row"),
    ("bm25-counts-hidden-rows", "flush", "text_answers"),
    ("snapshot-forgets-request-ids", "kill,flush", "applied_once"),
    ("split-drops-tombstones", "split", "feed"),
    ("feed-skips-deletes", "flush", "feed"),
])
def test_a_planted_bug_is_caught(tmp_path, planted, bug, faults, check):
    # Real processes interleave anew in each run, so a bug may need several seeds. Every third keeps no slack in its logs.
    for seed in range(3, 46, 3):
        result, [verdict] = run(tmp_path, planted, "--seeds", str(seed), "--faults", faults, "--seconds", "6", "--requests", "500", bug=bug)
        if check in {violation["check"] for violation in verdict["violations"]}:
            assert result.returncode == 1
            return
    pytest.fail(f"{check} never failed: {result.stdout}")


def test_the_planted_build_passes_with_no_bug_chosen(tmp_path, planted):
    result, _ = run(tmp_path, planted, "--seeds", "3", "--faults", "partition,delay,kill-all,kill,compact,flush,split", "--requests", "500")
    assert result.returncode == 0, result.stdout
