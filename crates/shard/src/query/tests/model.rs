//! Random reads of random layouts, at old positions too, against a plain map: with and without zone maps and
//! indexes, and on two replicas that must agree to the bit.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_filter::json::{self, Integers};
use lockstep_filter::{Cells, Expression, Filter, Ranks, Scalar};
use lockstep_model::{ColumnType, IndexSpec, Key, Op, Params, Position, Table, TableChange, Target, Value, ValueType};
use rand::prelude::*;

use super::{ShardRead, ShardReply, Shortcuts, aggregation, filter, groups, operand, scan, search, value_index};
use crate::Reader;
use crate::query::{Collapse, Counts, Hit, Operand, Search};
use crate::tests::Fixture;

const COLUMNS: [(&str, ColumnType); 9] = [
    ("id", ColumnType::Int64),
    ("part", ColumnType::String),
    ("n", ColumnType::Int64),
    ("x", ColumnType::Float64),
    ("s", ColumnType::String),
    ("ok", ColumnType::Bool),
    ("raw", ColumnType::Binary),
    ("tags", ColumnType::StringList),
    ("meta", ColumnType::Json),
];

type Rows = BTreeMap<Key, Vec<Value>>;

fn pick<T: Clone>(rng: &mut StdRng, from: &[T]) -> T {
    from.choose(rng).unwrap().clone()
}

/// Some are longer than a zone map keeps, and some than an index does.
fn word(rng: &mut StdRng) -> String {
    let stem = pick(rng, &[("", 0), ("", 0), ("", 0), ("", 0), ("€", 22), ("\u{10FFFF}", 16), ("a", 1024)]);
    stem.0.repeat(stem.1) + pick(rng, &["", "a", "ab", "b"])
}

fn random_row(rng: &mut StdRng) -> Vec<Value> {
    let id = rng.random_range(0..30_i64);
    let text = format!("{:?}", word(rng).replace('\u{10FFFF}', "z"));
    let inner = [
        "1",
        "1.0",
        "-0.0",
        "2.5",
        "-3",
        "9007199254740993",
        "9223372036854775808",
        "9223372036854775809",
        "9223372036854775808.0",
        "true",
        "null",
        "[1, 1.0, \"a\"]",
        "[2.5, [1], null, \"ab\", -3]",
        "[]",
        "{}",
        &text,
        &text,
    ];
    let mut row = vec![
        id.into(),
        pick(rng, &["", "a"]).into(),
        (id / 3 + rng.random_range(-2..1)).into(),
        pick(rng, &[-0.0, 0.0, 0.1, -2.5, 1.0, 1e17]).into(),
        word(rng).into(),
        rng.random::<bool>().into(),
        Value::Binary(vec![pick(rng, &[0, 255]); pick(rng, &[0, 1, 70])]),
        (0..rng.random_range(0..4)).map(|_| word(rng).into()).collect::<Vec<_>>().into(),
        Value::Json(format!("{{\"p\": {}}}", pick(rng, &inner))),
    ];
    row[2..].iter_mut().filter(|_| rng.random_bool(0.15)).for_each(|cell| *cell = Value::Null);
    row
}

fn random_filter(rng: &mut StdRng, depth: u32) -> String {
    if depth > 0 && rng.random_bool(0.6) {
        let (left, right) = (random_filter(rng, depth - 1), random_filter(rng, depth - 1));
        return pick(rng, &[format!("({left} AND {right})"), format!("({left} OR {right})"), format!("NOT ({left})")]);
    }
    let leaves = "? ~ #;? ~ #;? IN (#, #);? BETWEEN # AND #;? IS NULL;? + 1 ~ #;s ~ @;part ~ @;meta.p ~ @;meta.p IN (#, @);\
        meta.p = true;ok;s LIKE 'a%';meta.p LIKE 'a_';array_has_any(tags, [@, @]);tags IS NULL;raw ~ x'ff';raw > x'ffff';\
        meta.p[0] ~ #;meta.p[0] IS NULL;meta.p[*] IS NULL;array_contains(meta.p[*], #);array_contains(meta.p[*], @);\
        array_has_all(meta.p[*], [#, #])";
    let leaf = pick(rng, &leaves.split(';').collect::<Vec<_>>());
    let fill = |next| match next {
        '#' => pick(
            rng,
            &[
                "0",
                "1",
                "1.0",
                "2.5",
                "-3",
                "7",
                "20",
                "9007199254740992",
                "9007199254740993",
                "9223372036854775808",
                "NULL",
            ],
        )
        .into(),
        '@' => format!("'{}'", word(rng)),
        '?' => pick(rng, &["id", "n", "x", "meta.p"]).into(),
        '~' => pick(rng, &["=", "!=", "<", "<=", ">", ">="]).into(),
        other => String::from(other),
    };
    leaf.chars().map(fill).collect()
}

