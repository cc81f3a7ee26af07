//! Writes zeros ahead of small appends, so that syncing them commits no file-system journal.
//!
//! The first write to a block that is merely allocated changes the file's metadata, which makes `fdatasync` about
//! twice as slow. Large appends share that cost among many entries, and are not worth writing twice.
//!
//! Invariant: zeros go only past the end of the log, into allocated space that already reads as zeros.

use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;

use raft_engine::env::WriteExt;

const SMALL_BYTES: usize = 32 << 10;
const AHEAD_BYTES: usize = 256 << 10;

pub struct Zeroing<W> {
    inner: W,
    position: usize,
    /// Allocated, and never written.
    untouched: Range<usize>,
}

impl<W> Zeroing<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, position: 0, untouched: 0..0 }
    }
}

impl<W: Write + Seek> Write for Zeroing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let end = self.position + bytes.len();
        if self.untouched.contains(&end) {
            let ahead = if bytes.len() <= SMALL_BYTES { AHEAD_BYTES.min(self.untouched.end - end) } else { 0 };
            self.untouched.start = end + ahead;
            if ahead > 0 {
                self.inner.seek(SeekFrom::Start(end as u64))?;
                self.inner.write_all(&vec![0; ahead])?;
                self.inner.seek(SeekFrom::Start(self.position as u64))?;
            }
        }
        self.inner.write(bytes).inspect(|written| self.position += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<W: Seek> Seek for Zeroing<W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to).inspect(|&position| self.position = position as usize)
    }
}

impl<W: WriteExt> WriteExt for Zeroing<W> {
    fn truncate(&mut self, offset: usize) -> io::Result<()> {
        self.untouched = 0..0;
        self.inner.truncate(offset).inspect(|()| self.position = offset)
    }

    fn allocate(&mut self, offset: usize, size: usize) -> io::Result<()> {
        self.inner.allocate(offset, size).inspect(|()| self.untouched = offset..offset + size)
    }
}
