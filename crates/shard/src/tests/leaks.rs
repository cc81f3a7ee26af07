//! The three ways in which a replaced row leaks into the answers of other stores.

use lockstep_model::{Op, TableSpec, Value};

use super::Fixture;
use super::random::searchable_spec;
use super::reads::{ids, near, search, text, vector};

pub fn row(id: i64, n: i64, body: &str, x: f32) -> Vec<Value> {
    vec![id.into(), Value::Int(0), n.into(), body.into(), vector(&[x, 0.0])]
}

/// Checks with the new rows in the memtable, then in a later generation, then with the old ones gone.
fn in_each_layout(old: &[Vec<Value>], change: impl Fn(&mut Fixture), check: impl Fn(&Fixture)) {
    let mut fixture = Fixture::new(&TableSpec { history_seconds: Some(0), ..searchable_spec() }, 4);
    fixture.upsert(old);
    fixture.flush();
    change(&mut fixture);
    check(&fixture);
    fixture.flush();
    assert!(fixture.shard.stats().hidden_rows > 0);
    check(&fixture);
    fixture.compact();
    assert_eq!(fixture.shard.stats().hidden_rows, 0);
    check(&fixture);
}

#[test]
fn a_replaced_vector_never_appears_and_the_answer_still_has_k_rows() {
    let old: Vec<_> = (0..30).map(|id| row(id, 0, "", id as f32)).collect();
    let far: Vec<_> = (0..20).map(|id| row(id, 0, "", 1000.0)).collect();
    let expected: Vec<_> = (20..25).map(|id| (id, Some(id as f64))).collect();
    in_each_layout(
        &old,
        |fixture| drop(fixture.upsert(&far)),
        |fixture| {
            let reader = fixture.reader();
            assert_eq!(search(&reader, near(&reader, &[0.0, 0.0], None), None, 5), expected);
        },
    );
}

#[test]
fn hidden_rows_never_count_in_bm25_statistics() {
    let old: Vec<_> = (0..30).map(|id| row(id, 0, "raft raft log of many more words", 0.0)).collect();
    let new: Vec<_> = (0..20).map(|id| row(id, 0, if id % 3 == 0 { "raft" } else { "log page" }, 0.0)).collect();
    let mut fresh = Fixture::new(&searchable_spec(), 4096);
    fresh.upsert(&[&new[..], &old[25..]].concat());
    let expected = search(&fresh.reader(), text("raft log"), None, 100);
    assert_eq!(expected.len(), 25);
    let change = |fixture: &mut Fixture| {
        fixture.upsert(&new);
        fixture.delete(&old[20..25]);
    };
    in_each_layout(&old, change, |fixture| {
        assert_eq!(search(&fixture.reader(), text("raft log"), None, 100), expected)
    });
}

#[test]
fn a_filter_never_matches_a_replaced_or_deleted_value() {
    let old: Vec<_> = (0..4).map(|id| row(id, 7, "", 0.0)).collect();
    let change = |fixture: &mut Fixture| {
        let patch = Op::Patch { columns: vec!["n".into()], create: false, if_version: None };
        fixture.upsert(&[row(0, 8, "", 0.0)]);
        fixture.write(vec![(patch, vec![Value::Int(1)])]);
        fixture.delete(&old[2..3]);
    };
    in_each_layout(&old, change, |fixture| {
        assert_eq!(ids(&fixture.reader(), Some("n = 7")), [3]);
        assert_eq!(ids(&fixture.reader(), Some("n IS NULL")), [1]);
    });
}
