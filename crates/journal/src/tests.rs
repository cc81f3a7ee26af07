use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::tempdir;

use super::*;
use crate::retained::{BYTES_PER_KIND, EVENT_OVERHEAD, MAX_AGE, Retained};
use crate::store::{GROWTH_BYTES, READING_MARK, SLOTS, Store};

fn messages(journal: &Journal) -> Vec<String> {
    journal.newest(usize::MAX).into_iter().map(|event| event.message).collect()
}

/// Opens the journal, records `new` and closes it. Gives all that it then held.
fn visit(dir: &Path, new: &[&str]) -> Vec<String> {
    let journal = Journal::open(dir, "n1");
    new.iter().for_each(|&message| journal.record(1, EventKind::Start, message.into()));
    journal.close();
    messages(&journal)
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut all: Vec<_> = paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    all.sort();
    all
}

fn copy(from: &Path, to: &Path) {
    for path in files(from) {
        let target = to.join(path.strip_prefix(from).unwrap());
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        // A live journal may have renamed it.
        _ = fs::copy(path, target);
    }
}

#[test]
fn order_survives_restarts_and_a_clock_that_jumps() {
    let dir = tempdir().unwrap();
    let times = [5 * MAX_AGE, 5 * MAX_AGE + 9, 7, i64::MIN, 3, 3];
    for at in times {
        let journal = Journal::open(dir.path(), "n1");
        journal.record(at, EventKind::Election, format!("at {at}"));
        journal.close();
    }
    let journal = Journal::open(dir.path(), "n1");
    let kept: Vec<_> = journal.newest(9).iter().map(|event| event.at).collect();
    assert_eq!(kept, [3, 3, 7, 5 * MAX_AGE + 9, 5 * MAX_AGE]);
    let last = Event { at: 3, node: "n1".into(), kind: "election".into(), message: "at 3".into() };
    assert_eq!(journal.newest(1), [last]);
}

#[test]
fn old_events_go_and_long_messages_are_cut() {
    let dir = tempdir().unwrap();
    let journal = Journal::open(dir.path(), "n1");
    journal.record(0, EventKind::Start, "too old".into());
    journal.record(1, EventKind::Move, "old".into());
    journal.record(MAX_AGE + 1, EventKind::Schema, "é".repeat(100_000));
    journal.close();
    assert_eq!(visit(dir.path(), &[]), ["é".repeat(510) + "…", "old".into()]);
}

#[test]
fn a_flood_pushes_out_only_its_own_kind() {
    let dir = tempdir().unwrap();
    let journal = Journal::open(dir.path(), "n1");
    journal.record(0, EventKind::Repair, "repaired".into());
    (0..50_000).for_each(|number| journal.record(1, EventKind::SlowQuery, format!("{number:08}")));
    journal.close();
    let newest = (0..50_000).rev().take(BYTES_PER_KIND / (EVENT_OVERHEAD + 8)).map(|number| format!("{number:08}"));
    assert_eq!(visit(dir.path(), &[]), newest.chain(["repaired".into()]).collect::<Vec<_>>());
}

#[test]
fn the_files_stay_bounded_under_a_long_flood() {
    let dir = tempdir().unwrap();
    let (mut store, mut retained) = (Store::open(dir.path()).unwrap().0, Retained::default());
    let (mut written, mut largest) = (0, 0);
    while written < 6 * GROWTH_BYTES {
        for _ in 0..200 {
            let message = "x".repeat(MESSAGE_BYTES);
            retained.push(Arc::new(Event { at: 0, node: "n1".into(), kind: "slow_query".into(), message }));
            written += MESSAGE_BYTES as u64;
        }
        store.save(&retained.unexpired().into_iter().collect()).unwrap();
        largest = largest.max(files(dir.path()).iter().map(|path| path.metadata().unwrap().len()).sum());
    }
    assert!(largest < 2 * GROWTH_BYTES, "{largest}");
    drop(store);
    assert_eq!(Store::open(dir.path()).unwrap().1, retained.unexpired().into_iter().collect());
}

#[test]
fn an_event_reaches_the_files_without_a_close() {
    let dir = tempdir().unwrap();
    let journal = Journal::open(dir.path(), "n1");
    for message in ["first", "second"] {
        journal.record(1, EventKind::Start, message.into());
        let is_in_a_copy = || {
            std::thread::sleep(Duration::from_millis(50));
            let left = tempdir().unwrap();
            copy(dir.path(), left.path());
            visit(left.path(), &[]) == messages(&journal)
        };
        assert!(std::iter::repeat_with(is_in_a_copy).take(600).any(|found| found));
    }
}

