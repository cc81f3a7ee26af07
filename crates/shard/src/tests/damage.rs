//! Damage to any file is found, and named, before a byte of it is served.

use std::collections::BTreeSet;
use std::path::Path;

use lockstep_env::files::{FileSystem, MemoryFiles};
use lockstep_model::{ColumnType, Command, Metric, Value};
use rand::prelude::*;

use super::Fixture;
use super::crash::busy_shard;
use super::fixture::{DIR, INCOMING, open};
use super::reads::{digest, fetch, key};
use crate::query::ShardRead;
use crate::store::MANIFEST;
use crate::store::file::{FORMAT, FileWriter};
use crate::{ReadError, StorageError};

fn assert_names<T>(result: Result<T, StorageError>, path: &Path) {
    let error = result.err();
    assert!(
        matches!(&error, Some(StorageError::Corrupt(corrupt)) if Path::new(&corrupt.file) == path),
        "{path:?} {error:?}"
    );
}

#[test]
fn a_flipped_bit_a_cut_or_a_loss_is_named_for_every_kind_of_file() {
    let (mut fixture, mut rng) = (busy_shard(), StdRng::seed_from_u64(0));
    let sample = (0..2 * lockstep_vector::MIN_TRAINING_ROWS).map(|_| rng.random()).collect();
    let codebook = fixture.train(Metric::L2, 2, sample, 9);
    fixture.apply(&Command::StageCodebook { index: fixture.table.indexes[1].id, epoch: 1, codebook });
    fixture.flush();
    let contents = fixture.files.contents();
    let kinds: BTreeSet<_> =
        contents.keys().map(|path| path.to_str().unwrap().rsplit(['.', '/']).next().unwrap()).collect();
    let all = "MANIFEST arrow codebook codes hides keys requests text tombstones values versions zones";
    assert_eq!(Vec::from_iter(kinds).join(" "), all);

    for (path, bytes) in &contents {
        let flipped = |place: usize| {
            let mut bytes = bytes.clone();
            bytes[place] ^= 4;
            Some(bytes)
        };
        let flips = [0, rng.random_range(0..bytes.len()), bytes.len() - 16, bytes.len() - 24].map(flipped);
        for damaged in flips.into_iter().chain([Some(bytes[..bytes.len() / 2].to_vec()), Some(Vec::new()), None]) {
            let files = fixture.files.after_power_loss(&mut rng);
            match damaged {
                Some(bytes) => files.put(path, &bytes),
                None => files.remove(path).unwrap(),
            }
            assert_names(open(&files, &fixture.settings).and_then(|shard| shard.scrub()), path);
        }
    }
}

#[test]
fn a_read_of_a_damaged_page_fails_and_reads_of_other_pages_do_not() {
    let mut fixture = Fixture::new(&Fixture::spec(&[("id", ColumnType::Int64), ("data", ColumnType::Binary)]), 1);
    fixture.upsert(&(0..3).map(|id| vec![Value::Int(id), Value::Binary(vec![1; 200_000])]).collect::<Vec<_>>());
    fixture.flush();
    let (path, mut bytes) = fixture.files.contents().into_iter().max_by_key(|(_, bytes)| bytes.len()).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fixture.files.put(&path, &bytes);
    fixture.reopen(fixture.files.clone());
    assert_eq!(fetch(&fixture.reader(), [0, 2]).len(), 2);
    let read = ShardRead::Fetch {
        keys: vec![key(1)],
        columns: vec![fixture.table.columns[1].id],
        highlight: None,
        max_bytes: None,
    };
    assert!(
        matches!(fixture.reader().read(&read), Err(ReadError::Corrupt(corrupt)) if path == Path::new(&corrupt.file))
    );
}

#[test]
fn a_damaged_checkpoint_is_not_installed() {
    let (sender, receiver) = (busy_shard(), busy_shard());
    let checkpoint = sender.send_checkpoint(&receiver.files, INCOMING);
    let path = Path::new(INCOMING).join(&checkpoint.files[0].name);
    receiver.files.put(&path, &vec![0; checkpoint.files[0].bytes as usize]);
    let before = receiver.files.contents();
    assert_names(receiver.shard.install(Path::new(INCOMING)), &path);
    assert!(receiver.files.contents() == before);
    assert_eq!(digest(&receiver.reader()), digest(&sender.reader()));
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let files = MemoryFiles::default();
    files.put(&Path::new(DIR).join("0123456789abcdef.arrow"), b"rows");
    FileWriter::create(&files, Path::new(DIR), MANIFEST.into()).unwrap().seal(b"the future", FORMAT + 1).unwrap();
    let before = files.contents();
    assert!(matches!(open(&files, &Default::default()), Err(StorageError::NewerFormat { .. })));
    assert_eq!(files.contents(), before);
}
