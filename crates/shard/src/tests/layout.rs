//! What maintenance leaves on disk and in memory.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arrow_ipc::reader::FileReader;
use lockstep_env::Env;
use lockstep_model::{ColumnType, IndexKindSpec, TableChange, TableSpec, Value};

use super::Fixture;
use super::fixture::catch_up;
use super::leaks::row;
use super::random::{index, searchable_spec};
use super::reads::{fetch, ids};
use crate::{Resources, Settings, Shard};

fn rows(ids: impl IntoIterator<Item = i64>, n: i64) -> Vec<Vec<Value>> {
    ids.into_iter().map(|id| row(id, n, &format!("row number {id}"), id as f32)).collect()
}

fn files_named(fixture: &Fixture, suffix: &str) -> usize {
    fixture.files.contents().keys().filter(|path| path.to_string_lossy().ends_with(suffix)).count()
}

#[test]
fn a_delayed_flush_waits_only_while_the_memtable_has_room() {
    let first_flush_at = |delay| {
        let mut fixture =
            Fixture::with_settings(&searchable_spec(), Settings { flush_bytes: 100_000, ..Settings::default() });
        fixture.shard.delay_flushes(delay);
        let held = (0..100).map_while(|batch| {
            fixture.upsert(&rows(batch * 50..batch * 50 + 50, 0));
            fixture.maintain();
            Some(fixture.shard.stats()).filter(|stats| stats.generations == 0).map(|stats| stats.memtable_bytes)
        });
        held.max().unwrap()
    };
    assert!((85_000..100_000).contains(&first_flush_at(Duration::ZERO)));
    assert!((135_000..150_000).contains(&first_flush_at(Duration::MAX)));
}

#[test]
fn runs_that_are_searched_keep_their_indexes_but_do_not_pile_up() {
    let mut fixture = Fixture::new(&searchable_spec(), 4096);
    let runs = (0..80).map(|batch| {
        fixture.upsert(&rows(batch * 60..batch * 60 + 60, 0));
        assert_eq!(ids(&fixture.reader(), Some("n = 0 AND id < 2")), [0, 1]);
        fixture.shard.view().sources.len()
    });
    assert_eq!(runs.max(), Some(40));
}

#[test]
fn one_row_writes_leave_few_runs() {
    let mut fixture = Fixture::new(&searchable_spec(), 4096);
    for id in 0..500 {
        fixture.upsert(&rows([id], 0));
        assert!(fixture.shard.view().sources.len() <= 15);
    }
    assert_eq!(ids(&fixture.reader(), None), Vec::from_iter(0..500));
}

#[test]
fn generations_are_merged_by_themselves_only_with_auto_compact() {
    for (auto_compact, generations) in [(true, 1), (false, 6)] {
        let mut fixture = Fixture::new(&TableSpec { auto_compact: Some(auto_compact), ..searchable_spec() }, 16);
        for id in 0..6 {
            fixture.upsert(&rows([id], 0));
            fixture.flush();
        }
        assert!(fixture.shard.stats().compaction_debt > 0);
        fixture.maintain();
        assert_eq!(
            (fixture.shard.stats().generations, files_named(&fixture, ".arrow") as u64),
            (generations, generations)
        );
    }
}

#[test]
fn a_mostly_hidden_generation_moves_to_history_which_the_present_skips_and_then_goes() {
    let mut fixture = Fixture::new(&searchable_spec(), 16);
    fixture.upsert(&rows(0..10, 0));
    fixture.flush();
    fixture.delete(&rows(0..6, 0));
    fixture.flush();
    fixture.maintain();
    assert_eq!((fixture.shard.stats().generations, fixture.shard.stats().hidden_rows), (2, 6));
    assert_eq!(fixture.reader().parts().iter().map(|part| part.source().rows()).collect::<Vec<_>>(), [4]);
    fixture.now.0 += 700_000;
    fixture.upsert(&rows([20], 0));
    fixture.shard.request_flush();
    fixture.maintain();
    assert_eq!((fixture.shard.stats().hidden_rows, files_named(&fixture, ".tombstones")), (0, 0));
}

#[test]
fn side_index_files_follow_the_schema() {
    let mut fixture = Fixture::new(&searchable_spec(), 16);
    fixture.upsert(&rows(0..10, 0));
    fixture.flush();
    fixture.alter(&TableChange::AddIndex(index("n", IndexKindSpec::Value { value_type: None })));
    fixture.alter(&TableChange::DropIndex("body".into()));
    let state = |fixture: &Fixture| {
        (fixture.shard.stats().pending_index_builds, files_named(fixture, ".values"), files_named(fixture, ".text"))
    };
    assert_eq!(state(&fixture), (1, 0, 1));
    fixture.maintain();
    assert_eq!(state(&fixture), (0, 1, 0));
}

