//! The children of a split, and clones, against the shard that they were made from.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use lockstep_env::Env;
use lockstep_env::files::{Fault, FileSystem, MemoryFiles};
use lockstep_model::{
    Applied, ColumnType, Command, Key, Op, OpResult, Position, ShardId, SnapshotId, Table, TableSpec, Value,
};
use rand::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::Fixture;
use super::random::searchable_spec;
use super::reads::{changed, digest, fetch, ids, vector};
use crate::{Mark, Resources, Settings, Shard};

const KEYS: i64 = 60;
const START: Mark = Mark { index: 1, bytes: Bytes::new() };

fn open(files: &MemoryFiles, dir: &str) -> Shard {
    Shard::open(Path::new(dir), Resources::new(Env::with_files(Arc::new(files.clone())), Settings::default())).unwrap()
}

fn new_dir<'a>(files: &MemoryFiles, dir: &'a str) -> &'a Path {
    files.create_dir(Path::new(dir)).unwrap();
    Path::new(dir)
}

fn row(id: i64, sequence: i64) -> Vec<Value> {
    vec![Value::Int(id), Value::Int(sequence), Value::Int(id % 7), format!("w{}", id % 5).into(), vector(&[1.0, 2.0])]
}

fn apply(shard: &Shard, command: &Command) -> Applied {
    let index = shard.view().index() + 1;
    let entry = (index, Some(command.encode().unwrap().into()));
    shard.apply([entry], Mark { index, ..START }).unwrap().remove(0).unwrap()
}

/// Writes, with a layout that only `layout` decides.
fn churn(shard: &mut Fixture, writes: &mut StdRng, layout: &mut StdRng, requests: usize) {
    for _ in 0..requests {
        shard.now.0 += 2000;
        let sequence = shard.log.len() as i64;
        let op = |rng: &mut StdRng| match rng.random_ratio(1, 4) {
            true => Op::Delete { if_version: None },
            false => Op::Upsert { if_version: None },
        };
        shard.write((0..6).map(|_| (op(writes), row(writes.random_range(0..KEYS), sequence))).collect());
        match layout.random_range(0..10) {
            0..3 => shard.flush(),
            3 => shard.shard.compact().unwrap(),
            _ => {}
        }
    }
}

fn spec(seed: u64) -> TableSpec {
    TableSpec { sequence: (seed % 2 == 1).then(|| "seq".into()), history_seconds: Some(30), ..searchable_spec() }
}

fn divided(table: &Table, cuts: &[u64]) -> (Table, Vec<ShardId>) {
    let mut table = table.clone();
    let children = table.shards.split(ShardId(0), cuts).unwrap();
    (table, children)
}

fn owner(table: &Table, id: i64) -> ShardId {
    table.shard_of(&Key::of_values([&Value::Int(id)]).unwrap().0)
}

#[test]
fn children_show_their_share_of_the_parent_at_every_readable_position() {
    for seed in 0..6 {
        let (mut rng, mut layout) = (StdRng::seed_from_u64(seed), StdRng::seed_from_u64(!seed));
        let mut parent = Fixture::new(&spec(seed), 7);
        churn(&mut parent, &mut rng, &mut layout, 10);
        let Applied::Done(pinned) = parent.apply(&Command::PinSnapshot(SnapshotId(1))) else { panic!() };
        churn(&mut parent, &mut rng, &mut layout, 30);
        parent.apply(&Command::Split);
        let (whole, (table, children)) = (parent.shard.view(), divided(&parent.table, &[1 << 62, 1 << 63]));
        assert!(pinned < whole.horizon());

        let mut rows_written = 0;
        for child in children {
            let dir = format!("/child{child}");
            parent.shard.write_child(new_dir(&parent.files, &dir), &table, child, START).unwrap();
            let shard = open(&parent.files.after_power_loss(&mut rng), &dir);
            let own = Vec::from_iter((0..KEYS).filter(|&id| owner(&table, id) == child));
            rows_written += shard.view().rows_written();
            for has_compacted in [false, true] {
                let view = shard.view();
                assert_eq!((view.position(), view.horizon()), (whole.position(), whole.horizon()));
                for position in (whole.horizon().0..=whole.position().0).map(Position).chain([pinned]) {
                    let (reader, expected) = (view.at(position).unwrap(), whole.at(position).unwrap());
                    assert_eq!(fetch(&reader, 0..KEYS), fetch(&expected, own.clone()), "seed {seed} at {position}");
                    assert_eq!(changed(&reader, own.clone(), pinned), changed(&expected, own.clone(), pinned));
                    assert_eq!(reader.rows() as usize, ids(&reader, None).len());
                }
                while shard.maintain().unwrap() {}
                let has_foreign_rows = shard.durable.load().generations.iter().any(|it| it.files.has_foreign_rows);
                assert!(!has_foreign_rows, "compacted before: {has_compacted}");
            }
        }
        assert_eq!(rows_written, whole.rows_written());
    }
}

