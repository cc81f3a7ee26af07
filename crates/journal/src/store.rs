//! The events on disk: a sled database that maps sequence numbers to events.
//!
//! sled gives space back late or never, and cannot be trusted once it has failed. So a database is never mended or
//! reused. At each start, after a failure, and whenever it has grown by [`GROWTH_BYTES`], the events go into a new one
//! in the other of two directories, and then the old one is deleted. A kill at any point leaves one of them whole.
//!
//! Invariant: no panic of sled's leaves this file, and only files that sled or this file made are deleted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lockstep_model::codec;

use crate::retained::{self, Entries};

pub const SLOTS: [&str; 2] = ["sled-a", "sled-b"];
pub const GROWTH_BYTES: u64 = 4 << 20;
/// Exists while a database is being read. Finding it means that the last attempt hung, or took the process down.
pub const READING_MARK: &str = "reading";
/// The default is 1 GiB.
const CACHE_BYTES: u64 = 256 << 10;
/// More than a journal holds. It ends the scan of a damaged tree that leads in a circle.
const MOST_EVENTS: usize = 100_000;
/// sled's own threads may hold the lock for a moment after its last handle is dropped.
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(25);

pub struct Store {
    slots: [PathBuf; 2],
    /// The slot with the last good copy.
    current: usize,
    database: Option<Database>,
}

struct Database {
    sled: Guarded,
    sequences: BTreeSet<u64>,
    /// The size on disk at which it is replaced.
    most_bytes: u64,
}

impl Store {
    /// Gives the events that can still be read. Fails only if another process has the database open.
    pub fn open(dir: &Path) -> io::Result<(Self, Entries)> {
        let slots = SLOTS.map(|slot| dir.join(slot));
        let (mut first, second) = (salvage(&slots[0])?, salvage(&slots[1])?);
        let current =
            usize::from(second.last_key_value().map(|last| last.0) > first.last_key_value().map(|last| last.0));
        first.extend(second);
        Ok((Self { slots, current, database: None }, first))
    }

    /// Makes the disk hold just `entries`, and gives the size of those that are new. It may be tried again.
    pub fn save(&mut self, entries: &Entries) -> io::Result<usize> {
        if let Some(mut database) = self.database.take() {
            let added = database.update(entries)?;
            if database.bytes()? <= database.most_bytes {
                self.database = Some(database);
                return Ok(added);
            }
            drop(database);
            return self.replace(entries).map(|()| added);
        }
        self.replace(entries).map(|()| 0)
    }

    fn replace(&mut self, entries: &Entries) -> io::Result<()> {
        let (old, new) = (&self.slots[self.current], &self.slots[1 - self.current]);
        delete(new)?;
        // Half a copy would only take up room, on a disk that may be full.
        self.database = Some(Database::create(new, entries).inspect_err(|_| _ = delete(new))?);
        self.current = 1 - self.current;
        // What cannot be deleted now is reported when its slot is needed again.
        _ = delete(old);
        Ok(())
    }
}

impl Database {
    fn create(slot: &Path, entries: &Entries) -> io::Result<Self> {
        let mut database = Self { sled: Guarded::open(slot)?, sequences: BTreeSet::new(), most_bytes: 0 };
        database.update(entries)?;
        database.most_bytes = database.bytes()? + GROWTH_BYTES;
        Ok(database)
    }

    fn update(&mut self, entries: &Entries) -> io::Result<usize> {
        let mut added = 0;
        self.sled.run(|sled| {
            for (sequence, event) in entries.iter().filter(|(sequence, _)| !self.sequences.contains(sequence)) {
                sled.insert(sequence.to_be_bytes(), codec::encode(&**event))?;
                added += retained::size(event);
            }
            for sequence in self.sequences.iter().filter(|sequence| !entries.contains_key(sequence)) {
                sled.remove(sequence.to_be_bytes())?;
            }
            sled.flush()
        })?;
        self.sequences = entries.keys().copied().collect();
        Ok(added)
    }

