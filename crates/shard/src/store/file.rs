//! Writes a file along with the checksums of its pages, and opens one against them.
//!
//! Every file but an Arrow file is *sealed*: its payload is followed by a `u64` checksum for each page, the
//! payload's length as a `u64`, the format as a `u32`, `LKST`, and a `u64` checksum of all that follows the payload.
//! That trailer is the same in every format, so a newer file is told from a damaged one.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use lockstep_env::files::{FileSystem, NewFile};
use lockstep_env::give_way;
use lockstep_model::{Blob, Corrupt, PAGE_BYTES};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::StorageError;
use crate::source::arrow_file::FORMAT_KEY;

/// The newest version of what a shard stores. Only a generation with packed vectors has it, so that a build which reads
/// the first alone is refused nothing else.
pub const FORMAT: u32 = 2;
pub const FIRST_FORMAT: u32 = 1;
const MAGIC: &[u8; 4] = b"LKST";
/// How much of a file's end [`Trailer::of`] needs.
pub const TRAILER_PROBE_BYTES: u64 = 12;

/// What the end of a file says about who wrote it.
#[derive(Debug, PartialEq, Eq)]
pub enum Trailer {
    Sealed,
    /// An Arrow file, whose footer lies within this many bytes of its end. Other programs write those too.
    Arrow {
        footer_bytes: u64,
    },
    Foreign,
}

impl Trailer {
    pub fn of(end: &[u8]) -> Self {
        let footer_bytes = end.last_chunk().and_then(|end| arrow_ipc::reader::read_footer_length(*end).ok());
        match footer_bytes {
            _ if end.len() as u64 == TRAILER_PROBE_BYTES && end.starts_with(MAGIC) => Self::Sealed,
            Some(bytes) => Self::Arrow { footer_bytes: bytes as u64 + TRAILER_PROBE_BYTES },
            None => Self::Foreign,
        }
    }

    /// Whether a shard wrote the Arrow file that has this footer.
    pub fn is_own_footer(footer: &[u8]) -> bool {
        footer.windows(FORMAT_KEY.len()).any(|window| window == FORMAT_KEY.as_bytes())
    }
}
const TRAILER_BYTES: usize = 24;
/// A long file is synced in steps, so that no single sync holds up the log's.
const SYNC_BYTES: u64 = 16 << 20;
/// Linux can cache a write of this size as one huge page, which spares scattered reads of the mapping their TLB misses.
const WRITE_BYTES: usize = 2 << 20;

/// How a manifest names a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    pub bytes: u64,
    /// Covers the checksums of its pages, and so its content.
    pub checksum: u64,
}

pub struct FileWriter {
    name: String,
    path: PathBuf,
    out: BufWriter<Box<dyn NewFile>>,
    bytes: u64,
    page: Xxh3,
    checksums: Vec<u64>,
}

