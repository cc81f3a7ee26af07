"""One client rewrites passages while others read and search them. Every row that comes back is checked whole."""

import random
import re

import lockstep
import numpy as np

import corpus

COLUMNS = ["id", "revision", "topic", "body", "emb"]
LOADED_AT_ONCE, REWRITTEN_AT_ONCE = 1000, 200


class Everyday:
    def __init__(self, clients, nodes, rows):
        self.tables, self.replicas = [client.table("passages") for client in clients], [node.name for node in nodes]
        # A read must give a revision from the one acknowledged before it began to the one sent before it ended.
        self.sent, self.acknowledged = np.zeros(rows, np.int16), np.zeros(rows, np.int16)
        self.found_neighbours = []
        types = {"id": "int64", "revision": "int64", "topic": "int64", "body": "string", "emb": lockstep.Vector(corpus.DIMENSIONS)}
        indexes = [lockstep.TextIndex("body"), lockstep.VectorIndex("emb", metric="l2"), lockstep.ValueIndex("topic")]
        self.table().create(types, key=["id"], shards=3, indexes=indexes)

    def table(self):
        return random.choice(self.tables)

    def load(self):
        """Gives the bytes of text and vectors."""
        total = 0
        for keys in np.array_split(np.arange(len(self.sent)), len(self.sent) // LOADED_AT_ONCE):
            rows = corpus.columns(keys, self.sent[keys])
            self.table().upsert(rows)
            total += rows["emb"].nbytes + sum(map(len, rows["body"]))
        return total

    def steps(self):
        return [(self.rewrite, 0.5), (self.get, 0.2), (self.find_a_marker, 0.5), (self.search_text, 1), (self.search_vectors, 1)]

    def rewrite(self):
        keys = random.sample(range(len(self.sent)), REWRITTEN_AT_ONCE)
        self.sent[keys] += 1
        assert set(self.table().upsert(corpus.columns(keys, self.sent[keys])).statuses) == {"applied"}
        self.acknowledged[keys] += 1

    def get(self):
        keys, floor = random.sample(range(len(self.sent)), 10), self.acknowledged.copy()
        rows = self.table().get({"id": keys}, select=COLUMNS)
        assert [row["id"] for row in rows] == keys
        self.check(rows, floor)

    def find_a_marker(self):
        floor = self.acknowledged.copy()
        key = random.choice(np.flatnonzero(floor).tolist() or [0])
        # A filter of `id = …` would give a token for one shard alone.
        page = self.table().query(filter=f"id >= {key}", select=COLUMNS, limit=1)
        self.check(page, floor)
        for revision, keys in [(page[0]["revision"], [key]), (page[0]["revision"] - 1, [])]:
            hits = self.table().query(text=corpus.marker(key, revision), select=["id"], snapshot=page.snapshot)
            assert [row["id"] for row in hits] == keys, (key, revision)

    def search_text(self):
        words = random.sample(corpus.WORDS[20:2000], 3)
        rows = self.on_every_replica(text=" ".join(words))
        assert len(rows) == 10 and all(set(words) & set(re.split("[. ]+", row["body"])) for row in rows), words

    def search_vectors(self):
        topic = random.randrange(corpus.TOPICS)
        near = corpus.vector(topic, np.random.default_rng())
        page = self.on_every_replica(near=near)
        assert len(page) == 10 and np.allclose([row["_distance"] for row in page], distances(near, page), rtol=1e-4)
        # Topics lie far apart, so the true neighbours are among this one's rows.
        others = self.table().query(filter=f"topic = {topic}", select=["id", "revision"], limit=10_000, snapshot=page.snapshot)
        assert [row["id"] for row in others] == list(range(topic, len(self.sent), corpus.TOPICS))
        nearest = {others[int(place)]["id"] for place in np.argsort(distances(near, others))[:10]}
        self.found_neighbours.append(len(nearest & {row["id"] for row in page}) / len(nearest))

    def recall(self):
        return np.mean(self.found_neighbours)

    def on_every_replica(self, **query):
        floor, (first, *others) = self.acknowledged.copy(), random.sample(self.replicas, len(self.replicas))
        page = self.table().query(**query, select=COLUMNS, limit=10, replica=first)
        self.check(page, floor)
        for replica in others:
            again = self.table().query(**query, select=COLUMNS, limit=10, replica=replica, snapshot=page.snapshot)
            assert again.to_arrow() == page.to_arrow(), (first, replica)
        return page

    def check(self, rows, floor):
        for row in rows:
            key, expected = row["id"], corpus.passage(row["id"], row["revision"])
            assert floor[key] <= row["revision"] <= self.sent[key], (key, row["revision"])
            assert all(np.array_equal(row[name], expected[name]) for name in COLUMNS), key

    def check_every_row(self):
        revisions = np.full(len(self.sent), -1)
        for rows in self.table().scan(select=["id", "revision"]):
            revisions[rows.to_numpy("id")] = rows.to_numpy("revision")
        assert np.array_equal(revisions, self.acknowledged)


def distances(near, rows):
    return [np.linalg.norm(corpus.passage(row["id"], row["revision"])["emb"] - near) for row in rows]