#[test]
fn a_shard_that_was_split_changes_no_more_and_its_child_recalls_its_requests() {
    let mut parent = Fixture::new(&spec(1), 7);
    let ops = |sequence| (0..20).map(|id| (Op::Delete { if_version: None }, row(id, sequence))).collect();
    let mut write = parent.request(ops(9));
    write.digest = 77;
    let first = parent.apply(&Command::Write(write.clone()));
    let Applied::Done(last) = parent.apply(&Command::Split) else { panic!() };
    let late = Command::Write(parent.request(ops(10)));
    let after =
        [Command::Write(write.clone()), late, Command::Tick, Command::Split].map(|it| apply(&parent.shard, &it));
    assert_eq!(after, [first.clone(), Applied::Split, Applied::Split, Applied::Split]);
    assert_eq!(parent.shard.view().position(), last);

    let (table, children) = divided(&parent.table, &[1 << 63]);
    parent.shard.write_child(new_dir(&parent.files, "/child"), &table, children[1], START).unwrap();
    let child = open(&parent.files, "/child");
    write.digest = 5;
    let inherited = Applied::Inherited { ancestor: ShardId(0), digest: 77, first: Box::new(first) };
    assert_eq!(apply(&child, &Command::Write(write)), inherited);
    let id = (0..20).find(|&id| owner(&table, id) == children[1]).unwrap();
    let older = Command::Write(parent.request(vec![(Op::Upsert { if_version: None }, row(id, 8))]));
    assert_eq!(
        apply(&child, &older),
        Applied::Written { position: Position(last.0 + 2), results: vec![OpResult::Stale] }
    );
}

#[test]
fn a_failure_at_any_step_of_making_a_child_leaves_the_parent_whole() {
    let (mut rng, mut layout) = (StdRng::seed_from_u64(1), StdRng::seed_from_u64(2));
    let mut parent = Fixture::new(&spec(1), 7);
    churn(&mut parent, &mut rng, &mut layout, 8);
    parent.apply(&Command::Split);
    parent.flush();
    let (expected, (table, children)) = (digest(&parent.reader()), divided(&parent.table, &[1 << 63]));
    for steps in 0.. {
        let dir = format!("/child{steps}");
        let path = new_dir(&parent.files, &dir);
        parent.files.fail_after(steps, Fault::Crash);
        let made = parent.shard.write_child(path, &table, children[0], START);
        parent.files.heal();
        parent.files.remove_dir(path).unwrap();
        parent.reopen(parent.files.after_power_loss(&mut rng));
        assert_eq!(digest(&parent.reader()), expected);
        if made.is_ok() {
            return assert!(steps > 5);
        }
    }
}

#[test]
fn replicas_that_have_gone_on_differently_make_the_same_clone() {
    for seed in 0..6 {
        let clones = [0, 3, 12].map(|later| {
            let (mut rng, mut layout) = (StdRng::seed_from_u64(seed), StdRng::seed_from_u64(seed << 8 | later as u64));
            let mut source = Fixture::new(&spec(seed), 7);
            churn(&mut source, &mut rng, &mut layout, 20);
            let then = source.reader();
            churn(&mut source, &mut rng, &mut layout, later);
            if later > 10 {
                source.apply(&Command::Drop);
            }
            let dir = new_dir(&source.files, "/clone");
            assert!(source.shard.write_clone(dir, &source.table, then.position(), START).unwrap());
            let clone = open(&source.files.after_power_loss(&mut rng), "/clone");

            // It passes the positions at which the source wrote what the clone must not have.
            for _ in 0..15 {
                assert_eq!(fetch(&clone.view().latest().unwrap(), 0..KEYS), fetch(&then, 0..KEYS), "seed {seed}");
                apply(&clone, &Command::ReleaseSnapshot(SnapshotId(1)));
            }
            let ops = (0..KEYS).map(|id| (Op::Upsert { if_version: None }, row(id, 15)));
            (apply(&clone, &Command::Write(source.request(ops.collect()))), digest(&clone.view().latest().unwrap()))
        });
        assert!(clones.iter().all(|clone| *clone == clones[0]), "seed {seed}: {clones:?}");
    }
}

#[test]
fn no_clone_is_made_of_a_position_that_has_expired() {
    let (mut rng, mut layout) = (StdRng::seed_from_u64(1), StdRng::seed_from_u64(2));
    let mut source = Fixture::new(&spec(0), 7);
    churn(&mut source, &mut rng, &mut layout, 30);
    assert!(!source.shard.write_clone(new_dir(&source.files, "/clone"), &source.table, Position(2), START).unwrap());
}

#[test]
fn a_shard_is_halved_between_values_of_shard_by_and_never_inside_one() {
    let columns = [("tenant", ColumnType::String), ("id", ColumnType::Int64)];
    let (key, shard_by) = (vec!["tenant".into(), "id".into()], Some(vec!["tenant".into()]));
    let mut shard = Fixture::new(&TableSpec { key, shard_by, ..Fixture::spec(&columns) }, 64);
    let rows = |tenant: &str| Vec::from_iter((0..10).map(|id| vec![tenant.into(), Value::Int(id)]));
    shard.upsert(&rows("a\0\0b"));
    assert_eq!(shard.shard.middle_hash(&shard.table).unwrap(), None);

    let tenants = ["a\0\0b", "", "a", "\0", "é", "a\0"];
    tenants.iter().for_each(|tenant| drop(shard.upsert(&rows(tenant))));
    let mut hashes = tenants.map(|tenant| xxh3_64(&Key::of_values([&tenant.into()]).unwrap().0));
    hashes.sort_unstable();
    assert_eq!(shard.shard.middle_hash(&shard.table).unwrap(), Some(hashes[3]));
}