impl FileWriter {
    pub fn create(files: &dyn FileSystem, dir: &Path, name: String) -> Result<Self, StorageError> {
        let path = dir.join(&name);
        let file = files.create(&path).map_err(|error| StorageError::io(&path, &error))?;
        let out = BufWriter::with_capacity(WRITE_BYTES, file);
        Ok(Self { name, path, out, bytes: 0, page: Xxh3::new(), checksums: Vec::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Syncs the file as it is. The caller must store the checksums of its pages.
    pub fn finish(mut self) -> Result<(FileEntry, Vec<u64>), StorageError> {
        self.end_last_page();
        self.sync().map_err(|error| StorageError::io(&self.path, &error))?;
        let checksum = xxh3_64(&to_bytes(&self.checksums));
        Ok((FileEntry { name: self.name, bytes: self.bytes, checksum }, self.checksums))
    }

    /// Writes a whole sealed file, and syncs it.
    pub fn seal(mut self, payload: &[u8], format: u32) -> Result<FileEntry, StorageError> {
        self.write_all(payload).map_err(|error| StorageError::io(&self.path, &error))?;
        self.end_last_page();
        let mut tail =
            [&to_bytes(&self.checksums)[..], &self.bytes.to_le_bytes(), &format.to_le_bytes(), MAGIC].concat();
        let checksum = xxh3_64(&tail);
        tail.extend(checksum.to_le_bytes());
        self.out.write_all(&tail).and_then(|()| self.sync()).map_err(|error| StorageError::io(&self.path, &error))?;
        Ok(FileEntry { name: self.name, bytes: self.bytes + tail.len() as u64, checksum })
    }

    fn end_last_page(&mut self) {
        if !self.bytes.is_multiple_of(PAGE_BYTES as u64) {
            self.checksums.push(self.page.digest());
        }
    }

    fn sync(&mut self) -> io::Result<()> {
        self.out.flush()?;
        self.out.get_mut().sync()
    }
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = PAGE_BYTES - self.bytes as usize % PAGE_BYTES;
        let bytes = &bytes[..room.min(bytes.len())];
        self.out.write_all(bytes)?;
        self.page.update(bytes);
        self.bytes += bytes.len() as u64;
        if bytes.len() == room {
            self.checksums.push(self.page.digest());
            self.page.reset();
            give_way();
            if self.bytes.is_multiple_of(SYNC_BYTES) {
                self.sync()?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// The files of one directory, for reading.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    pub files: &'a dyn FileSystem,
    pub path: &'a Path,
}

impl Folder<'_> {
    /// The payload of a sealed file that a manifest names.
    pub fn sealed(&self, entry: &FileEntry) -> Result<Blob, StorageError> {
        let (blob, checksum) = self.unseal(&entry.name, self.map_entry(entry)?)?;
        if checksum != entry.checksum {
            return Err(self.damaged(&entry.name, "it is not the file that the manifest names"));
        }
        Ok(blob)
    }

    /// The payload of a sealed file that nothing names.
    pub fn sealed_by_name(&self, name: &str) -> Result<Blob, StorageError> {
        Ok(self.unseal(name, self.map(name)?)?.0)
    }

    /// A file whose checksums are stored elsewhere.
    pub fn plain(&self, entry: &FileEntry, checksums: &[u64]) -> Result<Blob, StorageError> {
        Ok(Blob::stored(self.display(&entry.name), self.map_entry(entry)?, checksums)?)
    }

    pub fn damaged(&self, name: &str, reason: impl Into<String>) -> StorageError {
        Corrupt { file: self.display(name), reason: reason.into() }.into()
    }

    fn display(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }

    fn map(&self, name: &str) -> Result<Bytes, StorageError> {
        let path = self.path.join(name);
        self.files.map(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => self.damaged(name, "it is missing"),
            _ => StorageError::io(&path, &error),
        })
    }

    fn map_entry(&self, entry: &FileEntry) -> Result<Bytes, StorageError> {
        let bytes = self.map(&entry.name)?;
        if bytes.len() as u64 != entry.bytes {
            return Err(self.damaged(&entry.name, format!("it has {} bytes, not {}", bytes.len(), entry.bytes)));
        }
        Ok(bytes)
    }

    fn unseal(&self, name: &str, bytes: Bytes) -> Result<(Blob, u64), StorageError> {
        let damaged = || self.damaged(name, "its trailer fails its checksum");
        let (body, trailer) = bytes.split_last_chunk::<TRAILER_BYTES>().ok_or_else(damaged)?;
        let [length, format_and_magic, checksum] =
            [0, 1, 2].map(|word| u64::from_le_bytes(trailer.as_chunks().0[word]));
        let checksums = body.get(length as usize..).ok_or_else(damaged)?;
        if xxh3_64(&bytes[length as usize..bytes.len() - 8]) != checksum {
            return Err(damaged());
        }
        let found = format_and_magic as u32;
        if found > FORMAT {
            return Err(StorageError::NewerFormat { file: self.display(name), found, known: FORMAT });
        }
        let checksums: Vec<_> = checksums.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok((Blob::stored(self.display(name), bytes.slice(..length as usize), &checksums)?, checksum))
    }
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