    fn bytes(&self) -> io::Result<u64> {
        self.sled.run(sled::Db::size_on_disk)
    }
}

/// The events in a slot, up to any damage.
fn salvage(slot: &Path) -> io::Result<Entries> {
    let mut entries = Entries::new();
    let mark = slot.join(READING_MARK);
    if !slot.join("db").is_file() || mark.exists() {
        return Ok(entries);
    }
    wait_until_unlocked(slot)?;
    let read = File::create_new(&mark).and_then(|_| read(slot, &mut entries));
    _ = fs::remove_file(&mark);
    if let Err(error) = read {
        tracing::warn!(%error, path = %slot.display(), "the event journal cannot be read, so it starts afresh");
    }
    Ok(entries)
}

fn read(slot: &Path, entries: &mut Entries) -> io::Result<()> {
    Guarded::open(slot)?.run(|sled| {
        for pair in sled.iter().take(MOST_EVENTS) {
            let (key, value) = pair?;
            if let (Ok(sequence), Ok(event)) = (key.as_ref().try_into(), codec::decode(&value)) {
                entries.insert(u64::from_be_bytes(sequence), Arc::new(event));
            }
        }
        Ok(())
    })
}

/// sled reports a held lock as it does any other failure, and this one must not lead to deleting its files.
fn wait_until_unlocked(slot: &Path) -> io::Result<()> {
    for _ in 0..LOCK_ATTEMPTS {
        match File::open(slot.join("db")).map(|file| file.try_lock()) {
            Ok(Err(fs::TryLockError::WouldBlock)) => std::thread::sleep(LOCK_PAUSE),
            _ => return Ok(()),
        }
    }
    Err(io::Error::other(format!("another process has {} open", slot.display())))
}

/// Deletes a database, and its directory if that leaves it empty.
fn delete(slot: &Path) -> io::Result<()> {
    delete_from(&slot.join("blobs"), |name| name.bytes().all(|byte| byte.is_ascii_digit()))?;
    delete_from(slot, |name| matches!(name, "conf" | "db" | READING_MARK) || is_snapshot(name))
}

fn is_snapshot(name: &str) -> bool {
    let position = name.strip_prefix("snap.").map(|rest| rest.strip_suffix(".generating").unwrap_or(rest));
    position.is_some_and(|position| position.len() == 16 && position.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn delete_from(dir: &Path, is_own: impl Fn(&str) -> bool) -> io::Result<()> {
    let files = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        files => files?,
    };
    for file in files {
        let file = file?;
        if file.file_name().to_str().is_some_and(&is_own) {
            fs::remove_file(file.path())?;
        }
    }
    _ = fs::remove_dir(dir);
    Ok(())
}

/// A database whose panics become errors.
///
/// sled panics on some damage, and again if its last sync fails when it is dropped. The two must never meet, since a
/// panic during a panic aborts the process. So the database is borrowed by each call, and dropped apart from them.
struct Guarded(Option<sled::Db>);

impl Guarded {
    fn open(slot: &Path) -> io::Result<Self> {
        // Without a period sled starts no flusher thread, which would wake an idle node twice a second.
        let config = sled::Config::new().path(slot).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        contain(|| config.open()).map(|sled| Self(Some(sled)))
    }

    fn run<T>(&self, call: impl FnOnce(&sled::Db) -> sled::Result<T>) -> io::Result<T> {
        let sled = self.0.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        contain(|| call(sled))
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        _ = catch_unwind(AssertUnwindSafe(|| drop(self.0.take())));
    }
}

fn contain<T>(call: impl FnOnce() -> sled::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|_| io::Error::other("sled panicked"))?.map_err(io::Error::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_during_a_call_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let sled = Guarded::open(dir.path()).unwrap();
        assert_eq!(sled.run::<()>(|_| panic!("as sled may")).unwrap_err().to_string(), "sled panicked");
    }
}
