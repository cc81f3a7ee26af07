"""The binary of the last release, built from git and kept under target/."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

COMMIT = "b7a94b2"
LEVEL = 1

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


def binary() -> Path:
    kept = TARGET / "upgrade" / f"lockstep-{COMMIT}"
    if not kept.exists():
        print(f"Building {COMMIT}, which takes some minutes.", flush=True)
        kept.parent.mkdir(parents=True, exist_ok=True)
        # Outside the checkout, or cargo would also read today's .cargo/config.toml.
        with tempfile.TemporaryDirectory(prefix="lockstep-release-") as source:
            archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            subprocess.run(["cargo", "build", "--locked", "--release", "--package", "lockstep", "--target-dir", "target"],
                           cwd=source, check=True)
            Path(shutil.copy(Path(source, "target/release/lockstep"), kept.with_suffix(".partial"))).rename(kept)
    return kept