/// Two replicas of one random log, each in a layout of its own, and the rows at each position.
fn history(rng: &mut StdRng) -> ([Fixture; 2], Vec<(Position, Rows)>) {
    let mut spec = Fixture::spec(&COLUMNS);
    spec.key.push("part".into());
    let value_type = pick(rng, &[ValueType::BOOL, ValueType::INT64, ValueType::FLOAT64, ValueType::STRING]);
    let mut indexes = ["n", "x", "s", "ok", "raw", "tags"].map(|column| value_index(column, None)).to_vec();
    indexes.retain(|_| rng.random());
    indexes.push(value_index("meta.p", Some(value_type)));
    indexes.push(IndexSpec {
        name: "inner".into(),
        ..value_index(pick(rng, &["meta..p[0]", "meta..p[*]"]), Some(value_type))
    });
    let mut replicas = [1..6, 1..100].map(|block_rows| Fixture::new(&spec, rng.random_range(block_rows)));
    let (mut rows, mut history) = (Rows::new(), Vec::new());
    for _ in 0..8 {
        let mut ops = Vec::new();
        for _ in 0..rng.random_range(1..30) {
            let row = random_row(rng);
            let key = Key::of_values(&row[..2]).unwrap();
            if rng.random_bool(0.2) {
                rows.remove(&key);
                ops.push((Op::Delete { if_version: None }, row));
            } else {
                rows.insert(key, row.clone());
                ops.push((Op::Upsert { if_version: None }, row));
            }
        }
        if rng.random_bool(0.2) {
            let sql = format!("id % 2 = 0 AND {}", random_filter(rng, 1));
            matching(&replicas[0].table, &rows, &sql).keys().for_each(|key| drop(rows.remove(key)));
            ops.push((Op::DeleteWhere { filter: sql, sequence: None }, Vec::new()));
        }
        let index = indexes.pop();
        for replica in &mut replicas {
            replica.write(ops.clone());
            index.iter().for_each(|index| replica.alter(&TableChange::AddIndex(index.clone())));
            match rng.random_range(0..6) {
                0 | 1 => replica.flush(),
                2 => replica.shard.compact().unwrap(),
                3 => replica.maintain(),
                _ => {}
            }
        }
        history.push((replicas[0].reader().position(), rows.clone()));
    }
    (replicas, history)
}

fn cell<'a>(table: &Table, row: &'a [Value], target: &Target) -> &'a Value {
    &row[table.columns.iter().position(|column| column.id == target.column).unwrap()]
}

fn matching(table: &Table, rows: &Rows, sql: &str) -> Rows {
    let Some(filter) = filter(sql).map(|_| Filter::compile(table, sql, &Params::new()).unwrap()) else {
        return rows.clone();
    };
    let arrays = filter.columns().iter().map(|column| {
        let target = Target::at_keys(column.id, Vec::new());
        let cells: Vec<_> = rows.values().map(|row| cell(table, row, &target).clone()).collect();
        Value::to_array(column.ty, &cells).unwrap()
    });
    let arrays: Vec<_> = arrays.collect();
    let passing = rows.iter().enumerate().filter(|(number, _)| filter.matches(&arrays, *number));
    passing.map(|(_, (key, row))| (key.clone(), row.clone())).collect()
}

fn value_at(table: &Table, row: &[Value], operand: &Operand) -> Value {
    let as_list = |value: Scalar<'_>| match value.elements() {
        Some(elements) => Value::List(elements.into_iter().map(Scalar::into_value).collect()),
        None => value.into_value(),
    };
    match operand {
        Operand::Stored(target) => match cell(table, row, target) {
            Value::Json(document) => as_list(json::extract(document, &target.path, Integers::Exact)),
            value => value.clone(),
        },
        Operand::Computed(text) => {
            let expression = Expression::compile(table, &text.sql, &text.params, &[]).unwrap();
            let array = |column: &lockstep_model::Column| {
                let value = cell(table, row, &Target::at_keys(column.id, Vec::new()));
                (Value::to_array(column.ty, std::slice::from_ref(value)).unwrap(), column.ty)
            };
            let arrays: Vec<_> = expression.columns().iter().map(array).collect();
            let cells: Vec<_> = arrays.iter().map(|(array, ty)| Cells::new(array, *ty, Integers::Exact)).collect();
            as_list(expression.evaluate(&cells, 0, &Ranks::NONE))
        }
        Operand::Ranges { of, bounds } => {
            let numbers =
                elements(value_at(table, row, of)).into_iter().filter(|value| Scalar::from(value).as_float().is_some());
            let ranges = numbers.filter_map(|value| bounds.iter().rposition(|bound| *bound <= value));
            Value::List(ranges.map(|range| Value::Int(range as i64)).collect())
        }
    }
}

