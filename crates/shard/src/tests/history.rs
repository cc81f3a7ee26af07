//! How long the past stays readable, and what a restore keeps of it.

use std::path::Path;
use std::sync::Arc;

use lockstep_env::Env;
use lockstep_env::files::{FileSystem, MemoryFiles};
use lockstep_model::{
    Applied, Command, Metric, Op, OpResult, Position, ShardTime, SnapshotId, TableId, TableSpec, Value,
};
use rand::prelude::*;

use super::Fixture;
use super::fixture::{DIR, catch_up};
use super::leaks::row;
use super::random::searchable_spec;
use super::reads::{digest, fetch, ids, near, search, vector};
use crate::{Mark, Resources, Restore, Settings, Shard};

fn keeping(seconds: u64) -> Fixture {
    Fixture::new(&TableSpec { history_seconds: Some(seconds), ..searchable_spec() }, 64)
}

#[test]
fn a_position_stays_readable_for_history_seconds_after_the_entry_that_follows_it() {
    let mut fixture = keeping(60);
    fixture.upsert(&[row(1, 0, "", 0.0)]);
    let position = fixture.shard.view().position();
    fixture.log.push(None);
    fixture.now = ShardTime(1_000_000);
    fixture.delete(&[row(1, 0, "", 0.0)]);
    fixture.now.0 += 59_999;
    fixture.compact();
    assert_eq!(ids(&fixture.shard.view().at(position).unwrap(), None), [1]);
    fixture.now.0 += 1;
    fixture.compact();
    assert!(fixture.shard.view().at(position).is_err());
    assert_eq!((fixture.shard.stats().hidden_rows, fixture.shard.stats().generations), (0, 0));
}

#[test]
fn the_wait_for_a_majority_is_not_taken_from_the_history() {
    let mut fixture = keeping(60);
    fixture.upsert(&[row(1, 0, "", 0.0)]);
    let before = fixture.applied;
    fixture.delete(&[row(1, 0, "", 0.0)]);
    let deleted = fixture.applied.position;
    // A tick joins the delete while it waits, and both commit after 100 seconds.
    (fixture.now, fixture.applied) = (ShardTime(99_000), before);
    fixture.compact();
    fixture.applied.time = ShardTime(100_000);
    fixture.now = ShardTime(159_999);
    fixture.compact();
    assert_eq!(ids(&fixture.shard.view().at(before.position).unwrap(), None), [1]);
    fixture.now.0 += 1;
    fixture.compact();
    assert!(fixture.shard.view().horizon() >= deleted);
}

#[test]
fn an_idle_shard_wants_one_tick_for_its_history_and_one_for_its_requests() {
    let mut fixture = keeping(60);
    for _ in 0..30 {
        fixture.now.0 += 1000;
        assert!(!fixture.shard.view().wants_tick(fixture.stamp()));
        fixture.upsert(&[row(1, 0, "", 0.0)]);
    }
    let mut ticks = Vec::new();
    for second in 31..3000 {
        fixture.now = ShardTime(second * 1000);
        if fixture.shard.view().wants_tick(fixture.stamp()) {
            fixture.apply(&Command::Tick);
            ticks.push(second);
        }
    }
    assert_eq!(ticks, [90, 631]);
}

#[test]
fn a_read_uses_the_codebook_of_its_position_in_every_layout() {
    let (mut fixture, mut rng) = (keeping(0), StdRng::seed_from_u64(1));
    let index = fixture.table.indexes[1].id;
    let mut positions = Vec::new();
    for epoch in 1..=2 {
        let sample: Vec<f32> = (0..2 * lockstep_vector::MIN_TRAINING_ROWS).map(|_| rng.random()).collect();
        let rows =
            sample.chunks(2).zip(0..1500).map(|(point, id)| [&row(id, 0, "", 0.0)[..4], &[vector(point)]].concat());
        fixture.upsert(&rows.collect::<Vec<_>>());
        let codebook = fixture.train(Metric::L2, 2, sample, 1500);
        assert!(matches!(fixture.apply(&Command::ActivateCodebook { index, epoch }), Applied::Refused(_)));
        fixture.apply(&Command::StageCodebook { index, epoch, codebook });
        assert_eq!(fixture.reader().codebook(index).map_or(0, |codebook| codebook.epoch), epoch - 1);
        fixture.apply(&Command::ActivateCodebook { index, epoch });
        fixture.apply(&Command::PinSnapshot(SnapshotId(epoch)));
        positions.push(fixture.shard.view().position());
    }
    let answers = |fixture: &Fixture| {
        let readers = positions.iter().map(|&position| fixture.shard.view().at(position).unwrap());
        let answer = |reader| (search(&reader, near(&reader, &[0.5, 0.5], Some(0.1)), None, 10), reader);
        readers.map(answer).map(|(hits, reader)| (reader.codebook(index).unwrap().epoch, hits)).collect::<Vec<_>>()
    };
    let before = answers(&fixture);
    assert_eq!((before[0].0, before[1].0), (1, 2));
    fixture.compact();
    fixture.reopen(fixture.files.clone());
    assert_eq!(answers(&fixture), before);

    fixture.apply(&Command::ReleaseSnapshot(SnapshotId(1)));
    fixture.compact();
    let codebooks = fixture.files.contents().into_keys().filter(|path| path.to_string_lossy().ends_with(".codebook"));
    assert_eq!(codebooks.count(), 1);
}

#[test]
fn a_restore_keeps_rows_versions_and_tombstones_and_forgets_the_rest() {
    let mut source = Fixture::new(&TableSpec { sequence: Some("seq".into()), ..searchable_spec() }, 4);
    let write = source.request((0..9).map(|id| (Op::Upsert { if_version: None }, row(id, 0, "", 0.0))).collect());
    source.apply(&Command::Write(write.clone()));
    source.apply(&Command::PinSnapshot(SnapshotId(1)));
    source.delete(&[vec![Value::Int(3), Value::Int(5)]]);
    let files = MemoryFiles::default();
    let checkpoint = source.send_checkpoint(&files, DIR);
    assert_eq!(checkpoint.rows, 8);
    for file in checkpoint.files.iter().filter(|file| !file.needed_by_restore) {
        files.remove(&Path::new(DIR).join(&file.name)).unwrap();
    }

    let mut table = source.table.clone();
    table.id = TableId(2);
    let restore = Restore { table: Some(table), gap: 100, mark: Mark { index: 1, bytes: "".into() } };
    let restored =
        Shard::restore(Path::new(DIR), Resources::new(Env::with_files(Arc::new(files)), Settings::default()), restore)
            .unwrap();
    let (view, old) = (restored.view(), source.reader());
    assert_eq!((view.position().0, view.table().unwrap().id), (old.position().0 + 101, TableId(2)));
    assert_eq!(fetch(&view.latest().unwrap(), 0..9), fetch(&old, 0..9));
    assert_eq!(digest(&view.latest().unwrap()), digest(&old));
    assert!(view.at(old.position()).is_err() && view.pins().next().is_none());

    let log = [None, Some(Command::Write(write).encode().unwrap().into())];
    let Some(Applied::Written { results, .. }) = catch_up(&restored, &log, 1).remove(0) else { panic!() };
    assert_eq!(results[2..4], [OpResult::Applied(Position(view.position().0 + 1)), OpResult::Stale]);
}
