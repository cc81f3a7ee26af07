"""The requests that take the most memory. A step gives "refused" if the node said that it lacks the memory."""

import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import lockstep
import numpy as np

from harness import eventually

USERS, FEW_USERS, REGULARS, EVENTS = 2_000_000, 100_000, 10, 3_000_000
DOCUMENTS, DOCUMENT_BYTES = 3000, 100_000
WIDTH, SNAPSHOTS, ABSENT_KEYS = 1000, 1000, 50_000


def user(key):
    """The regular with number n has the keys from n² to before (n + 1)², and every other user has one."""
    return f"regular-{int(key**0.5)}" if key < (REGULARS + 1) ** 2 else f"user-{key * 0x9E3779B97F4A7C15 % 2**64:016x}"


def document(key):
    return f"{key:010}" * (DOCUMENT_BYTES // 10)


def may_be_refused(request):
    try:
        return request()
    except lockstep.TooLarge as error:
        assert "--memory-bytes" in str(error), error
        return "refused"


def despite_a_slow_disk(change, *arguments):
    """A change of the catalog syncs its file, so it times out on the node that flushes slowly. The client does not repeat it."""
    for _ in range(5):
        with contextlib.suppress(lockstep.Unavailable):
            return change(*arguments)
    return change(*arguments)


class Heavy:
    TABLES = ("users", "events", "documents", "stream", "wide")

    def __init__(self, clients, nodes, folder):
        self.clients, self.nodes, self.folder = clients, nodes, folder
        self.visits = self.absent_keys = self.patches = 0
        self.table("users").create({"id": "int64", "user": "string", "visits": "int64"}, key=["id"], shards=3)
        self.table("events").create({"id": "int64"}, key=["id"], shards=1)
        self.table("documents").create({"id": "int64", "body": "string"}, key=["id"], shards=16)
        self.table("stream").create({"id": "int64", "seq": "int64"}, key=["id"], sequence="seq", shards=1)
        self.table("wide").create(dict.fromkeys(["id", *(f"c{number}" for number in range(WIDTH))], "int64"), key=["id"], shards=1)

    def table(self, name):
        return random.choice(self.clients).table(name)

    def load(self):
        for keys in (range(first, first + 100_000) for first in range(0, USERS, 100_000)):
            self.table("users").upsert({"id": np.array(keys), "user": list(map(user, keys)), "visits": np.zeros(len(keys), np.int64)})
        for first in range(0, DOCUMENTS, 100):
            self.table("documents").upsert([{"id": key, "body": document(key)} for key in range(first, first + 100)])

    def steps(self):
        """With the seconds between them, which differ so that they meet in many combinations."""
        return [(self.facets_on_all_users, 41), (self.facets_on_some_users, 23), (self.delete_most_events, 181),
                (self.fetch_every_document, 17), (self.flush_slowly, 131), (self.delete_absent_keys, 37),
                (self.read_60_mb_slowly, 53), (self.read_15_mb_slowly, 43), (self.take_1000_snapshots, 307),
                (self.patch_1000_columns, 11), (self.update_some_users, 29), (self.update_every_passage, 71)]  # fmt: skip

    def facets_on_all_users(self):
        return may_be_refused(lambda: self.four_facets(USERS))

    def facets_on_some_users(self):
        self.four_facets(FEW_USERS)

    def four_facets(self, rows):
        table, expected = self.table("users"), [(f"regular-{number}", 2 * number + 1) for number in range(REGULARS, 0, -1)]
        # A node whose own replicas lag asks the others, so some queries name one.
        replicas = random.choices([None, *(node.name for node in self.nodes)], k=4)
        with ThreadPoolExecutor(4) as pool:
            for page in pool.map(lambda replica: table.query(filter=f"id < {rows}", facets=["user"], limit=1, replica=replica), replicas):
                assert page.facets["user"] == expected

    def delete_most_events(self):
        table = self.table("events")
        table.upsert({"id": np.arange(EVENTS)})
        assert table.delete_where("id % 10 != 0") == EVENTS * 9 // 10
        assert table.aggregate(["count(*)", "sum(id)"])[0] == {"count(*)": EVENTS // 10, "sum(id)": sum(range(0, EVENTS, 10))}

    def fetch_every_document(self):
        """They pass the limit on a reply, whatever the node's memory."""
        with contextlib.suppress(lockstep.TooLarge):
            raise AssertionError(f"a reply had {len(self.table('documents').query(limit=10_000))} documents")
        return "refused"

    def flush_slowly(self):
        flag = self.folder / random.choice(self.nodes).name
        flag.touch()
        time.sleep(20)
        flag.unlink()

    def delete_absent_keys(self):
        table, keys = self.table("stream"), np.arange(self.absent_keys, self.absent_keys + ABSENT_KEYS)
        self.absent_keys += ABSENT_KEYS
        assert set(table.delete({"id": keys, "seq": np.full(len(keys), 2)}).statuses) == {"not_found"}
        assert set(table.upsert({"id": random.sample(range(self.absent_keys), 100), "seq": [1] * 100}).statuses) == {"stale"}

    def read_60_mb_slowly(self):
        return may_be_refused(lambda: self.read_slowly(600))

    def read_15_mb_slowly(self):
        self.read_slowly(150)

    def read_slowly(self, rows):
        """Two replies wait unread at a node, which must take a write meanwhile."""
        client, node = random.choice(list(zip(self.clients, self.nodes, strict=True)))

        def ask():
            connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection(node.address, timeout=60)))
            connection.request("POST", "/v1/tables/documents/query", json.dumps({"limit": rows}), {"Content-Type": "application/json"})
            if (reply := connection.getresponse()).status == 200:
                return reply
            error = json.load(reply)["error"]
            if error["code"] == "too_large":
                raise lockstep.TooLarge(error["message"])
            assert error["code"] == "overloaded", error

        with contextlib.ExitStack() as stack:
            replies = [eventually(ask, 120) for _ in range(2)]
            assert client.table("documents").upsert([{"id": 0, "body": document(0)}]).statuses == ["applied"]
            time.sleep(10)
            for reply in replies:
                assert [row["body"] for row in json.load(reply)["rows"]] == list(map(document, range(rows)))

    def take_1000_snapshots(self):
        table, names = self.table("wide"), [f"s{number}" for number in range(SNAPSHOTS)]
        for number, name in enumerate(names):
            if number % 100 == 0:
                table.upsert([{"id": -1, "c0": number}])
            despite_a_slow_disk(table.create_snapshot, name)
        for number in range(0, SNAPSHOTS, 37):
            assert table.get([{"id": -1}], select=["c0"], snapshot=names[number])[0]["c0"] == number - number % 100
        for name in names:
            with contextlib.suppress(lockstep.NotFound):
                table.drop_snapshot(name)
        assert table.snapshots() == []

    def patch_1000_columns(self):
        self.patches += 1
        table, cells = self.table("wide"), {f"c{number}": self.patches + number for number in range(WIDTH)}
        table.patch([{"id": key, **cells} for key in range(200)], create=True)
        assert table.get([{"id": random.randrange(200)}])[0].items() >= cells.items()

    def update_some_users(self):
        self.visits += self.table("users").update_where(f"id < {FEW_USERS}", {"visits": "visits + 1"})
        assert self.visits % FEW_USERS == 0 and self.table("users").aggregate(["sum(visits)"])[0]["sum(visits)"] == self.visits

    def update_every_passage(self):
        return may_be_refused(lambda: self.table("passages").update_where("true", {"topic": "topic"}) and None)
