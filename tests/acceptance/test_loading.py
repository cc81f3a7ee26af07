"""`lockstep load` and `lockstep export`: formats, spellings, broken lines, change streams and round trips."""

import gzip
import itertools
import json
import subprocess
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from harness import BINARY, ApiError, Table, columns_of, eventually, text_index, vector_index

ROWS = [{"id": 1, "name": "Zoë", "price": 1.5}, {"id": 2, "name": "Bo", "price": None}]
PLACEHOLDER = "__debezium_unavailable_value"
_names = (f"loaded{number}" for number in itertools.count())


class Loader:
    """Loads files of a test's folder into one table."""

    def __init__(self, node, folder):
        self.table, self.folder = Table(node, next(_names)), folder

    def command(self, *arguments):
        return [BINARY, "load", self.table.name, *map(str, arguments), "--url", f"http://{self.table.node.address}"]

    def run(self, name, content, *flags):
        """`-` is standard input."""
        content = content.encode() if isinstance(content, str) else content
        if name != "-":
            (self.folder / name).write_bytes(content)
        return subprocess.run(self.command(name, *flags), input=content if name == "-" else b"", cwd=self.folder,
                              capture_output=True, timeout=120, check=False)

    def load(self, name, content, *flags):
        result = self.run(name, content, *flags)
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)

    def refusal(self, name, content, *flags):
        result = self.run(name, content, *flags)
        assert result.returncode == 1, result
        return result.stderr.decode()

    def rows(self):
        return columns_of(self.table.rows(limit=10_000, select=list(self.types())))

    def types(self):
        return {column["name"]: column["type"] for column in self.table.describe()["columns"]}

    def assert_no_table(self):
        with pytest.raises(ApiError, match="not_found"):
            self.table.describe()


@pytest.fixture
def new_loader(cluster, tmp_path):
    """Each table is dropped afterwards, so that the nodes do not gather hundreds of shards."""
    made = []

    def make():
        made.append(Loader(cluster.nodes[0], tmp_path))
        return made[-1]

    yield make
    for loader in made:
        loader.table.node.send("DELETE", f"/v1/tables/{loader.table.name}")


@pytest.fixture
def loader(new_loader):
    return new_loader()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def written_by(write, data):
    sink = pa.BufferOutputStream()
    write(data, sink)
    return sink.getvalue().to_pybytes()


def write_stream(data, sink):
    with pa.ipc.new_stream(sink, data.schema) as writer:
        writer.write_table(data)


FORMATS = {
    "csv": "id,name,price\n1,Zoë,1.5\n2,Bo,\n".encode(),
    "tsv": "id\tname\tprice\n1\tZoë\t1.5\n2\tBo\t\n".encode(),
    "json": json.dumps(ROWS, indent=2).encode(),
    "jsonl": json_lines(ROWS).encode(),
    "parquet": written_by(pq.write_table, pa.Table.from_pylist(ROWS)),
    "arrow": written_by(pyarrow.feather.write_feather, pa.Table.from_pylist(ROWS)),
    "arrows": written_by(write_stream, pa.Table.from_pylist(ROWS)),
}
COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".zst": lambda content: pa.compress(content, "zstd", asbytes=True)}


@pytest.mark.parametrize("extension", FORMATS)
def test_each_format_loads_plain_or_compressed_from_a_file_or_a_pipe(loader, extension):
    for (suffix, compress), is_piped in itertools.product(COMPRESSIONS.items(), [True, False]):
        assert loader.load("-" if is_piped else f"rows.{extension}{suffix}", compress(FORMATS[extension]))["written"] == 2
        assert loader.rows() == ROWS, (suffix, is_piped)
        loader.table.delete([1, 2])


def test_several_files_make_one_table(loader):
    (loader.folder / "more.jsonl").write_text('{"id": 2, "n": 2.5, "note": "x"}\n')
    loader.load("first.csv", "id,n\n1,7\n", "more.jsonl")
    assert loader.rows() == [{"id": 1, "n": 7.0, "note": None}, {"id": 2, "n": 2.5, "note": "x"}]


def test_headings_match_in_another_case_or_with_spaces(loader):
    loader.load("a.csv", "ID, Unit Price \n1,2.5\n")
    loader.load("b.csv", "Id,UNIT_PRICE\n2,3\n")
    loader.load("c.jsonl", '{"id": 3, "unitPrice": 4}\n')
    assert loader.rows() == [{"id": 1, "unit_price": 2.5}, {"id": 2, "unit_price": 3}, {"id": 3, "unit_price": 4}]


