"""Starts conda-forge's PostgreSQL, with pgvector, on loopback. Its one user is `bench`."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bench.shared.cache import CACHE
from bench.shared.nodes import free_port

PREFIX = CACHE / "pgvector"


def initialize(directory: Path) -> None:
    run("initdb", "--pgdata", directory, "--username", "bench", "--auth", "trust")


@contextmanager
def serve(directory: Path, settings: Mapping[str, str]) -> Iterator[int]:
    """Gives the port."""
    port = free_port()
    every = {"port": port, "listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}
    options = " ".join(f"-c {name}={value}" for name, value in every.items())
    run("pg_ctl", "start", "--pgdata", directory, "--log", directory / "server.log", "--options", options)
    try:
        yield port
    finally:
        run("pg_ctl", "stop", "--pgdata", directory, "--timeout", "600")


def run(name: str, *arguments: str | Path) -> None:
    if not PREFIX.exists():
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", PREFIX, "-c", "conda-forge", "postgresql", "pgvector"], check=True)
    # PostgreSQL does not run as root, so root runs it under another user id in a user namespace.
    as_user = ["unshare", "--user", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    subprocess.run([*as_user, PREFIX / "bin" / name, *arguments], check=True, stdout=subprocess.DEVNULL)
