"""Starts real Lockstep nodes on loopback for a benchmark, and removes them and their data afterwards."""

import itertools
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from bench.shared import ROOT

BINARY = Path(os.environ.get("LOCKSTEP_BIN", ROOT / "target/release/lockstep")).resolve()

# Below the ephemeral range, so that an outgoing connection cannot take a stopped node's port.
_ports = itertools.count(10_000 + os.getpid() % 100 * 100)


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port := next(_ports))):
                return port


def wait_until(done: Callable[[], object], what: str, seconds: float = 120, pause: float = 0.01) -> None:
    """Polls through refused connections."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if done():
                return
        except OSError:
            pass
        time.sleep(pause)
    raise SystemExit(f"gave up after {seconds} s waiting for {what}")


def memory_bytes(pid: int, field: str = "VmRSS") -> int:
    """A line of the process's status: VmRSS is all that is resident, RssAnon leaves out mapped files."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, those that have ended too. The clock's id is the one that `clock_getcpuclockid` gives on Linux."""
    return time.clock_gettime(~pid << 3 | 2)


class Node:
    process: subprocess.Popen[bytes]

    def __init__(self, root: Path, name: str) -> None:
        self.name, self.data_dir, self.log = name, root / name, root / f"{name}.log"
        self.address, self.peer_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.url = f"http://{self.address}"
        self.flags: list[str] = []

    def start(self) -> None:
        where = ["--data-dir", str(self.data_dir), "--listen", self.address, "--peer-listen", self.peer_address]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([BINARY, "serve", "--name", self.name, *where, *self.flags], stdout=log, stderr=log)

    def wait_ready(self) -> None:
        def ready() -> bool:
            if self.process.poll() is not None:
                raise SystemExit(f"{self.name} exited: {self.log.read_text()[-1000:]}")
            with urllib.request.urlopen(f"{self.url}/readyz"):
                return True

        wait_until(ready, f"{self.name} to be ready")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, size: int = 3, flags: Sequence[str] = ()) -> None:
        self._directory, self._flags = tempfile.TemporaryDirectory(prefix="lockstep-bench-"), flags
        self.nodes = [Node(Path(self._directory.name), f"n{number + 1}") for number in range(size)]

    def __enter__(self) -> Self:
        for node in self.nodes:
            node.flags = ["--peers", ",".join(peer.peer_address for peer in self.nodes), *self._flags]
            node.start()
        try:
            for node in self.nodes:
                node.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.kill()
        self._directory.cleanup()

    @property
    def urls(self) -> list[str]:
        return [node.url for node in self.nodes]

    def join(self) -> Node:
        node = Node(Path(self._directory.name), f"n{len(self.nodes) + 1}")
        node.flags = ["--join", self.nodes[0].peer_address, *self._flags]
        node.start()
        self.nodes.append(node)
        node.wait_ready()
        return node
