"""The commands other than `load`: what they reach, how they print, and how they fail."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import termios
from pathlib import Path

import pytest

from harness import BINARY, Table, columns_of, eventually, free_address, text_index, vector_index

WORDS = ["raft", "log", "delete", "bitmap", "shard", "replica", "snapshot"]


@pytest.fixture(scope="module")
def notes(cluster):
    columns = {"id": "int64", "title": "string", "body": "string", "year": "int64", "meta": "json", "emb": 2}
    table = cluster.create(columns, name="notes", indexes=[text_index("title"), text_index(), vector_index()])
    table.upsert({"id": key, "title": WORDS[key % 7], "body": " ".join(WORDS[key * step % 7] for step in range(1, 2 + key % 5)),
                  "year": 2000 + key % 25, "meta": {"colour": ["red", "blue"][key % 2]}, "emb": [key % 50, key // 50]} for key in range(2500))
    return table


@pytest.fixture
def cli(cluster):
    """Runs a command that must succeed, and gives the JSON values that it printed."""
    def run(*arguments):
        result = cluster.nodes[0].cli(*arguments)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]
    return run


def offline(*arguments, **options):
    return subprocess.run([BINARY, *arguments], capture_output=True, text=True, timeout=120, check=False, **options)


def on_terminal(node, *arguments, width=80, stdin=None):
    """All that a command shows on a terminal."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, width))
    shown = b""
    with subprocess.Popen([BINARY, *map(str, arguments), "--url", f"http://{node.address}"], env={**os.environ, "TERM": "xterm"},
                          stdin=terminal if stdin is None else stdin, stdout=terminal, stderr=terminal):
        os.close(terminal)
        with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):  # Linux ends a terminal with EIO.
            while chunk := reader.read(4096):
                shown += chunk
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("flags, request_body", [
    (["--limit", 5, "--offset", 3, "--select", "id,emb"], {"limit": 5, "offset": 3, "select": ["id", "emb"]}),
    (["--order-by", "year:desc,meta.colour", "--count"],
     {"order_by": [{"column": "year", "descending": True}, {"column": "meta.colour"}], "count": True}),
    (["--filter", "id IN $ids AND title = $t", "--param", "ids=[7,8,14]", "--param", "t=raft"],
     {"filter": "id IN $ids AND title = $t", "params": {"ids": [7, 8, 14], "t": "raft"}}),
    (["--text", "raft log", "--weight", "title=3"], {"text": {"query": "raft log", "weights": {"title": 3}}}),
    (["--text", "log sha", "--operator", "and", "--prefix", "--text-columns", "body"],
     {"text": {"query": "log sha", "operator": "and", "prefix": True, "columns": ["body"]}}),
    (["--text", '"log delete"', "--highlight=body", "--facet", "year:3,meta.colour"],
     {"text": {"query": '"log delete"'}, "highlight": {"columns": ["body"]},
      "facets": [{"column": "year", "limit": 3}, {"column": "meta.colour"}]}),
    (["--near", "-1,2.5", "-k", 20, "--offset", 15, "--exact"], {"vector": {"near": [-1, 2.5], "k": 20, "exact": True}, "offset": 15}),
    (["--near", "[3, 4]", "--vector-column", "emb", "--effort", 2, "--overfetch", 4, "--text", "shard"],
     {"vector": {"column": "emb", "near": [3, 4], "effort": 2, "overfetch": 4}, "text": {"query": "shard"}}),
], ids=["scan", "order", "params", "weights", "prefix", "page", "vector", "hybrid"])
def test_a_query_prints_what_the_api_answers(cli, notes, flags, request_body):
    [printed], answered = cli("query", "notes", *flags, "--format", "json"), notes.query(**request_body)
    assert answered["rows"] and printed.keys() == answered.keys()
    assert all(printed[part] == answered[part] for part in answered if part not in ("snapshot", "cursor"))
    assert cli("query", "notes", *flags) == answered["rows"]


def test_paging_by_cursor_and_to_the_end(cli, notes):
    [first] = cli("query", "notes", "--text", "raft", "--format", "json")
    assert first["rows"] + cli("query", "notes", "--text", "raft", "--cursor", first["cursor"]) == notes.rows(text={"query": "raft"}, limit=20)
    assert [row["id"] for row in cli("query", "notes", "--all")] == list(range(2500))


