"""Runs the examples of the manual against a real node, and compares what they print with what it shows."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, Node

DOCS = Path(__file__).resolve().parents[2] / "docs"
DEFAULT_ADDRESS = "127.0.0.1:7400"
EXAMPLE = re.compile(r"^```sh\n(.*?)^```\n(?:```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
END = "--- end of example ---\n"


@pytest.fixture
def node(tmp_path):
    running = Node(tmp_path, "n1")
    running.start()
    try:
        running.wait_ready()
        yield running
    finally:
        running.kill()


@pytest.mark.parametrize("page", ["api.md", "querying.md", "expressions.md", "recipes.md", "growing.md", "consistency.md", "loading.md", "command-line.md"])
def test_examples_print_what_the_page_shows(node, page, tmp_path):
    examples = EXAMPLE.findall((DOCS / page).read_text())
    assert examples
    # One shell runs them all, since later examples use the variables of earlier ones.
    script = "".join(f"{commands}echo '{END.strip()}'\n" for commands, _ in examples)
    script = script.replace(DEFAULT_ADDRESS, node.address)
    environment = {**os.environ, "PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}", "LOCKSTEP_URL": f"http://{node.address}"}
    shell = subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=environment,
                           capture_output=True, text=True, timeout=120, check=False)
    for (commands, expected), printed in zip(examples, shell.stdout.split(END), strict=False):
        assert printed == expected, commands + shell.stderr
    assert shell.returncode == 0, shell.stderr