def test_common_date_spellings(loader):
    spellings = ["2024-01-31", "2024/1/31", "31.01.2024", "31/01/2024", "31 Jan 2024", "January 31, 2024", "31-JAN-24",
                 "2024-01-31T01:00:00+01:00", "Wed, 31 Jan 2024 00:00:00 GMT"]
    loader.load("dates.csv", "id,day\n" + "".join(f'{key},"{text}"\n' for key, text in enumerate(spellings)))
    assert [row["day"] for row in loader.rows()] == ["2024-01-31T00:00:00Z"] * len(spellings)


@pytest.mark.parametrize("late", ["A-7", "007", "123456789012345678901"])
def test_a_late_value_that_no_number_holds_keeps_the_column_as_text(loader, late):
    loader.load("-", "id,code\n" + "".join(f"{key},{key}\n" for key in range(3000)) + f"3000,{late}\n")
    assert [loader.table.get(key)["code"] for key in (7, 3000)] == ["7", late]


def test_arrow_types_without_a_column_type_of_their_own(loader):
    data = pa.table({"id": pa.array([1], pa.uint64()), "day": [date(2024, 1, 31)], "cost": [Decimal("1.234")], "point": [{"x": 1}]})
    loader.load("types.parquet", written_by(pq.write_table, data))
    assert loader.rows() == [{"id": 1, "day": "2024-01-31T00:00:00Z", "cost": 1.234, "point": {"x": 1}}]


@pytest.mark.parametrize("content, cause, flags, value", [
    (b"id;x\n1;7\n2;1.234\n", '"1.234" is ambiguous', ["--decimal", "comma"], 1234),
    (b'id,x\n1,7\n2,"1,234"\n', '"1,234" is ambiguous', ["--decimal", "comma"], 1.234),
    (b"id,x\n1,\n2,01/02/2024\n", '"01/02/2024" is ambiguous', ["--dates", "dmy"], "2024-02-01T00:00:00Z"),
    ("id,x\n2,Привет\n".encode("cp1251"), "not UTF-8", ["--encoding", "windows-1251"], "Привет"),
    (b"sku,x\n2,7\n", "name the key", ["--key", "sku"], 7),
])
def test_what_is_ambiguous_names_the_cause_and_the_flag_and_writes_nothing(loader, content, cause, flags, value):
    message = loader.refusal("open.csv", content)
    assert cause in message and flags[0] in message, message
    loader.assert_no_table()
    loader.load("open.csv", content, *flags)
    assert loader.rows()[-1]["x"] == value


def test_a_broken_line_is_named_with_the_rows_written_before_it(loader):
    message = loader.refusal("stock.csv", 'id,note\n1,"two\nlines"\n2,b\n3,too,many\n4,d\n')
    assert "stock.csv:5" in message and "2 rows written" in message and "--rejects" in message, message
    assert loader.table.ids() == [1, 2]


def test_a_broken_line_that_hides_a_type_creates_no_table(loader):
    broken = 'id,price,note\n1,,x\n2,3,"open\n3,4.5,b\n'
    message = loader.refusal("stock.csv", broken)
    assert "stock.csv:3" in message and "0 rows written" in message, message
    loader.load("stock.csv", broken.replace('"', ""))
    assert loader.table.ids(filter="price > 4") == [3]


def test_a_lost_leading_zero_and_a_guessed_century_are_pointed_out(loader):
    assert b"first.csv:" not in loader.run("first.csv", "id,zip,born\n1,12345,31.12.1965\n").stderr
    result = loader.run("second.csv", "id,zip,born\n2,01234,31.12.65\n")
    assert result.returncode == 0 and b'"01234" loses its leading zero' in result.stderr and b"no century" in result.stderr, result.stderr


def test_rejects_are_set_aside_in_a_file_that_loads_once_corrected(loader):
    summary = loader.load("stock.csv", "id,n\n1,5\n2,5,5\n,6\n4,many\n5,5\n", "--type", "n=int64", "--rejects", "bad.csv")
    assert (summary["written"], summary["rejected"], loader.table.ids()) == (2, 3, [1, 5])
    rejected = (loader.folder / "bad.csv").read_text()
    assert rejected == "id,n\n2,5,5\n,6\n4,many\n"
    loader.load("bad.csv", rejected.replace("5,5", "5").replace(",6", "3,6").replace("many", "9"))
    assert loader.table.ids() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name, content", [("cut.jsonl.gz", gzip.compress(json_lines({"id": key} for key in range(999)).encode())[:-40]),
                                           ("cut.parquet", FORMATS["parquet"][:-9]), ("cut.json", b'[{"id": 1},'), ("empty.csv", b"")],
                         ids=lambda value: value if isinstance(value, str) else "")
