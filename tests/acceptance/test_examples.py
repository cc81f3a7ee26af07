"""The programs in `examples/`, run as their headers say."""

import json
import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_hybrid_search_finds_by_meaning(cluster):
    question = "a poisonous serpent with a rattle"
    found = output(sys.executable, EXAMPLES / "hybrid_search.py", question, "--url", f"http://{cluster.nodes[0].address}")
    assert len(found) == 5 and "rattlesnake" in found[0], found
    # Only the vectors can have found a snake whose definition has none of the question's words.
    assert any("snake" in line and not re.search("poison|serpent|rattl", line) for line in found), found


def test_the_catalogue_ends_equal_to_its_source(cluster):
    assert "equals its source" in output(sys.executable, EXAMPLES / "catalogue_sync.py", "--url", f"http://{cluster.nodes[1].address}")[0]


def test_java(cluster):
    write, contains, search = map(json.loads, output("java", EXAMPLES / "java/Notes.java", f"http://{cluster.nodes[2].address}"))
    assert [result["status"] for result in write["results"]] == ["applied"] * 2
    assert (contains["contains"], [row["id"] for row in search["rows"]]) == ([True, False], [2])