def test_explain_names_the_replica_and_the_pushed_limit(cli, notes):
    [reply] = cli("query", "notes", "--explain", "--limit", 3, "--replica", "n3", "--consistency", "local", "--format", "json")
    assert [shard["node"] for shard in reply["plan"]["shards"]] == ["n3", "n3"]
    assert all(shard["limit"] for shard in reply["plan"]["shards"])
    assert "blocks_read" in on_terminal(notes.node, "query", "notes", "--explain")


def test_aggregate(cli, notes):
    request = {"metrics": ["count(*)", "avg(year)"], "group_by": ["title"], "text": {"query": "log"}, "filter": "id < 99"}
    printed = cli("aggregate", "notes", "count(*)", "avg(year)", "--group-by", "title", "--text", "log", "--filter", "id < 99")
    assert printed == notes.call("POST", "/aggregate", request)["rows"] != []


def test_keys_snapshots_and_deletes(cli, tmp_path):
    cli("table", "create", "orders", "shop=string", "id=int64", "--key", "shop,id")
    (tmp_path / "orders.csv").write_text("shop,id\na,1\na,-2\nb,3\n")
    cli("load", "orders", tmp_path / "orders.csv")
    cli("snapshot", "create", "orders", "before")
    [deleted] = cli("delete", "orders", "a,-2", "a,9")
    assert deleted["deleted"] == 1
    assert [row and row["id"] for row in cli("get", "orders", '{"id": 1, "shop": "a"}', "a,-2", "--after", deleted["after"])] == [1, None]
    assert [row["contains"] for row in cli("contains", "orders", "a,1", "a,-2")] == [True, False]
    assert [row["contains"] for row in cli("contains", "orders", "a,1", "a,-2", "--since", "before")] == [False, True]
    assert cli("delete", "orders", "--filter", "id > $n", "--param", "n=0")[0]["deleted"] == 2
    assert cli("export", "orders", "-", "--snapshot", "before", "--filter", "shop = 'a'", "--select", "id") == [{"id": -2}, {"id": 1}]
    assert [snapshot["name"] for snapshot in cli("snapshot", "list", "orders")] == ["before"]
    cli("snapshot", "drop", "orders", "before")
    assert cli("snapshot", "list", "orders") == cli("query", "orders") == []


def test_write_replaces_a_documents_chunks_in_one_step(cli, cluster, tmp_path):
    table = cluster.create({"doc": "string", "id": "int64"}, key=["doc", "id"], shard_by=["doc"])
    table.upsert({"doc": "a", "id": key} for key in range(3))

    def replace(**condition):
        ops = [{"delete_where": "doc = 'a'"}, {"upsert": {"doc": "a", "id": 7}, **condition}]
        (tmp_path / "write.json").write_text(json.dumps({"ops": ops, "all_or_nothing": True}))
        result = table.node.cli("write", table.name, tmp_path / "write.json")
        return result.returncode, [json.loads(line)["status"] for line in result.stdout.splitlines()], table.ids()

    assert replace(if_version=10**9) == (1, ["aborted", "conflict"], [0, 1, 2])
    assert replace() == (0, ["applied", "applied"], [7])


def test_update_by_key_and_by_filter(cli, cluster):
    table = cluster.create({"id": "int64", "n": "int64", "s": "string"})
    table.upsert({"id": key, "n": key} for key in range(4))
    assert cli("update", table.name, 0, 1, 9, "--set", "n=n + $by", "--set", "s='a=b'", "--param", "by=10")[0]["updated"] == 2
    assert cli("update", table.name, "--filter", "s IS NULL", "--set", "n = -n")[0]["updated"] == 2
    version = table.get(0)["_version"]
    assert [table.node.cli("update", table.name, 0, "--set", "n=n * 2", "--if-version", version).returncode for _ in range(2)] == [0, 1]
    assert [(row["n"], row["s"]) for row in table.rows()] == [(20, "a=b"), (11, "a=b"), (-2, None), (-3, None)]


