"""Starts three members of Debian's etcd on loopback, with its default timeouts and fsync, and removes them afterwards."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from bench.shared.cache import CACHE
from bench.shared.driver import http
from bench.shared.nodes import free_port, wait_until

# The most that etcd suggests. At the default of 2 GiB a long run could raise its space alarm.
QUOTA_BYTES = 8 << 30


def install() -> str:
    """The etcd on the PATH, or else Debian's package, unpacked without root."""
    home = CACHE / "etcd"
    if found := shutil.which("etcd") or shutil.which("etcd", path=home / "usr/bin"):
        return found
    home.mkdir(parents=True, exist_ok=True)
    subprocess.run(["apt-get", "download", "etcd-server"], cwd=home, check=True)
    subprocess.run(["dpkg", "--extract", next(home.glob("*.deb")), home], check=True)
    return str(home / "usr/bin/etcd")


class Member:
    process: subprocess.Popen[bytes]

    def __init__(self, root: Path, name: str) -> None:
        self.name, self.data_dir, self.log = name, root / name, root / f"{name}.log"
        self.url, self.peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.founders = ""

    def start(self) -> None:
        flags = {
            "name": self.name,
            "data-dir": self.data_dir,
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": self.founders,
            "quota-backend-bytes": QUOTA_BYTES,
            "logger": "zap",
            "log-level": "error",
        }
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([install(), *(f"--{flag}={value}" for flag, value in flags.items())], stdout=log, stderr=log)

    def wait_ready(self) -> None:
        def ready() -> bool:
            if self.process.poll() is not None:
                raise SystemExit(f"{self.name} exited: {self.log.read_text()[-1000:]}")
            return bool(http("GET", f"{self.url}/health")["health"] == "true")

        wait_until(ready, f"etcd's {self.name} to be ready")

    def leads(self) -> bool:
        status = http("POST", f"{self.url}/v3/maintenance/status", {})
        return bool(status.get("leader") == status["header"]["member_id"])

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Etcd:
    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="lockstep-bench-etcd-")
        self.nodes = [Member(Path(self._directory.name), f"e{number}") for number in (1, 2, 3)]
        self.urls = [node.url for node in self.nodes]

    def __enter__(self) -> Self:
        for node in self.nodes:
            node.founders = ",".join(f"{peer.name}={peer.peer_url}" for peer in self.nodes)
            node.start()
        try:
            for node in self.nodes:
                node.wait_ready()
            self.name = f"etcd {http('GET', f'{self.urls[0]}/version')['etcdserver']}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.kill()
        self._directory.cleanup()
