//! The inverted index of one field of one source: immutable, and read in place.
//!
//! | section | content |
//! |---|---|
//! | lists | for each term, its [`postings`], then its positions |
//! | groups, directory | the [`dictionary`] |
//! | lengths | each row's exact token count, as `u32` |
//! | footer | where the sections end, the token total, and the format and analysis versions |
//!
//! Integers are little-endian.
//!
//! Invariant: the bytes depend on the rows' texts alone, whether they were built at once or merged.

mod bitmap;
mod block;
mod broad;
mod build;
mod cache;
mod count;
mod cursor;
mod dictionary;
mod lanes;
mod merge;
mod occurrences;
mod picked;
mod postings;
mod prefix;
mod thinned;
mod typos;
mod varint;
mod writer;

use std::borrow::Cow;
use std::sync::Arc;

use lockstep_model::{Analyzer, Blob, Corrupt};

pub(crate) use self::bitmap::Bitmap;
pub use self::build::IndexBuilder;
pub use self::cache::IndexCache;
pub use self::count::Holders;
pub(crate) use self::cursor::{Cursor, END, List};
use self::dictionary::{Dictionary, Entries, Entry};
pub(crate) use self::lanes::Lane;
pub use self::merge::{DROPPED, MergeInput, merge};
pub(crate) use self::picked::Picked;
pub(crate) use self::postings::{BLOCK, Lengths, Peak};
pub use self::thinned::Thinned;
use crate::{Term, analysis};

const MAGIC: [u8; 4] = *b"LSTX";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Footer {
    lists_end: [u8; 8],
    groups_end: [u8; 8],
    directory_end: [u8; 8],
    tokens: [u8; 8],
    version: [u8; 8],
    magic: [u8; 4],
}

#[derive(Clone, Debug)]
pub struct TextIndex {
    lists: Blob,
    dictionary: Dictionary,
    lengths: Blob,
    tokens: u64,
    bytes: usize,
    cache: Option<Arc<dyn IndexCache>>,
}

impl TextIndex {
    /// The format, and the analysis that all analyzers share.
    const VERSION: u64 = (FORMAT_VERSION as u64) << 32 | u32::from_le_bytes(analysis::VERSION) as u64;

    /// An index that was built under another version must be built again.
    pub fn version(analyzer: Analyzer) -> u64 {
        u64::from(analysis::own_version(analyzer)) << 48 | Self::VERSION
    }

    /// Reads the footer and nothing else.
    pub fn open(blob: &Blob) -> Result<Self, Corrupt> {
        let bytes = blob.read(blob.len().saturating_sub(size_of::<Footer>())..blob.len())?;
        let footer = bytemuck::try_from_bytes::<Footer>(bytes).ok().filter(|footer| footer.magic == MAGIC);
        let footer = footer.ok_or_else(|| blob.corrupt("it is not a text index"))?;
        if footer.version != Self::VERSION.to_le_bytes() {
            return Err(blob.corrupt("its text index has another format or analysis version"));
        }
        let [lists, groups, directory] =
            [footer.lists_end, footer.groups_end, footer.directory_end].map(|end| u64::from_le_bytes(end) as usize);
        Ok(Self {
            lists: blob.slice(0..lists)?,
            dictionary: Dictionary { groups: blob.slice(lists..groups)?, directory: blob.slice(groups..directory)? },
            lengths: blob.slice(directory..blob.len() - size_of::<Footer>())?,
            tokens: u64::from_le_bytes(footer.tokens),
            bytes: blob.len(),
            cache: None,
        })
    }

    /// The number of stored rows, with or without text.
    pub fn rows(&self) -> u32 {
        (self.lengths.len() / 4) as u32
    }

    /// The tokens of all stored rows.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    pub(crate) fn lengths(&self) -> Result<Lengths<'_>, Corrupt> {
        Ok(Lengths(self.lengths.read(0..self.lengths.len())?.as_chunks().0))
    }

    /// The postings of a term, or `None` if no row holds it.
    pub(crate) fn list(&self, term: &Term, with_positions: bool) -> Result<Option<List<'_>>, Corrupt> {
        match &self.entries(term)?[..] {
            [] => Ok(None),
            [entry] => self.list_of(entry, with_positions).map(Some),
            entries => self.union(entries, with_positions).map(Some),
        }
    }

    fn list_of(&self, entry: &Entry, with_positions: bool) -> Result<List<'_>, Corrupt> {
        let (postings, positions) = self.read(entry, with_positions)?;
        let (postings, positions) = (Cow::Borrowed(postings), Cow::Borrowed(positions));
        Ok(List { origin: &self.lists, rows: entry.rows, postings, positions })
    }

    /// The dictionary entries of all the tokens that a term accepts.
    fn entries(&self, term: &Term) -> Result<Entries, Corrupt> {
        match term {
            Term::Exact(term) => Ok(self.dictionary.get(term.as_bytes())?.into_iter().collect()),
            Term::Prefix { start, stem } => self.expand(start, stem.as_deref(), usize::MAX),
        }
    }

    fn cursor(&self, entry: &Entry, with_positions: bool) -> Result<Cursor<'_>, Corrupt> {
        let (postings, positions) = self.read(entry, with_positions)?;
        Ok(Cursor::new(&self.lists, entry.rows, postings, positions))
    }

    fn read(&self, entry: &Entry, with_positions: bool) -> Result<(&[u8], &[u8]), Corrupt> {
        let positions = if with_positions { self.lists.read(entry.positions.clone())? } else { &[] };
        Ok((self.lists.read(entry.postings.clone())?, positions))
    }
}
