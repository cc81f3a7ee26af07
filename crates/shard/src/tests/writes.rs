//! The rules of apply that random writes do not reach.

use lockstep_model::{
    Applied, Code, ColumnType, Command, Op, OpResult, Position, SchemaVersion, ShardTime, ShardWrite, TableSpec, Value,
};

use super::Fixture;
use super::leaks::row;
use super::random::searchable_spec;
use super::reads::{fetch, ids};
use crate::Mark;

const UPSERT: Op = Op::Upsert { if_version: None };

#[test]
fn a_request_is_remembered_for_ten_minutes_wherever_its_record_lies() {
    let mut fixture = Fixture::new(&searchable_spec(), 16);
    let mut requests = Vec::new();
    for id in 0..60 {
        let write = fixture.request(vec![(UPSERT, row(id, 0, "", 0.0))]);
        requests.push((write.clone(), fixture.apply(&Command::Write(write))));
        if id % 7 == 0 {
            fixture.flush();
        }
    }
    fixture.reopen(fixture.files.clone());
    fixture.catch_up(usize::MAX);
    fixture.now = ShardTime(600_000);
    for (write, first) in &requests {
        assert_eq!(fixture.apply(&Command::Write(write.clone())), *first);
        assert_eq!(fixture.apply(&Command::Write(ShardWrite { digest: 1, ..write.clone() })), Applied::IdReused);
    }
    fixture.now = ShardTime(600_001);
    fixture.compact();
    assert!(fixture.files.contents().keys().all(|path| path.extension().is_none_or(|kind| kind != "requests")));
    let (write, first) = requests.remove(0);
    assert_ne!(fixture.apply(&Command::Write(write)), first);
}

#[test]
fn a_patch_that_makes_a_row_too_large_refuses_the_whole_request() {
    let columns = [("id", ColumnType::Int64), ("a", ColumnType::Binary), ("b", ColumnType::Binary)];
    let mut fixture = Fixture::new(&Fixture::spec(&columns), 16);
    let large = Value::Binary(vec![7; 5 << 20]);
    fixture.upsert(&[vec![Value::Int(1), large.clone()]]);
    let patch = Op::Patch { columns: vec!["b".into()], create: false, if_version: None };
    let write = fixture.request(vec![(UPSERT, vec![Value::Int(2)]), (patch, vec![Value::Int(1), Value::Null, large])]);
    let refusal = fixture.apply(&Command::Write(write.clone()));
    assert!(matches!(&refusal, Applied::Refused(error) if error.code == Code::TooLarge), "{refusal:?}");
    assert_eq!(ids(&fixture.reader(), Some("b IS NULL")), [1]);
    fixture.upsert(&[vec![Value::Int(1)]]);
    assert_eq!(fixture.apply(&Command::Write(write)), refusal);
}

#[test]
fn a_tombstone_keeps_a_timestamp_sequence_for_good() {
    let spec = Fixture::spec(&[("id", ColumnType::Int64), ("at", ColumnType::Timestamp)]);
    let mut fixture = Fixture::new(&TableSpec { sequence: Some("at".into()), history_seconds: Some(0), ..spec }, 16);
    let at = |micros| vec![Value::Int(1), Value::Timestamp(micros)];
    assert_eq!(fixture.delete(&[at(9)]), [OpResult::NotFound]);
    fixture.compact();
    assert_eq!(fixture.upsert(&[at(8)]), [OpResult::Stale]);
    let create = Op::Patch { columns: Vec::new(), create: true, if_version: Some(Position::ABSENT) };
    fixture.write(vec![(create, vec![Value::Int(1)])]);
    assert_eq!(fetch(&fixture.reader(), [1])[0][..2], at(9));
}

#[test]
fn another_schema_and_a_drop_refuse_writes() {
    let mut fixture = Fixture::new(&searchable_spec(), 16);
    let write = fixture.request(vec![(UPSERT, row(1, 0, "", 0.0))]);
    let ahead = Command::Write(ShardWrite { schema: SchemaVersion(99), ..write.clone() });
    assert_eq!(fixture.apply(&ahead), Applied::OtherSchema(fixture.table.version));
    assert_eq!(fixture.reader().rows(), 0);
    fixture.apply(&Command::Drop);
    assert_eq!(fixture.apply(&Command::Write(write)), Applied::Dropped);
    assert!(fixture.shard.view().latest().is_err());
}

#[test]
fn a_drop_comes_before_a_remembered_outcome() {
    let mut fixture = Fixture::new(&searchable_spec(), 16);
    let write = Command::Write(fixture.request(vec![(UPSERT, row(1, 0, "", 0.0))]));
    assert!(matches!(fixture.apply(&write), Applied::Written { .. }));
    fixture.apply(&Command::Drop);
    assert_eq!(fixture.apply(&write), Applied::Dropped);
}

#[test]
fn an_entry_that_cannot_be_read_halts_the_shard_at_the_batch_before() {
    let mut fixture = Fixture::new(&searchable_spec(), 16);
    fixture.upsert(&[row(1, 0, "", 0.0)]);
    fixture.append(&Command::Write(fixture.request(vec![(UPSERT, row(2, 0, "", 0.0))])));
    let (good, mark) = ((3, fixture.log[2].clone()), Mark { index: 4, bytes: "".into() });
    let halt = fixture.shard.apply([good, (4, Some("nonsense".into()))], mark.clone()).unwrap_err();
    assert_eq!(fixture.shard.apply([(5, None)], mark), Err(halt.clone()));
    assert_eq!(fixture.shard.flush(), Err(halt.0));
    assert_eq!(ids(&fixture.reader(), None), [1]);
}
