//! Finds the visible rows that pass a filter, as far as its caller asks, and counts what that cost.
//!
//! A row must be visible, then survive the lookups in keys and indexes, then lie in a block that its zone maps
//! allow. Only then, and only if no lookup vouches for it, is its block opened and the filter evaluated.
//!
//! Invariant: the selected rows are the same under any [`Shortcuts`].

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use lockstep_filter::Filter;
use lockstep_model::{RowMask, Work};

use super::Matched;
use super::lookup::Lookup;
use super::zones::{ZoneMaps, Zones};
use crate::{Part, ReadError, Reader, SideIndex, Source};

/// Which zone maps and indexes a read may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcuts {
    /// Those that are built; and a run's are built on demand, since runs are small and no one else will.
    All,
    Built,
    /// The obvious way, which tests compare with.
    #[cfg(test)]
    None,
}

impl Shortcuts {
    pub fn open<I: SideIndex>(self, source: &Source, index: &I) -> Result<Option<Arc<I::Open>>, ReadError> {
        match self {
            Self::All if source.is_run() => source.side(index).map(Some),
            Self::All | Self::Built => source.side_if_built(index),
            #[cfg(test)]
            Self::None => Ok(None),
        }
    }

    pub fn any(self) -> bool {
        matches!(self, Self::All | Self::Built)
    }
}

pub struct Selector<'a> {
    pub reader: &'a Reader,
    /// `None` once every candidate is known to pass.
    filter: Option<&'a Filter>,
    pub shortcuts: Shortcuts,
    parts: Vec<Candidates<'a>>,
    /// Whether all the candidates are counted in `work` already.
    counted: bool,
    pub work: Work,
}

/// The rows of one part that may still match.
struct Candidates<'a> {
    source: &'a Source,
    rows: Cow<'a, RowMask>,
    /// Rows that a lookup has shown to pass.
    certain: Option<RowMask>,
    zones: Option<Arc<Zones>>,
    /// The blocks that are counted as read; empty until one is.
    read: Vec<bool>,
}

/// The selected rows of one block.
pub struct Selected<'a> {
    pub source: &'a Source,
    pub block: usize,
    /// By their places in the block.
    pub places: RowMask,
}

impl<'a> Selector<'a> {
    pub fn new(reader: &'a Reader, filter: Option<&'a Filter>, shortcuts: Shortcuts) -> Result<Self, ReadError> {
        Self::among(reader, filter, shortcuts, |_| true)
    }

