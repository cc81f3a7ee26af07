"""A Lockstep node and a PostgreSQL server with pgvector, each with one table of `id`, `bucket` and `emb`.

Searches go through equally light clients: requests are encoded before the clock starts and replies are read after it
stops, so each side pays for a round trip on one loopback connection and for its server's work. That is HTTP and JSON
on a bare socket for Lockstep, and a prepared statement through libpq for PostgreSQL. Both send the vector's bytes.
"""

import base64
import json
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lockstep
import numpy as np

from bench.peers import postgres
from bench.shared import report
from bench.shared.cache import copy_of_cached
from bench.shared.nodes import Node
from bench.shared.vector_race import Answers, K, Keys, Setting, Store, geometric, one_at_a_time
from bench.shared.vectors import DataSet, Vectors

BUCKETS = 1000
POSTGRES_SETTINGS = {"shared_buffers": "2GB", "maintenance_work_mem": "2GB", "max_wal_size": "4GB", "jit": "off"}


def bucket_of(keys: Keys) -> Keys:
    """Reverses the last three digits, so that `bucket < 1000 / n` holds for the multiples of n = 10, 100 and 1000."""
    return keys % 10 * 100 + keys // 10 % 10 * 10 + keys // 100 % 10


class Server(Store):
    one_in = 1
    """Searches keep the keys that are a multiple of this."""

    def where(self) -> str | None:
        return f"bucket < {BUCKETS // self.one_in}" if self.one_in > 1 else None


class LockstepServer(Server):
    """A table with the default settings. `breadth` is `effort` in hundredths."""

    name = "Lockstep"
    breadths = geometric(1, 3000)

    def __init__(self, node: Node, metric: Any) -> None:
        self.node, self.metric, self.table = node, metric, lockstep.Client(node.url).table("items")

    def build(self, rows: Vectors) -> None:
        indexes: list[Any] = [lockstep.VectorIndex("emb", metric=self.metric), lockstep.ValueIndex("bucket")]
        self.table.create({"id": "int64", "bucket": "int64", "emb": lockstep.Vector(rows.shape[1])}, key="id", indexes=indexes)
        self.overwrite(np.arange(len(rows)), rows)
        self.table.wait_indexed()

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        self.table.upsert({"id": keys, "bucket": bucket_of(keys), "emb": rows})

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        def request(query: Vectors) -> bytes:
            vector = {"near": base64.b64encode(query.astype("<f4").tobytes()).decode(), "effort": setting.breadth / 100}
            where = {"filter": self.where()} if self.where() else {}
            body = json.dumps({"vector": vector, "select": ["id"], "limit": K, **where}, separators=(",", ":"))
            headers = f"host: {self.node.address}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
            return f"POST /v1/tables/items/query HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()

        def send(request: bytes) -> bytes:
            connection.sendall(request)
            head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
            report.require(head.startswith(b"HTTP/1.1 200"), "a query failed")
            length = int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
            return body if len(body) == length else body + connection.recv(length - len(body), socket.MSG_WAITALL)

        requests = [request(query) for query in queries]
        host, _, port = self.node.address.partition(":")
        with socket.create_connection((host, int(port))) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return one_at_a_time(requests, send, lambda body: [row["id"] for row in json.loads(body)["rows"]])


class Pgvector(Server):
    """As its README advises: HNSW built after the load, an index on the filtered column, and iterative scans."""

    name = "pgvector"
    breadths = geometric(1, 1000)[:-1]

    def __init__(self, port: int, metric: str) -> None:
        import psycopg

        self.connection = psycopg.connect(host="127.0.0.1", port=port, user="bench", dbname="postgres", autocommit=True)
        self.operator, self.operators = {"l2": ("<->", "vector_l2_ops"), "cosine": ("<=>", "vector_cosine_ops")}[metric]

    def build(self, rows: Vectors) -> None:
        self.connection.execute("CREATE EXTENSION vector")
        self.connection.execute(f"CREATE TABLE items (id bigint PRIMARY KEY, bucket bigint, emb vector({rows.shape[1]}))")
        self.connection.execute("ALTER TABLE items ALTER emb SET STORAGE PLAIN")
        keys = np.arange(len(rows))
        with self.connection.cursor().copy("COPY items FROM STDIN (FORMAT binary)") as copy:
            copy.write(b"PGCOPY\n\xff\r\n\0" + bytes(8))
            for key, bucket, vector in zip(keys, bucket_of(keys), map(binary, rows), strict=True):
                copy.write(struct.pack(">hiqiqi", 3, 8, key, 8, bucket, len(vector)) + vector)
            copy.write(struct.pack(">h", -1))
        self.connection.execute(f"CREATE INDEX ON items USING hnsw (emb {self.operators})")
        self.connection.execute("CREATE INDEX ON items (bucket)")
        self.connection.execute("VACUUM ANALYZE items")

    def overwrite(self, keys: Keys, rows: Vectors) -> None:
        """One statement, and so one commit."""
        values = ", ".join(f"({key}, {bucket}, ${at + 1})" for at, (key, bucket) in enumerate(zip(keys, bucket_of(keys), strict=True)))
        statement = f"INSERT INTO items VALUES {values} ON CONFLICT (id) DO UPDATE SET bucket = excluded.bucket, emb = excluded.emb"
        checked(self.connection.pgconn.exec_params(statement.encode(), list(map(binary, rows)), param_formats=[1] * len(rows)))

    def search(self, queries: Vectors, setting: Setting) -> Answers:
        self.connection.execute(f"DEALLOCATE ALL; SET hnsw.ef_search = {setting.breadth}; SET hnsw.iterative_scan = relaxed_order")
        where, libpq = f"WHERE {self.where()}" if self.where() else "", self.connection.pgconn
        checked(libpq.prepare(b"near", f"SELECT id, emb {self.operator} $1 AS distance FROM items {where} ORDER BY 2 LIMIT {K}".encode()))
        return one_at_a_time(
            ([binary(query)] for query in queries),
            lambda parameters: libpq.exec_prepared(b"near", parameters, [1], 1),
            lambda result: [int.from_bytes(result.get_value(row, 0)) for row in range(checked(result).ntuples)],
        )


def binary(vector: Vectors) -> bytes:
    return struct.pack(">hh", len(vector), 0) + vector.astype(">f4").tobytes()


def checked(result: Any) -> Any:
    report.require(not result.error_message, result.error_message.decode())
    return result


@contextmanager
def pgvector(data: DataSet) -> Iterator[Pgvector]:
    """A server that holds the indexed rows."""

    def build(directory: Path) -> None:
        postgres.initialize(directory)
        with postgres.serve(directory, POSTGRES_SETTINGS) as port:
            Pgvector(port, data.metric).build(data.rows)

    with (
        TemporaryDirectory(prefix="lockstep-bench-") as scratch,
        postgres.serve(copy_of_cached(f"pgvector-{data.name}", build, Path(scratch)), POSTGRES_SETTINGS) as port,
    ):
        yield Pgvector(port, data.metric)
