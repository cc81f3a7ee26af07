"""Installs Meilisearch from conda-forge, starts it on loopback without analytics, and removes it afterwards."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from bench.shared import report
from bench.shared.cache import conda_install
from bench.shared.driver import http
from bench.shared.nodes import free_port, wait_until

VERSION = "1.5.1"


class Meilisearch:
    name = f"Meilisearch {VERSION}"

    def __enter__(self) -> Self:
        binary, address = conda_install("meilisearch", VERSION) / "bin/meilisearch", f"127.0.0.1:{free_port()}"
        self._directory = tempfile.TemporaryDirectory(prefix="lockstep-bench-meilisearch-")
        self.url = f"http://{address}"
        # At its default level it logs every request.
        command = [str(binary), "--no-analytics", "--http-addr", address, "--log-level", "WARN"]
        with Path(self._directory.name, "log").open("wb") as log:
            self.process = subprocess.Popen(command, cwd=self._directory.name, stdout=log, stderr=log)
        try:
            wait_until(lambda: http("GET", f"{self.url}/health"), "Meilisearch to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._directory.cleanup()

    def load(self, index: str, rows: Sequence[Mapping[str, object]], settings: Mapping[str, object]) -> None:
        self._finish(http("PATCH", f"{self.url}/indexes/{index}/settings", settings))
        self._finish(http("POST", f"{self.url}/indexes/{index}/documents?primaryKey=id", rows))

    def search(self, index: str, query: str, limit: int) -> list[int]:
        request = {"q": query, "limit": limit, "attributesToRetrieve": ["id"]}
        return [hit["id"] for hit in http("POST", f"{self.url}/indexes/{index}/search", request)["hits"]]

    def _finish(self, enqueued: dict[str, Any]) -> None:
        task = f"{self.url}/tasks/{enqueued['taskUid']}"
        wait_until(lambda: http("GET", task)["finishedAt"], "Meilisearch to index", seconds=1800)
        report.require(http("GET", task)["status"] == "succeeded", f"Meilisearch, {http('GET', task)['error']}")