def test_a_file_that_was_cut_short_is_a_failure(loader, name, content):
    assert name in loader.refusal(name, content)


def test_a_tsv_that_never_quotes_needs_its_flag(loader):
    content = 'id\ttitle\n1\t"Hello" she said\n2\t"open\n'
    assert "--no-quotes" in loader.refusal("titles.tsv", content)
    loader.load("titles.tsv", content, "--no-quotes")
    assert [row["title"] for row in loader.rows()] == ['"Hello" she said', '"open']


def test_a_dry_run_prints_a_definition_and_changes_nothing(loader):
    definition = loader.load("rows.csv", FORMATS["csv"], "--text", "name", "--dry-run")
    loader.assert_no_table()
    loader.table.call("PUT", "", definition)
    assert loader.types() == {"id": "int64", "name": "string", "price": "float64"}
    loader.load("rows.csv", FORMATS["csv"], "--dry-run")
    assert loader.rows() == []


def test_loading_again_gives_the_same_rows_and_the_last_of_a_key_wins(loader):
    content = "id,n\n" + "".join(f"{number % 100},{number}\n" for number in range(40_000))
    for _ in range(2):
        loader.load("repeats.csv", content)
        assert loader.rows() == [{"id": key, "n": 39_900 + key} for key in range(100)]


@pytest.mark.parametrize("content, flags, cause", [("id,nmae\n1,x\n", [], '"name"'), ("id,price\n1,low\n", [], "expected float64"),
                                                   ("id,name\n1,x\n", ["--key", "name"], "its key is id")])
def test_a_file_that_does_not_fit_its_table_is_refused(loader, content, flags, cause):
    loader.load("rows.csv", FORMATS["csv"])
    assert cause in loader.refusal("other.csv", content, *flags)
    assert loader.rows() == ROWS


COLUMNS = {"id": "int64", "flag": "bool", "n": "int64", "x": "float64", "s": "string", "raw": "binary", "at": "timestamp",
           "tags": "string_list", "meta": "json", "emb": 2, "Odd Name": "string", "unused": "timestamp"}
AWKWARD = {
    "flag": [True, False],
    "n": [0, 2**63 - 1, -2**63],
    "x": [0.0, -0.0, 3.0, 0.1 + 0.2, 5e-324, 1.7976931348623157e308, 1e15, 1e16, 123456789012345680.0, 1e-7],
    "s": ["", " padded ", "NULL", "007", "1.5", "true", "2024-01-31", "[1]", "a\r\n\"b\"\0\u2028\ufeff", "😀", PLACEHOLDER],
    "raw": ["", "AAH/", "1234"],
    "at": ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z", "1969-12-31T23:59:59.999999Z"],
    "tags": [[], [""], ["a", "a", "\n"]],
    "meta": [{}, [], "text", "2024-01-31T00:00:00Z", 2**53 + 1, 1.5, False, {"a": [None, {"b": 2**63 - 1}]}, ["x"]],
    "emb": [[0.0, -0.0], [0.1, 1e-40], [3e17, -1.0]],
    "Odd Name": ["2024-01-31T00:00:00+01:00"],
}


@pytest.fixture(scope="module")
def awkward(cluster):
    table = cluster.create(COLUMNS, indexes=[text_index("s", "english"), vector_index()])
    table.upsert({"id": key, **{name: values[key] for name, values in AWKWARD.items() if key < len(values)}} for key in range(12))
    return table