#[test]
fn a_checkpoint_keeps_its_files_and_the_next_adds_only_what_changed() {
    let mut fixture = Fixture::new(&searchable_spec(), 4096);
    fixture.upsert(&rows(0..5000, 0));
    let first = fixture.shard.checkpoint().unwrap();
    fixture.upsert(&rows((0..5000).step_by(100), 1));
    let second = fixture.shard.checkpoint().unwrap();
    let known: BTreeSet<_> = first.files.iter().map(|file| (&file.name, file.checksum)).collect();
    let added = second.files.iter().filter(|file| !known.contains(&(&file.name, file.checksum)));
    assert!(added.map(|file| file.bytes).sum::<u64>() * 20 <= first.files.iter().map(|file| file.bytes).sum());

    drop(second);
    fixture.shard.compact().unwrap();
    let contents = fixture.files.contents();
    assert!(first.files.iter().all(|file| contents[&file.path].len() as u64 == file.bytes));
    drop(first);
    assert_eq!(files_named(&fixture, ".arrow") as u64, fixture.shard.stats().generations);
}

#[test]
fn memtables_share_one_budget() {
    let settings = Settings { memtable_bytes: 20_000, ..Settings::default() };
    let mut fixture = Fixture::with_settings(&searchable_spec(), settings);
    fixture.upsert(&rows(0..500, 0));
    assert!(fixture.shard.resources.is_overloaded());
    fixture.maintain();
    assert_eq!((fixture.shard.resources.memtable_bytes(), fixture.shard.stats().durable_index), (0, 2));
}

#[test]
fn a_generation_on_a_real_disk_is_a_plain_arrow_file() {
    use ColumnType::{Binary, Bool, Float64, Int64, Json, String, StringList, Timestamp, Vector};
    let types = [Int64, Bool, Float64, String, Binary, Timestamp, StringList, Json, Vector { dimensions: 1 }];
    let mut fixture = Fixture::new(&Fixture::spec(&types.map(|ty| (ty.name(), ty))), 2);
    let (list, vector) = (Value::List(vec!["a".into(), "".into()]), Value::List(vec![0.5.into()]));
    let (binary, json) = (Value::Binary(vec![0]), Value::Json("{}".into()));
    let full =
        vec![Value::Int(1), true.into(), 1.5.into(), "é".into(), binary, Value::Timestamp(7), list, json, vector];
    let dir = tempfile::tempdir().unwrap();
    let settings = fixture.settings.clone();
    let open = || Shard::open(&dir.path().join("a/b"), Resources::new(Env::real(), settings.clone())).unwrap();
    fixture.upsert(&[full.clone(), vec![Value::Int(2)], vec![Value::Int(3)]]);
    let shard = open();
    catch_up(&shard, &fixture.log, usize::MAX);
    shard.flush().unwrap();
    drop(shard);
    let reopened = open();
    let stored = fetch(&reopened.view().latest().unwrap(), 1..4);
    assert_eq!((&stored[0][..9], &stored), (&full[..], &fetch(&fixture.reader(), 1..4)));

    let checkpoint = reopened.checkpoint().unwrap();
    let arrow = checkpoint.files.iter().find(|file| file.name.ends_with(".arrow")).unwrap();
    let batches = FileReader::try_new(File::open(&arrow.path).unwrap(), None).unwrap();
    let shapes: Vec<_> = batches.map(Result::unwrap).map(|batch| (batch.num_rows(), batch.num_columns())).collect();
    assert_eq!(shapes, [(2, 10), (1, 10)]);
}

#[test]
fn readers_see_whole_writes_while_other_threads_flush_and_compact() {
    let settings = Settings { flush_bytes: 8_000, block_rows: 8, ..Settings::default() };
    let mut fixture = Fixture::with_settings(&TableSpec { history_seconds: Some(0), ..searchable_spec() }, settings);
    fixture.upsert(&rows(0..20, 0));
    let (shard, done) = (fixture.shard.clone(), AtomicBool::new(false));
    let repeat = |step: &dyn Fn()| {
        while !done.load(Ordering::Relaxed) {
            step();
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| repeat(&|| assert!(shard.maintain().is_ok())));
        scope.spawn(|| repeat(&|| shard.compact().unwrap()));
        scope.spawn(|| repeat(&|| assert_eq!(ids(&shard.view().latest().unwrap(), None), Vec::from_iter(0..20))));
        let writing = scope.spawn(|| {
            for n in 1..400 {
                fixture.now.0 += 1000;
                fixture.upsert(&rows([n % 20, n * 7 % 20], n));
            }
        });
        let written = writing.join();
        done.store(true, Ordering::Relaxed);
        written.unwrap();
    });
    let expected = fetch(&fixture.reader(), 0..20);
    fixture.reopen(fixture.files.clone());
    fixture.catch_up(usize::MAX);
    assert_eq!(fetch(&fixture.reader(), 0..20), expected);
}

#[test]
fn a_merge_of_narrow_rows_is_limited_by_their_number() {
    let settings = crate::Settings { generation_bytes: 96_000, ..crate::Settings::default() };
    let mut fixture = Fixture::with_settings(&Fixture::spec(&[("id", ColumnType::Int64)]), settings);
    for first in (0..3000).step_by(100) {
        fixture.upsert(&Vec::from_iter((first..first + 100).map(|id| vec![Value::Int(id)])));
        fixture.flush();
        fixture.maintain();
    }
    fixture.compact();
    let most_rows = fixture.shard.view().sources.iter().map(|source| source.rows()).max().unwrap();
    assert!((400..1000).contains(&most_rows), "{most_rows}");
}