def test_changes_go_on_from_a_token_or_a_feed(cli, cluster):
    table = cluster.create({"id": "int64", "s": "string"})
    table.upsert({"id": key} for key in range(5))
    first = table.node.cli("changes", table.name, "--feed", "mirror", "--page-size", 2)
    assert sorted((json.loads(line)["upsert"] for line in first.stdout.splitlines()), key=lambda row: row["id"]) == table.rows()
    token, version = re.search(r"--since (\S+)", first.stderr)[1], table.write([{"delete": {"id": 3}}])["results"][0]["version"]
    deleted = [{"delete": {"id": 3, "_version": version}}]
    assert [page["changes"] for page in cli("changes", table.name, "--since", token, "--format", "json")] == [deleted]
    assert [cli("changes", table.name, "--feed", "mirror") for _ in range(2)] == [deleted, []]
    cli("feed", "set", table.name, "other")
    cli("feed", "drop", table.name, "mirror")
    assert [feed["since"] for feed in cli("feed", "list", table.name)] == [cli("feed", "get", table.name, "other")[0]["since"]]


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_following_records_what_was_printed_and_no_more(cli, cluster, ending):
    table = cluster.create({"id": "int64"})
    cli("feed", "set", table.name, "mirror")
    command = [BINARY, "changes", table.name, "--follow", "--feed", "mirror", "--url", f"http://{table.node.address}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            for key in range(3):
                table.upsert([{"id": key}])
                assert json.loads(process.stdout.readline())["upsert"]["id"] == key
            if ending == "interrupt":
                process.send_signal(signal.SIGINT)
                assert b"--since" in process.stderr.read()
            process.stdout.close()
            table.upsert([{"id": 3}])
            assert process.wait(60) == 0
        finally:
            process.kill()
    unread = sorted(change["upsert"]["id"] for change in cli("changes", table.name, "--feed", "mirror"))
    assert unread == [3] if ending == "interrupt" else 3 in unread


def test_a_table_is_split_cloned_and_renamed(cli, cluster, tmp_path):
    def settings(name):
        return [cli("table", "describe", name)[0][field] for field in ("shards", "max_shard_bytes", "expires", "rows")]

    (tmp_path / "rows.csv").write_text("id,until\n1,\n2,\n")
    cli("load", "leases", tmp_path / "rows.csv", "--shards", 1, "--expires", "until", "--max-shard-bytes", "1GiB")
    cli("table", "alter", "leases", "--shards", 3, "--wait")
    assert settings("leases") == [3, 1 << 30, "until", 2]
    cli("table", "clone", "leases", "branch")
    cli("table", "rename", "branch", "kept")
    cli("table", "alter", "kept", "--no-expires", "--max-shard-bytes", 0)
    assert settings("kept") == [3, None, None, 2]
    assert "do not expire" in cluster.nodes[0].cli("load", "kept", tmp_path / "rows.csv", "--expires", "until").stderr


def test_a_live_table_changes_its_columns_indexes_and_alias(cli, cluster):
    cli("table", "create", "live", "id=int64", "--key", "id", "--shards", 1, "--history-seconds", 60)
    cli("column", "add", "live", "meta=json")
    table = Table(cluster.nodes[1], "live")
    table.upsert([{"id": 1, "meta": {"price": 2, "note": "running"}}])
    for _ in range(2):
        cli("index", "create", "live", "value", "meta", "--path", "price", "--value-type", "float64", "--wait")
    cli("index", "create", "live", "text", "meta", "--path", "note", "--analyzer", "english")
    assert [(index["name"], index.get("value_type")) for index in cli("index", "list", "live")] == [("meta_price", "float64"), ("meta_note", None)]
    cli("alias", "set", "current", "live")
    assert [row["id"] for row in cli("query", "current", "--text", "runs")] == [1]
    cli("index", "drop", "live", "meta_note")
    cli("column", "drop", "live", "meta")
    cli("table", "alter", "live", "--auto-compact", "false")
    cli("compact", "live", "--node", "n2")
    [described] = cli("table", "describe", "live")
    assert (described["auto_compact"], described["history_seconds"], described["indexes"]) == (False, 60, [])
    assert (columns_of(table.rows()), cli("verify", "live")[0]["status"]) == ([{"id": 1}], "identical")
    cli("alias", "drop", "current")
    cli("table", "drop", "live")
    assert "live" not in [listed["name"] for listed in cli("table", "list")]


def test_a_terminal_gets_aligned_columns_and_no_control_characters(cli, cluster):
    table = cluster.create({"id": "int64", "s": "string"})
    rows = [{"id": 1, "s": "a\x1b[2J\n\x9b"}, {"id": 100, "s": "long " * 40}]
    table.upsert(rows)
    lines = on_terminal(table.node, "query", table.name, width=40).splitlines()
    assert [len(line) for line in lines] == [40] * 4, lines
    assert lines[2].startswith(r"  1  a\u{1b}[2J\n\u{9b} ") and lines[3].startswith("100  long long")
    assert "\x9b" not in on_terminal(table.node, "query", table.name, "--format", "jsonl")
    assert columns_of(cli("query", table.name)) == rows


def test_a_load_shows_progress_on_a_terminal_only(cluster, tmp_path):
    (path := tmp_path / "rows.csv").write_text("id\n1\n")
    shown = on_terminal(cluster.nodes[0], "load", "progress", path)
    assert re.search(r"loading .*%", shown) and shown.endswith("progress: 1 row written\n"), shown
    assert cluster.nodes[0].cli("load", "progress", path).stderr == ""
    assert "name a file" in on_terminal(cluster.nodes[0], "load", "progress")


@pytest.mark.parametrize("command", [["query", "notes", "--all"], ["export", "notes", "-"]])
def test_a_closed_pipe_ends_a_command_quietly(notes, command):
    with subprocess.Popen([BINARY, *command, "--url", f"http://{notes.node.address}"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["id"] == 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("command, advice", [
    (["query", "absent"], "lockstep table list"),
    (["query", "notes", "--filter", "yaer > 1"], '"year"'),
    (["get", "notes", "one"], "expected int64"),
    (["export", "notes", "notes.xlsx"], ".parquet"),
    (["load", "notes", "absent.csv"], "absent.csv"),
    (["load", "notes.csv"], "TABLE FILE"),
    (["table", "alter", "notes"], "--replicas"),
    (["table", "alter", "notes", "--expires", "year"], "timestamp"),
    (["update", "notes", "1", "--set", "year=1", "--set", "year=2"], "twice"),
    (["changes", "absent", "--feed", "mirror"], "lockstep table list"),
])
def test_an_error_says_what_to_do_next(notes, command, advice):
    result = notes.node.cli(*command)
    assert (result.returncode, result.stdout) == (1, "") and advice in result.stderr, result


def test_a_dead_address_is_passed_over_or_explained(notes):
    dead = f"http://{free_address()}"
    assert offline("get", "notes", "1", "--url", f"{dead},http://{notes.node.address}").returncode == 0
    result = offline("table", "list", env={**os.environ, "LOCKSTEP_URL": dead})
    assert result.returncode == 1 and dead in result.stderr and "lockstep serve" in result.stderr


def test_every_command_has_an_example_and_a_completion():
    commands = set(re.findall(r"^  (\w+)  ", offline("--help").stdout.partition("Options:")[0], re.MULTILINE)) - {"help"}
    assert len(commands) > 20
    assert [command for command in commands if f"lockstep {command}" not in offline(command, "--help").stdout.partition("Example")[2]] == []
    for shell in ("bash", "zsh", "fish"):
        assert "delete-when" in offline("completions", shell).stdout
    complete = f"source <({BINARY} completions bash); COMP_WORDS=(lockstep agg); COMP_CWORD=1; _lockstep lockstep agg lockstep; echo $COMPREPLY"
    assert subprocess.check_output(["bash", "-c", complete], text=True) == "aggregate\n"


@contextlib.contextmanager
def demo(scratch, *arguments):
    """A running demo whose temporary files go to `scratch`."""
    scratch.mkdir()
    with subprocess.Popen([BINARY, "demo", *arguments], env={**os.environ, "TMPDIR": str(scratch)}, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, words):
    shown = ""
    while words not in shown:
        line = process.stdout.readline()
        assert line, shown
        shown += line
    return shown


def nodes_under(folder):
    def uses_folder(process):
        with contextlib.suppress(OSError):
            return bytes(folder) in (process / "cmdline").read_bytes()
    return list(filter(uses_folder, Path("/proc").glob("[0-9]*")))


def test_the_demo_keeps_a_users_file_up_and_its_suggestions_work(tmp_path):
    (path := tmp_path / "shop.csv").write_text("SKU;Title\n" + "".join(f"{key};{WORDS[key % 7]} {WORDS[key % 3]}\n" for key in range(30)))
    with demo(scratch := tmp_path / "scratch", path, "--key", "sku", "--keep") as process:
        suggestions = read_until(process, "The console is at").partition("try:")[2].partition("The console")[0]
        assert len(nodes_under(scratch)) == 3
        assert "_score" in subprocess.check_output(["bash", "-ec", suggestions], text=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert nodes_under(scratch) == list(scratch.iterdir()) == []


@pytest.mark.parametrize("moment, ending", [("Starting three", signal.SIGINT), ("Loading", signal.SIGTERM), ("Loading", signal.SIGKILL)])
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path, moment, ending):
    with demo(scratch := tmp_path / "scratch") as process:
        read_until(process, moment)
        process.send_signal(ending)
        assert process.wait(60) != 0
    eventually(lambda: not nodes_under(scratch))
    assert ending == signal.SIGKILL or list(scratch.iterdir()) == []
