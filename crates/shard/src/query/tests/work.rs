//! Pruning, limits and indexes cut the work that a read counts.

use std::path::Path;

use lockstep_model::{
    ColumnType, IndexKind, IndexKindSpec, IndexSpec, Key, TableChange, TextQuery, Value, ValueType, Work,
};

use super::{Search, Shortcuts, scan, search, value_index};
use crate::query::Ranking;
use crate::query::{Hit, Hits};
use crate::tests::{Fixture, INCOMING};

const ROWS: i64 = 12_800;
const BLOCK_ROWS: usize = 64;

/// Two generations, the second of which overwrites 30% of the first. `n` follows the key and `meta.p` does not.
fn overwritten() -> Fixture {
    let columns =
        [("id", ColumnType::Int64), ("n", ColumnType::Int64), ("v", ColumnType::String), ("meta", ColumnType::Json)];
    let mut spec = Fixture::spec(&columns);
    spec.auto_compact = Some(false);
    let mut fixture = Fixture::new(&spec, BLOCK_ROWS);
    for (version, tenths) in [("old", 10), ("new", 3)] {
        let row =
            |id: i64| vec![id.into(), id.into(), version.into(), Value::Json(format!("{{\"p\": {}}}", id % 1000))];
        fixture.upsert(&(0..ROWS).filter(|id| id % 10 < tenths).map(row).collect::<Vec<_>>());
        fixture.flush();
    }
    fixture
}

fn run(fixture: &Fixture, request: &Search) -> Hits {
    search(&fixture.reader(), request, Shortcuts::All)
}

fn count(fixture: &Fixture, sql: &str) -> (u64, Work) {
    let reply = run(fixture, &Search { count: true, ..scan(&fixture.table, sql, &[], 10) });
    (reply.total, reply.work)
}

fn key(id: i64) -> Key {
    Key::of_values([&id.into()]).unwrap()
}

#[test]
fn filters_limits_and_cursors_read_a_small_part_of_the_table() {
    let fixture = overwritten();
    let (total, whole) = count(&fixture, "n % 1 = 0");
    assert_eq!((total, whole.rows_read, whole.blocks, whole.blocks_read), (ROWS as u64, ROWS as u64, 260, 260));
    for (sql, matches, blocks) in [("id < 400", 400, 9), ("n < 400", 400, 9), ("id = 7", 1, 1), ("v = 'absent'", 0, 0)]
    {
        let (total, work) = count(&fixture, sql);
        assert_eq!((total, work.blocks_read), (matches, blocks), "{sql}");
    }
    for (sql, order, after, first) in [
        ("", &[][..], None, 0),
        ("n % 2 = 1", &[], None, 1),
        ("", &[], Some(10_000), 10_001),
        ("", &["-n"], None, ROWS - 1),
        ("", &["-n"], Some(5000), 4999),
    ] {
        let after = after.map(|id: i64| Hit { key: key(id), rank: vec![id.into(); order.len()], score: None });
        let page = run(&fixture, &Search { after, ..scan(&fixture.table, sql, order, 10) });
        assert_eq!((page.hits.len(), &page.hits[0].key, page.more), (10, &key(first), true), "{sql} {order:?}");
        assert!(
            page.work.blocks_read <= 3 && page.work.rows_read <= 3 * BLOCK_ROWS as u64,
            "{order:?}: {:?}",
            page.work
        );
    }
}

#[test]
fn a_json_index_is_used_once_it_is_built_and_its_type_is_known() {
    let mut fixture = overwritten();
    for (value_type, usable) in [(None, false), (Some(ValueType(99)), false), (Some(ValueType::INT64), true)] {
        fixture.alter(&TableChange::AddIndex(value_index("meta.p", value_type)));
        let (total, building) = count(&fixture, "meta.p = 7");
        assert_eq!((total, building.rows_read, building.indexes), (13, ROWS as u64, Vec::new()));
        fixture.maintain();
        let (total, built) = count(&fixture, "meta.p = 7");
        let expected = if usable { (13, vec!["p".to_owned()]) } else { (ROWS as u64, Vec::new()) };
        assert_eq!((total, (built.rows_read, built.indexes)), (13, expected), "{value_type:?}");
        fixture.alter(&TableChange::DropIndex("p".into()));
    }
}

#[test]
fn a_type_that_this_build_does_not_know_is_carried_through_every_rewrite() {
    let mut fixture = overwritten();
    fixture.alter(&TableChange::AddIndex(value_index("meta.p", Some(ValueType(99)))));
    fixture.flush();
    fixture.compact();
    fixture.reopen(fixture.files.clone());
    fixture.send_checkpoint(&fixture.files, INCOMING);
    fixture.shard.install(Path::new(INCOMING)).unwrap();
    fixture.maintain();
    assert_eq!(fixture.reader().table().indexes[0].kind, IndexKind::Value { value_type: Some(ValueType(99)) });
    let (total, work) = count(&fixture, "meta.p = 7");
    assert_eq!((total, work.indexes), (13, Vec::new()));
}

#[test]
fn text_matches_are_counted_and_sorted_by_a_column_or_their_score() {
    let mut spec = Fixture::spec(&[("id", ColumnType::Int64), ("n", ColumnType::Int64), ("body", ColumnType::String)]);
    let kind = IndexKindSpec::Text { analyzer: None };
    spec.indexes.push(IndexSpec { name: "body".into(), column: "body".into(), path: None, kind });
    let mut fixture = Fixture::new(&spec, 2);
    let rows = [(1, 5, "a a"), (2, 9, "a b"), (3, 5, "b b"), (4, 5, "a b c"), (5, 0, "a")];
    fixture.upsert(&rows.map(|(id, n, body): (i64, i64, _)| vec![id.into(), n.into(), body.into()]));
    let ranking = Ranking::Text { query: TextQuery { query: "a".into(), ..TextQuery::default() }, stats: None };
    for (order, ids) in [(&["-_score"][..], [1, 2, 4]), (&["_score"], [4, 2, 1]), (&["-n", "_score"], [2, 4, 1])] {
        let first = Search { ranking: ranking.clone(), count: true, ..scan(&fixture.table, "n > 0", order, 2) };
        let page = run(&fixture, &first);
        let next = run(&fixture, &Search { after: page.hits.last().cloned(), ..first });
        assert_eq!((page.total, page.more, next.more, page.work.indexes), (3, true, false, vec!["body".to_owned()]));
        assert!(page.hits.iter().chain(&next.hits).map(|hit| hit.key.clone()).eq(ids.map(key)), "{order:?}");
    }
}
