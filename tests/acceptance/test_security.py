"""Tokens, roles and table limits on every route and RPC; TLS on both ports; and the guards of an open node."""

import re
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import UNREACHABLE, ApiError, Cluster, Node, eventually
from wire import Rpc, certificates, failed_start, fetch, ipc, lone_node, refusal, service

MANUAL = Path(__file__).resolve().parents[2] / "docs/security.md"
READ, WRITE, ADMIN, LIMITED = (f"{name}-token-0123456789abcdef" for name in ("read", "write", "admin", "limited"))
TOKENS = f"# Who may do what.\n{READ} read\n{WRITE} write\n{ADMIN} admin\n{LIMITED} admin mine,mine2,secrets,shared\n"
DEFINITION = {"columns": [{"name": "id", "type": "int64"}], "key": ["id"], "shards": 1}
READS = {"get", "contains", "query", "aggregate", "scan", "list_tables", "describe_table", "list_snapshots", "describe_cluster",
         "list_synonyms", "queries", "changes", "stream_changes", "get_feed", "list_feeds"}
WRITES = {"write", "delete_where", "set_feed", "drop_feed"}
# The least that gets past parsing, and so reaches the check of the table.
BODIES = {"write": {"ops": []}, "delete_where": {"filter": "id = 1"}, "get": {"keys": []}, "contains": {"keys": []},
          "queries": {"queries": []},
          "create_table": DEFINITION, "add_column": {"name": "c", "type": "bool"}, "set_alias": {"table": "secret"},
          "add_index": {"name": "i", "kind": "value", "column": "id"}, "restore_backup": {"table": "secret"},
          "set_synonyms": {"synonyms": []}, "clone_table": {"table": "mine2"}, "rename_table": {"table": "mine2"}}
FIELDS = {"CreateTable": {"definition": {}}, "AlterTable": {"drop_index": "i"}, "CloneTable": {"new_name": "mine2"},
          "RenameTable": {"new_name": "mine2"}}
