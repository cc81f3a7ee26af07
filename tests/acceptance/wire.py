"""Raw access to both protocols, for tests of the front doors: any header over HTTP, any message over gRPC."""

import base64
import contextlib
import functools
import http.client
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import grpc
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_tools import protoc

from harness import BINARY, ApiError, Node

PROTO = Path(__file__).resolve().parents[2] / "proto"


def compile_protos(root):
    """The descriptors of every `.proto` file under `root`."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "descriptors"
        assert protoc.main(["protoc", f"-I{root}", f"--descriptor_set_out={out}", *map(str, root.rglob("*.proto"))]) == 0
        return descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file


@functools.cache
def service():
    pool = descriptor_pool.DescriptorPool()
    pool.Add(next(file for file in compile_protos(PROTO) if file.package == "lockstep.v1"))
    return pool.FindServiceByName("lockstep.v1.Lockstep")


def ipc(**columns):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def rows_of(reply):
    table = pa.ipc.open_stream(base64.b64decode(reply["rows"])).read_all()
    texts = {field.name for field in table.schema if field.type == pa.json_()}
    return [{name: json.loads(cell) if name in texts and cell else cell for name, cell in row.items()} for row in table.to_pylist()]


class Rpc(contextlib.AbstractContextManager):
    """Calls methods by name, with fields in and dicts out. A failure is an `ApiError` whose status is gRPC's."""

    def __init__(self, node, token=None, authority=None):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        self.channel = (grpc.secure_channel(node.address, grpc.ssl_channel_credentials(authority.read_bytes()), options)
                        if authority else grpc.insecure_channel(node.address, options))
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    def __exit__(self, *_):
        self.channel.close()

    def __call__(self, method, /, **fields):
        return self.send(method, self.encode(method, **fields))

    @staticmethod
    def encode(method, /, **fields):
        raw = {name: value for name, value in fields.items() if isinstance(value, bytes)}
        message = message_factory.GetMessageClass(service().methods_by_name[method].input_type)(**raw)
        return json_format.ParseDict({name: fields[name] for name in fields.keys() - raw}, message).SerializeToString()

    def send(self, method, payload, timeout=60, **options):
        """A streaming method gives a list."""
        replies = list(self._replies(method, payload, timeout, **options))
        return replies if service().methods_by_name[method].server_streaming else replies[0]

    def stream(self, method, /, **fields):
        """The replies as they come, for a stream that has no end."""
        return self._replies(method, self.encode(method, **fields), 60)

    def _replies(self, method, payload, timeout, **options):
        parse = message_factory.GetMessageClass(service().methods_by_name[method].output_type).FromString
        call = self.channel.unary_stream(f"/lockstep.v1.Lockstep/{method}")
        try:
            for reply in call(payload, timeout, self.metadata, **options):
                yield json_format.MessageToDict(parse(reply), preserving_proto_field_name=True)
        except grpc.RpcError as error:
            trailers = dict(error.trailing_metadata())
            raise ApiError(error.code(), {"code": trailers.get("lockstep-code"), "message": error.details(),
                                          "outcome": trailers.get("lockstep-outcome")}) from None


def fetch(node, method, path, body=None, headers=(), token=None, tls=None):
    """One HTTP request on a connection of its own. Gives parsed JSON or text, or raises an `ApiError`."""
    headers = {**dict(headers), **({"Authorization": f"Bearer {token}"} if token else {})}
    connection = (http.client.HTTPSConnection(node.address, timeout=60, context=tls) if tls
                  else http.client.HTTPConnection(node.address, timeout=60))
    with contextlib.closing(connection):
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.status >= 400:
        assert reply.getheader("Content-Type") == "application/json"
        raise ApiError(reply.status, json.loads(text)["error"])
    return json.loads(text) if reply.getheader("Content-Type") == "application/json" else text


@contextlib.contextmanager
def half_sent(node, path, body, sent):
    """A request whose body stops after `sent` bytes."""
    with contextlib.closing(http.client.HTTPConnection(node.address, timeout=60)) as connection:
        connection.putrequest("POST", path)
        connection.putheader("Content-Length", str(len(body)))
        connection.endheaders(body[:sent])
        yield connection


def refusal(call, /, *arguments, **options):
    try:
        reply = call(*arguments, **options)
    except ApiError as error:
        return error
    raise AssertionError(f"expected a refusal, got {str(reply)[:200]}")


def samples(node):
    """The values in `/metrics`, by name and labels as they are spelled there."""
    lines = (line.rpartition(" ") for line in fetch(node, "GET", "/metrics").splitlines() if line and not line.startswith("#"))
    return {sample: float(value) for sample, _, value in lines}


def metric(node, sample):
    return samples(node).get(sample, 0)


def cpu_seconds(*nodes):
    """What the nodes' processes have used. Unlike the time that passed, it does not grow on a busy machine."""
    fields = [Path(f"/proc/{node.process.pid}/stat").read_text().rpartition(")")[2].split() for node in nodes]
    return sum(int(field[11]) + int(field[12]) for field in fields) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10


@contextlib.contextmanager
def lone_node(root, *flags, wait=True):
    root.mkdir(parents=True, exist_ok=True)
    node = Node(root, "n1")
    node.flags = list(flags)
    node.start()
    try:
        if wait:
            node.wait_ready()
        yield node
    finally:
        node.kill()


def certificates(folder, *extensions):
    """A new authority, and a certificate for 127.0.0.1 that it signed, made as docs/security.md says."""
    folder.mkdir()
    commands = re.search(r"```sh\n(new=.*?)\n```", (PROTO.parent / "docs/security.md").read_text(), re.DOTALL)[1]
    commands += "".join(f" -addext {extension}" for extension in extensions)
    subprocess.run(["bash", "-ec", commands], cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem", folder / "node.pem", folder / "node.key"


def failed_start(root, *flags, environment=()):
    """What a node that must refuse to start says."""
    ports = [part for flag in ("--listen", "--peer-listen") if flag not in flags for part in (flag, "127.0.0.1:0")]
    ended = subprocess.run([BINARY, "serve", "--data-dir", root / "refused", *ports, *flags],
                           env={**os.environ, **dict(environment)}, capture_output=True, text=True, timeout=20, check=False)
    assert ended.returncode > 0, ended.stderr
    return ended.stderr
