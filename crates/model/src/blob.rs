//! Immutable bytes whose 64 KiB pages are each checked against a checksum at first use.
//!
//! Invariant: no byte is handed out before its page has passed, so a memory-mapped file of any size
//! opens at once and damage in it is never served.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

/// The number of bytes that one checksum covers.
pub const PAGE_BYTES: usize = 64 << 10;

/// Stored bytes are not what was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file} is damaged: {reason}")]
pub struct Corrupt {
    pub file: String,
    pub reason: String,
}

/// A cheaply cloned window onto a file or a buffer.
#[derive(Clone)]
pub struct Blob {
    whole: Arc<Whole>,
    window: Range<usize>,
}

struct Whole {
    name: String,
    bytes: Bytes,
    /// Empty for bytes that never left memory.
    pages: Vec<Page>,
}

struct Page {
    checksum: u64,
    passed: AtomicBool,
}

/// The checksum of each page of `bytes`; the last page may be short.
pub fn page_checksums(bytes: &[u8]) -> Vec<u64> {
    bytes.chunks(PAGE_BYTES).map(xxh3_64).collect()
}

impl Blob {
    /// Bytes that were built in this process, and need no check.
    pub fn in_memory(bytes: impl Into<Bytes>) -> Self {
        Self::new("memory".into(), bytes.into(), Vec::new())
    }

    /// The bytes of the file `name`, with the [`page_checksums`] recorded when it was written.
    pub fn stored(name: String, bytes: Bytes, checksums: &[u64]) -> Result<Self, Corrupt> {
        if checksums.len() != bytes.len().div_ceil(PAGE_BYTES) {
            let reason = format!("it has {} bytes, but checksums for {} pages", bytes.len(), checksums.len());
            return Err(Corrupt { file: name, reason });
        }
        let pages = checksums.iter().map(|&checksum| Page { checksum, passed: AtomicBool::new(false) }).collect();
        Ok(Self::new(name, bytes, pages))
    }

    fn new(name: String, bytes: Bytes, pages: Vec<Page>) -> Self {
        Self { window: 0..bytes.len(), whole: Arc::new(Whole { name, bytes, pages }) }
    }

    pub fn len(&self) -> usize {
        self.window.len()
    }

    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    /// Checks the pages under `range` and lends its bytes.
    #[inline]
    pub fn read(&self, range: Range<usize>) -> Result<&[u8], Corrupt> {
        let range = self.locate(range)?;
        if !self.whole.pages.is_empty() && !range.is_empty() {
            for number in range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES) {
                if !self.whole.pages[number].passed.load(Ordering::Relaxed) {
                    self.check_page(number)?;
                }
            }
        }
        Ok(&self.whole.bytes[range])
    }

    /// Like [`Blob::read`], but the result keeps the bytes alive by itself.
    pub fn share(&self, range: Range<usize>) -> Result<Bytes, Corrupt> {
        Ok(self.whole.bytes.slice_ref(self.read(range)?))
    }

    /// A narrower window. Nothing is read.
    pub fn slice(&self, range: Range<usize>) -> Result<Self, Corrupt> {
        Ok(Self { window: self.locate(range)?, whole: self.whole.clone() })
    }

    /// Checks every page of the underlying file again, whether or not it passed before.
    pub fn scrub(&self, before_each: fn()) -> Result<(), Corrupt> {
        (0..self.whole.pages.len()).inspect(|_| before_each()).try_for_each(|number| self.check_page(number))
    }

    /// The error for bytes that do not mean what their format says.
    pub fn corrupt(&self, reason: impl Into<String>) -> Corrupt {
        Corrupt { file: self.whole.name.clone(), reason: reason.into() }
    }

    #[inline]
    fn locate(&self, range: Range<usize>) -> Result<Range<usize>, Corrupt> {
        if range.start > range.end || range.end > self.len() {
            return Err(self.out_of_range(range));
        }
        Ok(self.window.start + range.start..self.window.start + range.end)
    }

    #[cold]
    fn out_of_range(&self, range: Range<usize>) -> Corrupt {
        self.corrupt(format!("bytes {range:?} lie outside a section of {}", self.len()))
    }

    #[cold]
    fn check_page(&self, number: usize) -> Result<(), Corrupt> {
        let (bytes, page) = (&self.whole.bytes, &self.whole.pages[number]);
        let start = number * PAGE_BYTES;
        let passed = xxh3_64(&bytes[start..bytes.len().min(start + PAGE_BYTES)]) == page.checksum;
        page.passed.store(passed, Ordering::Relaxed);
        if passed { Ok(()) } else { Err(self.corrupt(format!("the page at byte {start} fails its checksum"))) }
    }
}

impl std::fmt::Debug for Blob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}[{:?}]", self.whole.name, self.window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reads_that_touch_a_damaged_page_fail() {
        let mut bytes = vec![7; 2 * PAGE_BYTES + 10];
        let checksums = page_checksums(&bytes);
        bytes[PAGE_BYTES + 1] ^= 1;
        let blob = Blob::stored("g.arrow".into(), bytes.into(), &checksums).unwrap();
        assert!(blob.read(0..PAGE_BYTES).is_ok());
        assert_eq!(blob.slice(2 * PAGE_BYTES..blob.len()).unwrap().read(0..10).unwrap(), [7; 10]);
        assert_eq!(blob.read(PAGE_BYTES - 1..PAGE_BYTES + 1).unwrap_err().file, "g.arrow");
        assert!(blob.scrub(|| {}).is_err());
        assert!(blob.read(0..blob.len() + 1).is_err());
    }
}
