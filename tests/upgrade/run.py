"""Upgrades a real cluster of the last release to this build, one node at a time and under load.

    cargo build --release && python tests/upgrade/run.py

It needs the packages of tests/requirements.txt and the Python client. The first run builds the last release from git.

| file | holds | extend it when a change adds |
|---|---|---|
| `load.py` | the tables, and the writes and reads that never stop | an op, or a kind of table |
| `every_state.py` | what must hold in each mix of builds | a request, a peer message or a file that old nodes meet |
| `levels.py` | what must wait for the new level, and what holds once it is there | anything behind the feature level |

After a release, set `COMMIT` and `LEVEL` in `last_release.py`, and delete the gates of that level from `levels.py`.
`Level`, `NewBackups` and `OldBinary` hold for any rise: leave them out of `GATES` until the next level exists.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "acceptance"))

import every_state
import last_release
import levels
from load import Load
from mixed_cluster import MixedCluster


def upgrade(cluster: MixedCluster, load: Load) -> None:
    checks = [check(cluster) for check in every_state.CHECKS]
    gates = [gate(cluster) for gate in levels.GATES]
    started = time.monotonic()

    def examine(state: str) -> None:
        print(f"{time.monotonic() - started:4.0f} s  {state}: {cluster.builds()}", flush=True)
        cluster.wait_until_every_node_leads()
        for check in checks:
            check.run()
        load.check()

    def examine_mixed(state: str) -> None:
        examine(state)
        for gate in gates:
            gate.while_mixed()

    examine("before the upgrade")
    # A node that stops hands over the catalog, so an old node leads it after the first step. With the voters going
    # first, a new one does before the last.
    first, second, third, last = cluster.voters_first()
    for node, binary, state in [(first, cluster.new, "upgraded"), (second, cluster.new, "upgraded"), (second, cluster.old, "rolled back"),
                                (second, cluster.new, "upgraded again"), (third, cluster.new, "upgraded")]:
        cluster.swap(node, binary)
        examine_mixed(f"{node.name} {state}")
    assert cluster.voters_first()[-1] is last, "the catalog's voters changed"
    cluster.swap(last, cluster.new)
    for gate in gates:
        gate.once_upgraded()
    examine("after the upgrade")


def main() -> None:
    parser = argparse.ArgumentParser(description="Upgrades a cluster of the last release under load.")
    parser.add_argument("--old-binary", type=Path, help=f"default: commit {last_release.COMMIT}, built once and kept under target/")
    parser.add_argument("--new-binary", type=Path, default=os.environ.get("LOCKSTEP_BIN", last_release.TARGET / "release/lockstep"),
                        help="default: LOCKSTEP_BIN, or the release build")
    arguments = parser.parse_args()
    for binary in filter(None, [arguments.old_binary, arguments.new_binary]):
        if not binary.is_file():
            parser.error(f"{binary} does not exist")
    old, new = arguments.old_binary or last_release.binary(), arguments.new_binary
    # So that the nodes are stopped then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = Path(tempfile.mkdtemp(prefix="lockstep-upgrade-"))
    print(f"The nodes' files and logs are in {root}, which stays if a check fails.", flush=True)
    with MixedCluster(root, str(old.resolve()), str(new.resolve())) as cluster, Load(cluster) as load:
        upgrade(cluster, load)
    shutil.rmtree(root)
    print(f"Passed: {load.requests()} requests under way, with no failure, lost write or changed answer.")


if __name__ == "__main__":
    main()
