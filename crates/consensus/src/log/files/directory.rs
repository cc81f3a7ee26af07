//! The log's directory: its format version, and the record of what was synced.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::Error;
use crate::error::{damaged, storage};

const FORMAT: u32 = 1;

/// Refuses a directory of another format before anything in it is touched, and gives the engine's directory.
pub fn prepare(dir: &Path) -> Result<PathBuf, Error> {
    let (path, engine_dir) = (dir.join("format"), dir.join("log"));
    match fs::read(&path) {
        Ok(text) => match String::from_utf8_lossy(&text).trim().parse::<u32>() {
            Ok(FORMAT) => {}
            Ok(newer) if newer > FORMAT => {
                return Err(storage(&path, format!("format {newer} is newer than this build's, {FORMAT}")));
            }
            _ => return Err(damaged(&path, "this file holds no format version")),
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound && !engine_dir.exists() => {
            create(dir, &path).map_err(|error| storage(&path, error))?;
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(damaged(&path, "this file is missing")),
        Err(error) => return Err(storage(&path, error)),
    }
    let created = fs::create_dir_all(&engine_dir).and_then(|()| File::open(dir)?.sync_all());
    created.map_err(|error| storage(&engine_dir, error))?;
    Ok(engine_dir)
}

fn create(dir: &Path, format: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let temporary = format.with_extension("new");
    let mut file = File::create(&temporary)?;
    writeln!(file, "{FORMAT}")?;
    file.sync_all()?;
    fs::rename(temporary, format)?;
    File::open(dir)?.sync_all()?;
    File::open(dir.join(".."))?.sync_all()
}

/// The number of the last batch that was synced.
///
/// `raft-engine` takes any damage in its newest file for a torn write, and drops all that follows. This
/// number tells the two apart. It is written after each sync and never synced itself, so it can only lag.
pub struct Watermark(File);

impl Watermark {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let path = dir.join("synced");
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path);
        file.map(Self).map_err(|error| storage(&path, error))
    }

    /// 0 if the record is missing or torn.
    pub fn get(&self) -> u64 {
        let mut record = [[0; 8]; 2];
        let is_whole = self.0.read_exact_at(record.as_flattened_mut(), 0).is_ok();
        if is_whole && record[1] == xxh3_64(&record[0]).to_le_bytes() { u64::from_le_bytes(record[0]) } else { 0 }
    }

    pub fn set(&self, batch: u64) {
        let number = batch.to_le_bytes();
        // A failure only leaves it lagging.
        self.0.write_all_at([number, xxh3_64(&number).to_le_bytes()].as_flattened(), 0).ok();
    }
}
