"""Each way of installing gives something that runs outside the checkout."""

import email
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from harness import BINARY

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def assert_runs_the_demo(binary, folder):
    assert run(binary, "demo", cwd=folder).count("with the same bits") == 3


def test_cargo_installs_the_last_commit(tmp_path):
    # A debug build in the checkout's target folder reuses the dependencies that `cargo test` compiled, given the same flags.
    run("cargo", "install", "--git", ROOT.as_uri(), "lockstep", "--locked", "--debug", "--root", tmp_path,
        "--target-dir", ROOT / "target", "--config", ROOT / ".cargo/config.toml", cwd=tmp_path)
    assert_runs_the_demo(tmp_path / "bin/lockstep", tmp_path)


def test_the_release_archive(tmp_path):
    archive = run(ROOT / "packaging/archive.sh", "out", cwd=tmp_path, env={**os.environ, "LOCKSTEP_BIN": BINARY}).strip()
    run("sha256sum", "--check", f"{archive}.sha256", cwd=tmp_path / "out")
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="tar")
    [top] = tmp_path.glob("lockstep-*")
    assert all((top / name).stat().st_size for name in ("README.md", "LICENSE", "docs/loading.md", "completions/lockstep.zsh"))
    assert "Tokio Contributors" in (top / "THIRD-PARTY-LICENSES").read_text(errors="replace")
    assert_runs_the_demo(top / "lockstep", tmp_path)


def test_the_wheel_runs_an_example_in_a_clean_environment(cluster, tmp_path):
    # By default the wheel is built from the source distribution, so that is tested too.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT / "clients/python")
    [wheel] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "clean")
    python = tmp_path / "clean/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", wheel)
    example = shutil.copy(ROOT / "examples/catalogue_sync.py", tmp_path)
    assert "equals its source" in run(python, "-I", example, "--url", f"http://{cluster.nodes[0].address}", cwd=tmp_path)

    [metadata] = (email.message_from_bytes(path.read_bytes()) for path in tmp_path.glob("clean/lib/*/*/lockstep_client-*/METADATA"))
    assert run(BINARY, "--version").split()[1] == metadata["version"]
    assert metadata.get_payload() and all(metadata[field] for field in ("summary", "license-expression", "keywords", "classifier", "requires-python"))
    assert list(tmp_path.glob("clean/lib/*/site-packages/lockstep/py.typed"))


def test_every_crate_has_its_metadata():
    crates = json.loads(run("cargo", "metadata", "--no-deps", "--format-version", "1", cwd=ROOT))["packages"]
    fields = ("description", "license", "readme", "keywords", "categories", "rust_version")
    public = [crate for crate in crates if crate["publish"] != []]
    assert public and [(crate["name"], field) for crate in public for field in fields if not crate[field]] == []
