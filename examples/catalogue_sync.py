"""Keeps a searchable catalogue in step with a database, through a change stream that reorders and repeats events.

    python examples/catalogue_sync.py

The source is SQLite, whose triggers number every change. That number is the table's sequence column,
so the consumer needs no ordering, no deduplication and no exactly-once delivery.
"""

import argparse
import random
import sqlite3
from typing import Any

import lockstep

SOURCE = """
CREATE TABLE products (sku INTEGER PRIMARY KEY, title TEXT, cents INTEGER);
CREATE TABLE changes (seq INTEGER PRIMARY KEY AUTOINCREMENT, deleted, sku, title, cents);
CREATE TRIGGER added AFTER INSERT ON products BEGIN INSERT INTO changes VALUES (NULL, 0, new.sku, new.title, new.cents); END;
CREATE TRIGGER edited AFTER UPDATE ON products BEGIN INSERT INTO changes VALUES (NULL, 0, new.sku, new.title, new.cents); END;
CREATE TRIGGER removed AFTER DELETE ON products BEGIN INSERT INTO changes VALUES (NULL, 1, old.sku, NULL, NULL); END;
"""
WORDS = [["red", "green", "black", "white"], ["steel", "oak", "wool", "glass"], ["kettle", "chair", "blanket", "lamp"]]


def run_the_shop(database: sqlite3.Connection, rng: random.Random) -> None:
    for _ in range(5000):
        sku, title, cents = rng.randrange(500), " ".join(map(rng.choice, WORDS)), rng.randrange(500, 20_000)
        if rng.random() < 0.2:
            database.execute("DELETE FROM products WHERE sku = ?", (sku,))
        else:
            database.execute("INSERT INTO products VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET cents = excluded.cents", (sku, title, cents))


def as_op(event: dict[str, Any]) -> lockstep.Upsert | lockstep.Delete:
    row = {name: value for name, value in event.items() if name != "deleted"}
    return lockstep.Delete(row) if event["deleted"] else lockstep.Upsert(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:7400")
    rng, database = random.Random(1), sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    database.executescript(SOURCE)
    run_the_shop(database, rng)

    events = [dict(event) for event in database.execute("SELECT * FROM changes")]
    delivered = events + rng.sample(events, len(events) // 3)
    rng.shuffle(delivered)

    with lockstep.Client(parser.parse_args().url) as client:
        catalogue = client.table("catalogue")
        catalogue.create(
            {"sku": "int64", "seq": "int64", "title": "string", "cents": "int64"},
            key=["sku"],
            sequence="seq",
            indexes=[lockstep.TextIndex("title")],
        )
        stale = 0
        for start in range(0, len(delivered), 500):
            stale += catalogue.write(map(as_op, delivered[start : start + 500])).statuses.count("stale")

        copied = [(row["sku"], row["title"], row["cents"]) for chunk in catalogue.scan() for row in chunk]
        if copied != [tuple(row) for row in database.execute("SELECT * FROM products ORDER BY sku")]:
            raise SystemExit("the catalogue differs from its source")
        print(f"{len(delivered)} events, {stale} of them stale: the catalogue equals its source, {len(copied)} products")
        for row in catalogue.query(text="red kettle", filter="cents < $most", params={"most": 5000}, limit=3):
            print(f"{row['title']}: {row['cents'] / 100:.2f}")


if __name__ == "__main__":
    main()