FOR_ANY_TABLE = {"list_tables", "list_backups", "describe_cluster"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    (root / "backups").mkdir()
    (root / "tokens").write_text(TOKENS)
    with lone_node(root, "--token-file", root / "tokens", "--backup-url", (root / "backups").as_uri(),
                   "--log", "trace,openraft=off", "--slow-query-ms", "0") as running:
        for name in ("mine", "secret"):
            fetch(running, "PUT", f"/v1/tables/{name}", DEFINITION, token=ADMIN)
        yield running


def code_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ApiError as error:
        return error.code
    return "ok"


def routes(node, name):
    """Every route of the OpenAPI document, with `name` for each name in its path."""
    return [(operation["operationId"], method.upper(), re.sub(r"\{\w+\}", name, path))
            for path, methods in fetch(node, "GET", "/openapi.json")["paths"].items() for method, operation in methods.items()]


def rpcs():
    return [(re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower(), method) for method in service().methods]


def assert_roles(operation, attempt):
    weakest = 0 if operation in READS else 1 if operation in WRITES else 2
    for token in (None, "unknown-token-0123456789", ADMIN[:-1]):
        assert attempt(token) == "unauthenticated", operation
    for strength, token in enumerate([READ, WRITE, ADMIN]):
        expected = ["permission_denied"] if strength < weakest else ["ok", "not_found", "invalid_argument"]
        assert attempt(token) in expected, (operation, token)


def test_every_route_needs_a_strong_enough_token(node):
    assert len(routes(node, "absent")) >= 29
    for operation, method, path in routes(node, "absent"):
        assert_roles(operation, lambda token, method=method, path=path: code_of(fetch, node, method, path, token=token))
    assert refusal(fetch, node, "POST", "/v1/tables/mine/write", {"ops": []}, token=READ).outcome == "not_applied"


def test_every_rpc_needs_a_strong_enough_token(node):
    def attempt(token, method):
        with Rpc(node, token) as rpc:
            return code_of(rpc, method.name)

    for operation, method in rpcs():
        assert_roles(operation, lambda token, method=method: attempt(token, method))


def test_only_probes_and_static_pages_are_open(node):
    for path in ("/healthz", "/readyz", "/openapi.json", "/"):
        assert fetch(node, "GET", path)
    codes = [code_of(fetch, node, "GET", "/metrics", token=token) for token in (None, LIMITED, READ)]
    assert codes == ["unauthenticated", "permission_denied", "ok"]
    with Rpc(node) as rpc, pytest.raises(grpc.RpcError) as refused:
        ProtoReflectionDescriptorDatabase(rpc.channel).get_services()
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("name", ["secret", "absent", "shared"])
def test_a_limited_token_reaches_no_other_table_by_any_route_or_rpc(node, name):
    """`shared` is on the token's list, and is an alias of a table that is not."""
    fetch(node, "PUT", "/v1/aliases/shared", {"table": "secret"}, token=ADMIN)
    for operation, method, path in routes(node, name):
        code = code_of(fetch, node, method, path, BODIES.get(operation), token=LIMITED)
        assert code == ("ok" if operation in FOR_ANY_TABLE else "permission_denied"), operation
    with Rpc(node, LIMITED) as rpc:
        for operation, method in rpcs():
            names = {field: name for field in ("table", "alias", "name", "backup") if field in method.input_type.fields_by_name}
            code = code_of(rpc, method.name, **names, **FIELDS.get(method.name, {}))
            assert code == ("ok" if operation in FOR_ANY_TABLE else "permission_denied"), operation


def test_a_limited_token_has_its_own_tables_and_learns_of_no_other(node):
    def limited(method, path, body=None):
        return fetch(node, method, path, body, token=LIMITED)

    theirs = fetch(node, "POST", "/v1/tables/secret/backups", token=ADMIN)["backup"]
    fetch(node, "PUT", "/v1/aliases/other-name", {"table": "mine"}, token=ADMIN)
    limited("POST", "/v1/tables/other-name/write", {"ops": [{"upsert": {"id": 1}}]})
    own = limited("POST", "/v1/tables/mine/backups")["backup"]
    assert [table["name"] for table in limited("GET", "/v1/tables")["tables"]] == ["mine"]
    assert [backup["backup"] for backup in limited("GET", "/v1/backups")["backups"]] == [own]
    assert '"secret"' not in refusal(limited, "POST", "/v1/tables/secrets/query").message
    for attempt in [("PUT", "/v1/aliases/mine2", {"table": "secret"}), ("PUT", "/v1/aliases/unlisted", {"table": "mine"}),
                    ("POST", f"/v1/backups/{theirs}/restore", {"table": "mine2"}), ("DELETE", f"/v1/backups/{theirs}"),
                    ("POST", f"/v1/backups/{own}/restore", {"table": "unlisted"})]:
        assert refusal(limited, *attempt).code == "permission_denied", attempt
    limited("POST", f"/v1/backups/{own}/restore", {"table": "mine2"})
    assert limited("GET", "/v1/tables/mine2")["rows"] == 1


def test_a_limited_token_clones_and_renames_only_to_its_own_names(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    with lone_node(tmp_path, "--token-file", tmp_path / "tokens") as node, Rpc(node, LIMITED) as rpc:
        for name in ("mine", "secret"):
            fetch(node, "PUT", f"/v1/tables/{name}", DEFINITION, token=ADMIN)
        fetch(node, "PUT", "/v1/aliases/shared", {"table": "secret"}, token=ADMIN)
        for name in ("unlisted", "secret", "shared"):
            for route, method in [("clone", "CloneTable"), ("rename", "RenameTable")]:
                assert code_of(fetch, node, "POST", f"/v1/tables/mine/{route}", {"table": name}, token=LIMITED) == "permission_denied"
                assert code_of(rpc, method, table="mine", new_name=name) == "permission_denied"
        rpc("CloneTable", table="mine", new_name="mine2")
        rpc("RenameTable", table="mine", new_name="secrets")
        assert [table["name"] for table in fetch(node, "GET", "/v1/tables", token=ADMIN)["tables"]] == ["mine2", "secret", "secrets"]


def test_a_stream_of_changes_does_not_outlive_its_token(tmp_path):
    file = tmp_path / "tokens"
    file.write_text(TOKENS)
    with lone_node(tmp_path, "--token-file", file) as node, Rpc(node, READ) as rpc:
        fetch(node, "PUT", "/v1/tables/mine", DEFINITION, token=ADMIN)
        pages = rpc.stream("StreamChanges", table="mine")
        next(pages)
        file.write_text(f"{ADMIN} admin\n")
        node.process.send_signal(signal.SIGHUP)
        assert code_of(next, pages) == "unavailable"
        assert code_of(next, rpc.stream("StreamChanges", table="mine")) == "unauthenticated"


def test_the_clusters_status_names_only_a_limited_tokens_own_tables(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    with Cluster(tmp_path, flags=["--token-file", tmp_path / "tokens"]) as cluster, Rpc(cluster.nodes[0], LIMITED) as rpc:
        node = cluster.nodes[0]
        for name in ("mine", "secret"):
            fetch(node, "PUT", f"/v1/tables/{name}", {**DEFINITION, "shards": 3, "replicas": 1}, token=ADMIN)
        assert str(fetch(node, "GET", "/v1/cluster", token=READ)).count("'secret'") == 4
        for status in (fetch(node, "GET", "/v1/cluster", token=LIMITED), rpc("DescribeCluster")):
            assert str(status).count("'mine'") == 4 and "secret" not in str(status)


def test_a_name_cannot_reach_outside_its_folder(node):
    root = node.data_dir.parent
    (root / "bystander").write_text("kept")
    with Rpc(node, ADMIN) as rpc:
        for name in ("..", "../bystander", "../../bystander", str(root / "bystander"), "a\0b", ""):
            definition = {"columns": [{"name": "id", "type": "COLUMN_TYPE_INT64"}], "key": ["id"]}
            for method, fields in [("CreateTable", {"table": name, "definition": definition}), ("DropTable", {"table": name}),
                                   ("CreateSnapshot", {"table": "mine", "name": name}), ("DeleteBackup", {"backup": name}),
                                   ("RestoreBackup", {"backup": name, "table": "new"}), ("SetAlias", {"alias": name, "table": "mine"})]:
                assert refusal(rpc, method, **fields).code in ("invalid_argument", "not_found"), (method, name)
    assert (root / "bystander").read_text() == "kept"


def test_no_token_is_ever_logged(node):
    for token in (READ, "unknown-token-0123456789abcdef"):
        with Rpc(node, token) as rpc:
            assert code_of(rpc, "Query", table="mine") == code_of(fetch, node, "POST", "/v1/tables/mine/query", token=token)
    log = node.log.read_text()
    assert "slow query" in log
    assert "0123456789abcdef" not in log


def test_sighup_replaces_the_tokens_unless_the_file_is_broken(tmp_path):
    file = tmp_path / "tokens"
    file.write_text(f"{READ} read\n")
    with lone_node(tmp_path, "--token-file", file) as node:
        for text, logged in [(f"{WRITE} write\n", "reloaded"), (f"{ADMIN} root\n", "line 1")]:
            file.write_text(text)
            node.process.send_signal(signal.SIGHUP)
            eventually(lambda logged=logged: logged in node.log.read_text())
            codes = [code_of(fetch, node, "GET", "/v1/tables", token=token) for token in (READ, WRITE, ADMIN)]
            assert codes == ["unauthenticated", "ok", "unauthenticated"]
    said = failed_start(tmp_path, "--token-file", file)
    assert "line 1" in said and ADMIN not in said


def test_no_port_listens_beyond_loopback_without_authentication(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    assert "--token-file" in failed_start(tmp_path, "--listen", "0.0.0.0:0")
    assert "--insecure" in failed_start(tmp_path, "--listen", "[::]:0", environment={"LOCKSTEP_INSECURE": "0"})
    assert "--peer-tls-cert" in failed_start(tmp_path, "--peer-listen", "0.0.0.0:0", "--token-file", tmp_path / "tokens")
    assert not (tmp_path / "refused").exists()
    # With its port taken, a node that gets past the check stops at the next step, and nothing is ever exposed.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for consent in (["--insecure", "--peer-listen", "0.0.0.0:0"], ["--token-file", tmp_path / "tokens"]):
            assert "cannot listen" in failed_start(tmp_path, "--listen", f"0.0.0.0:{taken.getsockname()[1]}", *consent)


def test_a_web_page_cannot_drive_an_open_node(tmp_path):
    with lone_node(tmp_path, "--allowed-hosts", "db.example") as node:
        port = node.address.split(":")[1]
        for headers in [{"Origin": "https://page.example"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"},
                        {"Sec-Fetch-Site": "cross-site"}, {"Host": f"page.example:{port}"}, {"Host": "localhost.page.example"},
                        {"Host": f"page.example:{port}", "Origin": f"http://page.example:{port}"}]:
            for method, path, body in [("PUT", "/v1/tables/t", DEFINITION), ("GET", "/v1/tables", None)]:
                assert refusal(fetch, node, method, path, body, headers).status == 403, headers
        assert refusal(fetch, node, "PUT", "/v1/tables/t", DEFINITION, {"Content-Type": "text/plain"}).status == 400
        assert fetch(node, "GET", "/v1/tables") == {"tables": []}
        for headers in [{}, {"Content-Type": "application/x-www-form-urlencoded"}, {"Host": f"localhost:{port}"},
                        {"Host": f"[::1]:{port}"}, {"Host": "db.example"},
                        {"Origin": f"http://{node.address}", "Sec-Fetch-Site": "same-origin"}]:
            assert fetch(node, "PUT", "/v1/tables/t", DEFINITION, headers) == {}


def test_clients_speak_tls_and_the_certificate_can_be_replaced(tmp_path):
    authority, certificate, key = certificates(tmp_path / "first")
    trust = ssl.create_default_context(cafile=authority)
    with lone_node(tmp_path, "--tls-cert", certificate, "--tls-key", key, wait=False) as node:
        eventually(lambda: fetch(node, "GET", "/readyz", tls=trust))
        fetch(node, "PUT", "/v1/tables/t", DEFINITION, tls=trust)
        with Rpc(node, authority=authority) as rpc:
            assert len(rpc("Write", table="t", rows=ipc(id=[1]))["results"]) == 1
        with pytest.raises(UNREACHABLE):
            fetch(node, "GET", "/healthz")

        new_authority, new_certificate, new_key = certificates(tmp_path / "second")
        assert "--tls-cert" in failed_start(tmp_path, "--tls-cert", certificate, "--tls-key", new_key)
        new_certificate.replace(certificate)
        new_key.replace(key)
        node.process.send_signal(signal.SIGHUP)
        eventually(lambda: fetch(node, "GET", "/healthz", tls=ssl.create_default_context(cafile=new_authority)))


@pytest.mark.parametrize("has, lacks", [("serverAuth", "clientAuth"), ("clientAuth", "serverAuth")])
def test_a_peer_certificate_for_one_purpose_is_refused_at_the_start(tmp_path, has, lacks):
    authority, certificate, key = certificates(tmp_path / "tls", f"extendedKeyUsage={has}")
    said = failed_start(tmp_path, "--peer-tls-ca", authority, "--peer-tls-cert", certificate, "--peer-tls-key", key)
    assert f"lacks {lacks}" in said and str(certificate) in said


def test_the_hint_for_a_plain_self_signed_certificate_makes_one_that_works(tmp_path):
    def status(name, *options):
        certificate, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=n1", "-keyout", key, "-out", certificate,
                        "-addext", "subjectAltName=IP:127.0.0.1", *options], check=True, capture_output=True)
        with lone_node(tmp_path / name, "--tls-cert", certificate, "--tls-key", key, wait=False) as node:
            eventually(lambda: fetch(node, "GET", "/readyz", tls=ssl.create_default_context(cafile=certificate)))
            command = [node.binary, "cluster", "status", "--url", f"https://{node.address}", "--ca-cert", certificate, "--retry-seconds", "0"]
            return subprocess.run(command, capture_output=True, text=True, check=False)

    remedy = re.search(r"`(-addext \S+)`", status("plain").stderr)[1]
    assert status("remade", *remedy.split()).returncode == 0


def test_peers_speak_mutual_tls_and_admit_no_stranger(tmp_path):
    def flags(authority, certificate, key):
        return ["--peer-tls-ca", authority, "--peer-tls-cert", certificate, "--peer-tls-key", key]

    def greet(node, *identity):
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in (ours[0], *reversed(identity))))
        with grpc.secure_channel(node.peer_address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            return channel.stream_stream("/lockstep.peer.v1.Peer/Exchange")(iter([]), timeout=30).code().name

    ours, theirs = certificates(tmp_path / "ours"), certificates(tmp_path / "theirs")
    with Cluster(tmp_path, flags=flags(*ours)) as cluster:
        table = cluster.create({"id": "int64"})
        table.upsert([{"id": 1}])
        assert table.verify() == "identical"
        # Only our certificate gets as far as being asked for its protocol version.
        greeted = [greet(table.node, *identity) for identity in ([], theirs[1:], ours[1:])]
        assert greeted == ["UNAVAILABLE", "UNAVAILABLE", "FAILED_PRECONDITION"]
        strangers = [Node(tmp_path, "plain"), Node(tmp_path, "foreign")]
        try:
            for stranger, credentials in zip(strangers, [[], flags(ours[0], *theirs[1:])], strict=True):
                stranger.flags = ["--join", cluster.nodes[0].peer_address, *credentials]
                stranger.start()
                eventually(lambda stranger=stranger: fetch(stranger, "GET", "/healthz"))
            assert table.via(cluster.join()).ids() == [1]
            assert [member["name"] for member in table.node.call("GET", "/v1/cluster")["nodes"]] == ["n1", "n2", "n3", "n4"]
        finally:
            for stranger in strangers:
                stranger.kill()