#[test]
fn flipped_cut_and_missing_files_lose_only_events() {
    let original = tempdir().unwrap();
    let recorded: Vec<_> = (0..100).map(|number| format!("event {number}")).collect();
    visit(original.path(), &recorded.iter().map(String::as_str).collect::<Vec<_>>());
    // A database has a snapshot file once it has been read.
    let whole = visit(original.path(), &[]);
    assert_eq!(files(original.path()).len(), 3);

    let mut harmed = 0;
    for seed in 0..60 {
        let (dir, mut rng) = (tempdir().unwrap(), StdRng::seed_from_u64(seed));
        copy(original.path(), dir.path());
        let path = &files(dir.path())[seed as usize % 3];
        let mut bytes = fs::read(path).unwrap();
        let place = rng.random_range(0..=bytes.iter().rposition(|&byte| byte != 0).unwrap());
        match seed / 3 % 5 {
            0 | 1 => bytes[place] ^= 1 << rng.random_range(0..8),
            2 => bytes.truncate(place),
            3 => rng.fill(&mut bytes[place..]),
            _ => bytes.clear(),
        }
        if bytes.is_empty() { fs::remove_file(path) } else { fs::write(path, bytes) }.unwrap();

        let after = visit(dir.path(), &["after"]);
        assert!(after[0] == "after" && after[1..].iter().all(|message| whole.contains(message)), "seed {seed}");
        assert_eq!(visit(dir.path(), &[]), after, "seed {seed}");
        harmed += usize::from(after.len() <= whole.len());
    }
    assert!(harmed > 0);
}

#[test]
fn a_database_whose_reading_never_ended_is_not_read_again() {
    let dir = tempdir().unwrap();
    visit(dir.path(), &["before"]);
    File::create(files(dir.path())[0].with_file_name(READING_MARK)).unwrap();
    assert_eq!(visit(dir.path(), &["after"]), ["after"]);
    assert_eq!(visit(dir.path(), &[]), ["after"]);
}

#[test]
fn only_the_files_of_sled_are_deleted() {
    let dir = tempdir().unwrap();
    let strangers = ["db", "conf", "blobs/1", "sled-a/notes.txt", "sled-b/blobs/photo.png", "sled-b/more/db"];
    for path in strangers.map(|name| dir.path().join(name)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "mine").unwrap();
    }
    SLOTS.iter().for_each(|slot| fs::write(dir.path().join(slot).join("db"), [7; 9000]).unwrap());
    visit(dir.path(), &["1"]);
    visit(dir.path(), &["2"]);
    assert_eq!(visit(dir.path(), &["3"]), ["3", "2", "1"]);
    assert_eq!(strangers.map(|name| fs::read_to_string(dir.path().join(name)).unwrap()), ["mine"; 6]);
}

#[test]
fn a_held_lock_leaves_the_files_to_their_holder() {
    let dir = tempdir().unwrap();
    visit(dir.path(), &["before"]);
    let held = File::open(files(dir.path()).iter().find(|path| path.ends_with("db")).unwrap()).unwrap();
    held.lock().unwrap();
    assert_eq!(visit(dir.path(), &["meanwhile"]), ["meanwhile"]);
    drop(held);
    assert_eq!(visit(dir.path(), &[]), ["before"]);
}

#[test]
fn events_wait_in_memory_while_the_directory_is_unusable() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("events");
    fs::write(&path, "mine").unwrap();
    assert_eq!(visit(&path, &["lost"]), ["lost"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), "mine");

    let journal = Journal::open(&path, "n1");
    journal.record(1, EventKind::Start, "kept".into());
    fs::remove_file(&path).unwrap();
    journal.record(1, EventKind::Start, "also kept".into());
    journal.close();
    assert_eq!(visit(&path, &[]), ["also kept", "kept"]);
}

#[test]
fn files_that_vanish_under_a_running_journal_are_made_again() {
    let dir = tempdir().unwrap();
    let event = Event { at: 0, node: "n1".into(), kind: "start".into(), message: String::new() };
    let entries = [(0, Arc::new(event))].into();
    let mut store = Store::open(dir.path()).unwrap().0;
    store.save(&entries).unwrap();
    fs::remove_dir_all(dir.path()).unwrap();
    assert!(store.save(&entries).is_err());
    store.save(&entries).unwrap();
    drop(store);
    assert_eq!(Store::open(dir.path()).unwrap().1, entries);
}
