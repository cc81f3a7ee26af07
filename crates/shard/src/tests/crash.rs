//! A fault at every step of everything that writes files. Whatever survives must be the shard at one entry, and
//! no earlier than what was reported durable.

use std::collections::BTreeSet;
use std::path::Path;

use lockstep_env::files::{Fault, FileSystem, MemoryFiles};
use lockstep_model::{Command, IndexKindSpec, SnapshotId, TableChange};
use rand::prelude::*;

use super::Fixture;
use super::fixture::{DIR, INCOMING, catch_up, open};
use super::leaks::row;
use super::random::{index, searchable_spec};
use super::reads::digest;
use crate::store::MANIFEST;
use crate::{Settings, Shard, StorageError};

/// Two flushes with hides, tombstones and history, then more of each in the memtable, and an index to build.
pub fn busy_shard() -> Fixture {
    let mut fixture = Fixture::new(&searchable_spec(), 4);
    for round in 0..3 {
        fixture.flush();
        fixture.upsert(&(round..6 + round).map(|id| row(id, round, "raft log", 1.0)).collect::<Vec<_>>());
        fixture.apply(&Command::PinSnapshot(SnapshotId(1)));
        fixture.delete(&[row(2 * round, 0, "", 0.0)]);
    }
    fixture.alter(&TableChange::AddIndex(index("n", IndexKindSpec::Value { value_type: None })));
    fixture
}

fn fault_at_every_step(work: impl Fn(&Shard) -> Result<(), StorageError>) {
    let (origin, mut rng) = (busy_shard(), StdRng::seed_from_u64(0));
    let (disk, view) = (origin.files.after_power_loss(&mut rng), origin.shard.view());
    origin.send_checkpoint(&disk, INCOMING);
    let pinned = view.pinned(SnapshotId(1)).unwrap();
    let digests = |shard: &Shard| [view.position(), pinned].map(|position| digest(&shard.view().at(position).unwrap()));
    let expected = digests(&origin.shard);

    for fault in [Fault::Crash, Fault::DiskFull, Fault::FailedSync] {
        for steps in 0.. {
            let files = disk.after_power_loss(&mut rng);
            let shard = open(&files, &origin.settings).unwrap();
            catch_up(&shard, &origin.log, usize::MAX);
            files.fail_after(steps, fault);
            let result = work(&shard);
            if !files.heal() {
                assert!(result.is_ok() && steps > 0, "{result:?}");
                break;
            }
            assert_eq!(digests(&shard), expected, "{fault:?} at step {steps}");
            match fault {
                // Only a failure to remove an unused file may go unreported.
                Fault::Crash => {}
                Fault::FailedSync => assert!(result.is_err_and(|error| !error.is_retryable())),
                Fault::DiskFull => {
                    assert!(matches!(result, Err(StorageError::DiskFull { .. })), "{result:?}");
                    assert_no_orphans(&shard, &files);
                    shard.compact().unwrap();
                }
            }

            let files = files.after_power_loss(&mut rng);
            let survivor = open(&files, &origin.settings).unwrap();
            assert!(survivor.view().index() >= shard.stats().durable_index, "{fault:?} at step {steps}");
            survivor.scrub().unwrap();
            assert_no_orphans(&survivor, &files);
            catch_up(&survivor, &origin.log, usize::MAX);
            assert_eq!(digests(&survivor), expected, "{fault:?} at step {steps}");
        }
    }
}

fn assert_no_orphans(shard: &Shard, files: &MemoryFiles) {
    let named: BTreeSet<_> =
        shard.durable.load().files().map(|file| file.name.clone()).chain([MANIFEST.into()]).collect();
    assert_eq!(BTreeSet::from_iter(files.list(Path::new(DIR)).unwrap()), named);
}

#[test]
fn flush_and_compaction_survive_a_fault_at_every_step() {
    fault_at_every_step(Shard::compact);
}

#[test]
fn an_index_build_survives_a_fault_at_every_step() {
    fault_at_every_step(|shard| shard.maintain().map(drop));
}

#[test]
fn an_install_survives_a_fault_at_every_step() {
    fault_at_every_step(|shard| shard.install(Path::new(INCOMING)));
}

#[test]
fn a_crash_at_any_step_of_creation_leaves_an_empty_shard() {
    let mut rng = StdRng::seed_from_u64(0);
    for steps in 0.. {
        let files = MemoryFiles::default();
        files.fail_after(steps, Fault::Crash);
        let created = open(&files, &Settings::default());
        assert_eq!(open(&files.after_power_loss(&mut rng), &Settings::default()).unwrap().durable(), None);
        if !files.heal() {
            assert!(created.is_ok() && steps > 0);
            break;
        }
    }
}