@pytest.mark.parametrize("extension", ["parquet", "arrow", "jsonl"])
def test_an_export_of_every_type_loads_back_as_the_same_rows(awkward, new_loader, tmp_path, extension):
    path = tmp_path / f"export.{extension}"
    assert json.loads(awkward.node.cli("export", awkward.name, path).stdout) == {"rows": 12}
    original = awkward.describe()
    inferred, prepared = new_loader(), new_loader()
    prepared.table.call("PUT", "", {"columns": original["columns"], "key": ["id"]})
    for loader in (inferred, prepared):
        loader.load(path.name, path.read_bytes())
        # As text, since -0.0 == 0.0 and 1 == True.
        assert json.dumps(loader.rows()) == json.dumps(columns_of(awkward.rows(limit=99, select=list(COLUMNS))))
    if extension != "jsonl":
        copy = inferred.table.describe()
        assert copy["columns"] == original["columns"]
        assert [(index["name"], index.get("analyzer")) for index in copy["indexes"]] == [("s", "english"), ("emb", None)]


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
@pytest.mark.parametrize("count", [0, 1])
def test_an_export_carries_its_key_and_sequence(cluster, loader, tmp_path, extension, count):
    columns = {"raw": "binary", "flag": "bool", "at": "timestamp", "name": "string", "seen": "timestamp"}
    table = cluster.create(columns, key=["name", "raw", "flag", "at"], shard_by=["name"], sequence="seen")
    rows = [{"raw": "AA==", "flag": True, "at": "2024-01-31T00:00:00Z", "name": "7", "seen": "2024-02-01T00:00:00Z"}][:count]
    table.upsert(rows)
    table.node.cli("export", table.name, path := tmp_path / f"keys.{extension}")
    loader.load(path.name, path.read_bytes())
    assert loader.rows() == rows
    assert all(loader.table.describe()[part] == table.describe()[part] for part in ("columns", "key", "shard_by", "sequence"))


def test_a_patch_keeps_the_columns_that_it_does_not_name(loader):
    loader.load("rows.csv", FORMATS["csv"])
    loader.load("prices.csv", "id,price,gone\n1,9,no\n2,,yes\n3,4,\n", "--patch", "--delete-when", "gone")
    assert loader.rows() == [{"id": 1, "name": "Zoë", "price": 9}, {"id": 3, "name": None, "price": 4}]


def test_a_misspelt_marker_of_deletes_is_noticed(loader):
    assert '"opp"' in loader.refusal("log.csv", "id,op\n1,delete\n", "--delete-when", "opp=delete")
    loader.assert_no_table()
    # In JSON, only the deletes may have the field.
    assert b'"opp"' in loader.run("log.jsonl", '{"id": 1, "op": "delete"}', "--delete-when", "opp=delete").stderr


def plain_event(position, key, name):
    return {"op": "upsert" if name else "delete", "id": key, "name": name, "lsn": position}


def envelope(position, key, name, **others):
    change = {"op": "u", "after": {"id": key, "name": name, **others}} if name else {"op": "d", "before": {"id": key}, "after": None}
    return {"before": None, **change, "source": {"connector": "postgresql", "lsn": position}, "ts_ms": 0}


@pytest.mark.parametrize("event, flags", [(plain_event, ["--delete-when", "op=delete"]), (envelope, ["--debezium"])], ids=["log", "debezium"])
def test_a_shuffled_redelivered_stream_ends_as_the_ordered_one(new_loader, rng, event, flags):
    changes = [(position, rng.randrange(200), f"name {position}" if rng.random() < 0.7 else None) for position in range(1, 2000)]
    last = {key: {"id": key, "name": name, "lsn": position} for position, key, name in changes}
    shuffled = changes + rng.sample(changes, 700)
    rng.shuffle(shuffled)
    for stream in (changes, shuffled):
        loader = new_loader()
        for part in (stream[:1000], stream[1000:]):
            loader.load("-", json_lines(event(*change) for change in part), "--sequence", "lsn", *flags)
        assert loader.rows() == [row for _, row in sorted(last.items()) if row["name"]]


def test_debeziums_placeholder_is_never_stored(loader):
    large = {"tags": ["a"], "meta": {"a": 1}}
    unchanged = {"tags": [PLACEHOLDER], "meta": PLACEHOLDER}
    events = [envelope(1, 1, "kept", n=1, **large), envelope(2, 1, PLACEHOLDER, n=2, **unchanged), None,
              {"schema": None, "payload": envelope(3, 2, PLACEHOLDER, n=3, **unchanged)}]
    loader.load("events.jsonl", json_lines(events), "--debezium", "--sequence", "source.lsn")
    assert loader.rows() == [{"id": 1, "name": "kept", "n": 2, **large, "lsn": 2},
                             {"id": 2, "name": None, "n": 3, "tags": None, "meta": None, "lsn": 3}]


def test_a_live_stream_is_written_as_it_arrives(loader):
    loader.load("first.jsonl", json_lines([envelope(1, 1, "a")]), "--debezium", "--sequence", "lsn")
    with subprocess.Popen(loader.command("-", "--debezium"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for position in (2, 3):
            print(json.dumps(envelope(position, position, "b")), file=process.stdin, flush=True)
            eventually(lambda key=position: loader.table.get(key))
        assert json.loads(process.communicate()[0])["written"] == 2