fn elements(value: Value) -> BTreeSet<Value> {
    match value {
        Value::List(elements) => elements.into_iter().filter(|element| !element.is_null()).collect(),
        Value::Null => BTreeSet::new(),
        value => [value].into(),
    }
}

fn facet(table: &Table, rows: &Rows, operand: &Operand) -> BTreeMap<Value, u64> {
    let mut counts = BTreeMap::new();
    for value in rows.values().flat_map(|row| elements(value_at(table, row, operand))) {
        *counts.entry(value).or_default() += 1;
    }
    counts
}

fn as_map(counts: &Counts) -> BTreeMap<Value, u64> {
    let map = BTreeMap::from_iter(counts.most_frequent(usize::MAX));
    assert_eq!(map.len(), counts.distinct(), "a value is counted in two forms");
    map
}

/// Checks every page of `request`, and gives them as text, in which −0.0 and `1.0` would show.
fn check_pages(reader: &Reader, mut request: Search, shortcuts: Shortcuts, matches: &Rows, case: &str) -> String {
    let table = reader.table();
    let hit = |(key, row): (&Key, &Vec<Value>)| {
        let score = request.score.as_ref().and_then(|score| Scalar::from(&value_at(table, row, score)).as_float());
        let by =
            request.order.iter().map(|by| by.target.as_ref()).chain(request.collapse.iter().map(|it| Some(&it.by)));
        let rank = by.map(|by| by.map_or(score.map_or(Value::Null, Value::Float), |by| value_at(table, row, by)));
        Hit { key: key.clone(), rank: rank.collect(), score }
    };
    let mut sorted: Vec<Hit> = matches.iter().map(hit).collect();
    sorted.sort_by(|a, b| a.cmp_by(b, &request.order));
    let (all, mut groups) = (sorted.len() as u64, BTreeMap::<Value, u64>::new());
    if let Some(Collapse { rows, .. }) = request.collapse {
        sorted.retain(|hit| {
            *groups.entry(hit.rank.last().unwrap().clone()).and_modify(|count| *count += 1).or_insert(1) <= rows as u64
        });
    }
    let facets: Vec<_> = request.facets.iter().map(|target| facet(table, matches, target)).collect();
    let (mut left, mut pages) = (&sorted[..], String::new());
    loop {
        let page = search(reader, &request, shortcuts);
        assert_eq!(page.hits, left.split_off(..request.limit.min(left.len())).unwrap(), "{case}");
        assert_eq!(page.more, !left.is_empty(), "{case}");
        assert_eq!(page.total, if request.count { all } else { 0 }, "{case}");
        assert!(as_map(&page.groups) == groups || !request.count, "{case}");
        assert_eq!(Vec::from_iter(page.facets.iter().map(as_map)), facets, "{case}");
        assert!(page.work.blocks_read <= page.work.blocks && page.work.rows_read <= reader.rows(), "{case}");
        pages += &format!("{:?}", (&page.hits, &page.facets));
        if !page.more || request.collapse.is_some() {
            return pages;
        }
        request.after = page.hits.last().cloned();
    }
}

fn check_export(reader: &Reader, sql: &str, max_bytes: usize, matches: &Rows, case: &str) {
    let columns: Vec<_> = reader.table().columns.iter().map(|column| column.id).collect();
    let mut exported: Vec<(Key, Vec<Value>)> = Vec::new();
    loop {
        let after = exported.last().map(|(key, _)| key.clone());
        let read = ShardRead::Scan { filter: filter(sql), columns: columns.clone(), after, max_bytes };
        let Ok(ShardReply::Chunk(chunk)) = reader.read(&read) else { panic!("{case}") };
        for (row, key) in chunk.keys.into_iter().enumerate() {
            let cells = chunk.rows.columns().iter().zip(COLUMNS).map(|(array, (_, ty))| Value::of_cell(array, ty, row));
            exported.push((key, cells.collect()));
        }
        if chunk.last {
            return assert_eq!(exported, Vec::from_iter(matches.clone()), "{case}");
        }
    }
}

