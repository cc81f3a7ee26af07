"""What is fetched or built once and then kept: packages, peers and their indexes."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.shared import ROOT, report

CACHE = Path(os.environ.get("LOCKSTEP_BENCH_CACHE", Path.home() / ".cache" / "lockstep-bench"))


def install(*modules: str) -> None:
    """Installs bench/requirements.txt into this interpreter's environment, if one of these modules is missing."""
    if not all(map(importlib.util.find_spec, modules)):
        subprocess.run([sys.executable, "-m", "pip", "install", "-r", ROOT / "bench/requirements.txt"], check=True)
        importlib.invalidate_caches()


def conda_install(package: str, version: str) -> Path:
    """The prefix under which a package of conda-forge is cached."""
    prefix = CACHE / package
    if not any(prefix.glob(f"conda-meta/{package}-{version}-*.json")):
        if not shutil.which("micromamba"):
            raise SystemExit(f"installing {package} needs micromamba on the PATH")
        subprocess.run(["micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", f"{package}={version}"], check=True)
    return prefix


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The directory that `build` fills, unless it has before. For builds whose time is not measured."""
    if not (CACHE / name).exists():
        report.progress(f"building {name}")
        with TemporaryDirectory(dir=CACHE) as partial:
            (directory := Path(partial) / name).mkdir()
            build(directory)
            directory.rename(CACHE / name)
    return CACHE / name


def copy_of_cached(name: str, build: Callable[[Path], object], scratch: Path) -> Path:
    copy = shutil.copytree(cached(name, build), scratch / name)
    os.sync()
    return copy
