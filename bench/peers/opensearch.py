"""Installs OpenSearch from conda-forge, starts three nodes on loopback with its shipped JVM options, and removes them afterwards."""

import json
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from bench.shared.cache import conda_install
from bench.shared.driver import http
from bench.shared.nodes import free_port, wait_until

VERSION = "3.5.0"
NAMES = ["o1", "o2", "o3"]


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class OpenSearch:
    name = f"OpenSearch {VERSION}"

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="lockstep-bench-opensearch-")
        self._root = Path(self._directory.name)
        self._ports = {name: (free_port(), free_port()) for name in NAMES}
        self.urls = [f"http://127.0.0.1:{port}" for port, _ in self._ports.values()]
        self.processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        try:
            installed = conda_install("opensearch", VERSION)
            # It writes into its own home, and must not run as root, whose cache another user cannot read.
            prefix = shutil.copytree(installed, self._root / "prefix", symlinks=True, copy_function=link_or_copy)
            self._root.chmod(0o755)
            for name in NAMES:
                self._start(name, prefix)
            wait_until(self._has_formed, "OpenSearch to form a cluster", seconds=600)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self._directory.cleanup()

    def _start(self, name: str, prefix: Path) -> None:
        home, own = prefix / "libexec/opensearch", self._root / name
        config = shutil.copytree(home / "config", own / "config")
        settings = {
            "cluster.name": self._root.name,
            "node.name": name,
            "path.data": str(own / "data"),
            "path.logs": str(own / "logs"),
            "network.host": "127.0.0.1",
            "http.port": self._ports[name][0],
            "transport.port": self._ports[name][1],
            "discovery.seed_hosts": [f"127.0.0.1:{port}" for _, port in self._ports.values()],
            "cluster.initial_cluster_manager_nodes": NAMES,
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (config / "opensearch.yml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in settings.items()))
        (config / "jvm.options").write_text((config / "jvm.options").read_text().replace("logs/", f"{own}/logs/"))
        for directory in (own / "logs", own / "tmp", home / "plugins"):
            directory.mkdir(exist_ok=True)
        user = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
        for path in (own, *own.rglob("*")):
            os.chown(path, user.pw_uid, -1)
        paths = {"OPENSEARCH_JAVA_HOME": prefix / "lib/jvm", "OPENSEARCH_PATH_CONF": config, "OPENSEARCH_TMPDIR": own / "tmp"}
        environment = {"PATH": os.defpath} | {variable: str(path) for variable, path in paths.items()}
        with (self._root / f"{name}.log").open("wb") as log:
            self.processes.append(
                subprocess.Popen([home / "bin/opensearch"], cwd=home, env=environment, user=user.pw_uid, stdout=log, stderr=log)
            )

    def _has_formed(self) -> bool:
        for name, process in zip(NAMES, self.processes, strict=True):
            if process.poll() is not None:
                raise SystemExit(f"{name} exited: {(self._root / f'{name}.log').read_text()[-2000:]}")
        return all(http("GET", f"{url}/_cluster/health?wait_for_nodes={len(NAMES)}")["number_of_nodes"] == len(NAMES) for url in self.urls)