#[test]
fn no_layout_zone_map_or_index_changes_an_answer() {
    const SORTS: [&str; 15] = [
        "-id",
        "part",
        "n",
        "-n",
        "x",
        "-x",
        "s",
        "-s",
        "ok",
        "-raw",
        "meta.p",
        "-meta.p",
        "x * n",
        "-coalesce(meta.p, s)",
        "(meta.p[*])",
    ];
    const METRICS: [&str; 10] = [
        "count(*)",
        "sum(x)",
        "avg(n)",
        "min(x)",
        "max(meta.p)",
        "min(meta.p)",
        "sum(meta.p)",
        "count(distinct meta.p)",
        "sum(x * n)",
        "min(0 * x)",
    ];
    for seed in 0..30 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (replicas, history) = history(rng);
        let table = &replicas[0].table;
        for _ in 0..20 {
            let (position, rows) = history[3..].choose(rng).unwrap();
            let readers = replicas.each_ref().map(|replica| replica.shard.view().at(*position).unwrap());
            let sql = if rng.random_bool(0.9) { random_filter(rng, 2) } else { String::new() };
            let mut order: Vec<_> = (0..rng.random_range(0..3)).map(|_| pick(rng, &SORTS)).collect();
            let score = rng.random_bool(0.2).then(|| pick(rng, &["n * x", "ln(n)", "meta.p + 0"]));
            order.extend(score.map(|_| "-_score"));
            let grouped = pick(rng, &["x", "s", "tags", "meta.p", "n % 3", "(meta.p[*])"]);
            let mut request =
                Search { count: rng.random_bool(0.3), ..scan(table, &sql, &order, rng.random_range(2..20)) };
            let ranges =
                Operand::Ranges { of: operand(table, "meta.p").unwrap().into(), bounds: vec![0.into(), 2.5.into()] };
            request
                .facets
                .extend([operand(table, grouped).unwrap(), ranges].into_iter().filter(|_| rng.random_bool(0.3)));
            request.score = score.and_then(|score| operand(table, score));
            request.collapse = rng.random_bool(0.3).then(|| Collapse {
                by: operand(table, pick(rng, &["n", "s", "meta.p", "id / 4"])).unwrap(),
                rows: rng.random_range(1..4),
            });

            let (matches, case) = (matching(table, rows, &sql), format!("seed {seed}: {sql} by {order:?}"));
            let obvious = check_pages(&readers[1], request.clone(), Shortcuts::None, &matches, &case);
            let aggregation = aggregation(table, &[grouped.into(), "ok".into()], &METRICS.map(Into::into)).unwrap();
            let [first, second] = readers.each_ref().map(|reader| {
                assert_eq!(check_pages(reader, request.clone(), Shortcuts::All, &matches, &case), obvious, "{case}");
                (aggregation.finish(groups(reader, &sql, &aggregation).unwrap()).unwrap(), digest(reader))
            });
            assert_eq!(first, second, "{case}");
            check_export(&readers[0], &sql, pick(rng, &[0, 4000, 1 << 20]), &matches, &case);
        }
    }
}

fn digest(reader: &Reader) -> crate::query::Digest {
    let Ok(ShardReply::Digest(digest)) = reader.read(&ShardRead::Digest) else { panic!("no digest") };
    digest
}

#[test]
fn a_digest_tells_any_two_contents_apart() {
    let mut spec = Fixture::spec(&["id", "seq", "a", "b"].map(|name| (name, ColumnType::Int64)));
    spec.sequence = Some("seq".into());
    let row = |cells: &[i64]| cells.iter().map(|&cell| if cell < 0 { Value::Null } else { cell.into() }).collect();
    let (upsert, delete) =
        (|cells| (Op::Upsert { if_version: None }, row(cells)), |cells| (Op::Delete { if_version: None }, row(cells)));
    let logs: [&[(Op, Vec<Value>)]; 9] = [
        &[],
        &[upsert(&[1, 1])],
        &[upsert(&[2, 1])],
        &[upsert(&[1, 1]), upsert(&[1, 1])],
        &[upsert(&[1, 1, 0])],
        &[upsert(&[1, 1, 5])],
        &[upsert(&[1, 1, -1, 5])],
        &[delete(&[1, 1])],
        &[delete(&[1, 2])],
    ];
    let hashes = logs.map(|log| {
        let mut fixture = Fixture::new(&spec, 4);
        log.iter().for_each(|op| drop(fixture.write(vec![op.clone()])));
        digest(&fixture.reader()).hash
    });
    assert_eq!(BTreeSet::from(hashes).len(), logs.len());
}