    /// Selects nothing in the parts whose numbers are not wanted.
    pub fn among(
        reader: &'a Reader,
        filter: Option<&'a Filter>,
        shortcuts: Shortcuts,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<Self, ReadError> {
        let mut work = Work { blocks: reader.stored_blocks(), ..Work::default() };
        let candidates = |(number, part): (usize, &'a Part)| {
            let source = part.source();
            let rows = if is_wanted(number) { Cow::Borrowed(&**part.mask()) } else { Cow::Owned(RowMask::none(0)) };
            let mut candidates = Candidates { source, rows, certain: None, zones: None, read: Vec::new() };
            let Some(filter) = filter.filter(|_| shortcuts.any() && is_wanted(number)) else { return Ok(candidates) };
            let mut lookup = Lookup { reader, source, shortcuts, used: &mut work.indexes };
            if let Some(mut found) = lookup.find(filter.condition())? {
                found.possible.intersect(&candidates.rows);
                (candidates.rows, candidates.certain) = (Cow::Owned(found.possible), Some(found.certain));
            }
            if candidates.rows.any() {
                candidates.zones = shortcuts.open(source, &ZoneMaps)?;
            }
            Ok(candidates)
        };
        let parts = reader.parts().iter().enumerate().map(candidates).collect::<Result<_, ReadError>>()?;
        Ok(Self { reader, filter, shortcuts, parts, counted: false, work })
    }

    /// Selects the rows that were found before, at the cost of `work`.
    pub fn of(reader: &'a Reader, matches: &'a [Matched], shortcuts: Shortcuts, work: Work) -> Self {
        let candidates = |(part, matched): (&'a Part, &'a Matched)| {
            let rows = Cow::Borrowed(&*matched.rows);
            Candidates { source: part.source(), rows, certain: None, zones: None, read: Vec::new() }
        };
        let parts = reader.parts().iter().zip(matches).map(candidates).collect();
        Self { reader, filter: None, shortcuts, parts, counted: true, work }
    }

    /// The first row of a part, at or after `from`, that may match. Opens no block.
    pub fn next_candidate(&self, part: usize, mut from: u32) -> Option<u32> {
        let source = self.parts[part].source;
        loop {
            let row = self.parts[part].rows.first_in(from..source.rows() as u32)?;
            let (block, _) = source.locate(row);
            if self.zones_allow(part, block) {
                return Some(row);
            }
            from = source.block_rows(block).end;
        }
    }

    /// The blocks of a part that may hold a match. Opens none.
    pub fn blocks(&self, part: usize) -> Vec<usize> {
        let Candidates { source, rows, .. } = &self.parts[part];
        let has_rows = |&block: &usize| rows.first_in(source.block_rows(block)).is_some();
        (0..source.blocks()).filter(has_rows).filter(|&block| self.zones_allow(part, block)).collect()
    }

    /// The matches among `rows` of a part, which lie in one block.
    pub fn select(&mut self, part: usize, rows: Range<u32>) -> Result<Selected<'a>, ReadError> {
        self.reader.check_cancelled()?;
        let Candidates { source, rows: candidates, certain, read, .. } = &mut self.parts[part];
        let (source, (block, _)) = (*source, source.locate(rows.start));
        let whole = source.block_rows(block);
        let mut places = RowMask::none(whole.len());
        places.insert_range(rows.start - whole.start..rows.end - whole.start);
        places.intersect(&candidates.slice(whole.clone()));
        if !self.counted {
            read.resize(source.blocks(), false);
            self.work.blocks_read += u64::from(!std::mem::replace(&mut read[block], true));
            self.work.rows_read += places.count() as u64;
        }
        if let Some(filter) = self.filter {
            let mut doubtful = places.clone();
            if let Some(certain) = certain {
                doubtful.subtract(&certain.slice(whole));
            }
            if doubtful.any() {
                let arrays = filter.columns().iter().map(|column| source.column(block, column));
                places.subtract(&doubtful);
                places.union(&filter.select(&arrays.collect::<Result<Vec<_>, _>>()?, doubtful));
            }
        }
        Ok(Selected { source, block, places })
    }

    /// Calls `visit` for each block that has a match, in no order.
    pub fn for_each(
        &mut self,
        mut visit: impl FnMut(usize, Selected<'a>) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        for part in 0..self.parts.len() {
            for block in self.blocks(part) {
                let selected = self.select(part, self.parts[part].source.block_rows(block))?;
                if selected.places.any() {
                    visit(part, selected)?;
                }
            }
        }
        self.counted = true;
        Ok(())
    }

    /// All the matches of each part. The filter is evaluated once, however often this is called.
    pub fn resolve(&mut self) -> Result<Vec<&RowMask>, ReadError> {
        if self.filter.is_some() {
            let mut matches: Vec<_> = self.parts.iter().map(|part| RowMask::none(part.rows.universe())).collect();
            self.for_each(|part, selected| {
                matches[part].union_at(selected.source.block_rows(selected.block).start, &selected.places);
                Ok(())
            })?;
            self.replace(matches);
        }
        Ok(self.parts.iter().map(|part| &*part.rows).collect())
    }

    /// Like [`Selector::resolve`], for a caller that selects nothing more.
    pub fn take_matches(&mut self) -> Result<Vec<RowMask>, ReadError> {
        self.resolve()?;
        Ok(self.parts.drain(..).map(|part| part.rows.into_owned()).collect())
    }

    /// From now on selects just these rows of each part.
    pub fn replace(&mut self, matches: Vec<RowMask>) {
        self.parts.iter_mut().zip(matches).for_each(|(part, rows)| part.rows = Cow::Owned(rows));
        self.filter = None;
    }

    fn zones_allow(&self, part: usize, block: usize) -> bool {
        let (Some(filter), Some(zones)) = (self.filter, &self.parts[part].zones) else { return true };
        filter.condition().may_hold(&|column| zones.zone(block, column))
    }
}

impl Selected<'_> {
    /// The row of the source that is at `place` in the block.
    pub fn row(&self, place: u32) -> u32 {
        self.source.block_rows(self.block).start + place
    }
}
