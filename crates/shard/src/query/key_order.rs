//! The matching rows in key order: a lazy merge of the sorted sources.
//!
//! Each source waits in a heap under the key of its next *candidate*, which costs no block to know. Only
//! when that is the least key are a few of its rows put to the filter. So a short page reads little more than
//! it returns, and starting after a cursor is one binary search in each source.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use lockstep_model::Key;

use super::selector::Selector;
use crate::{ReadError, RowAddress};

/// The rows that a source first puts to the filter. Each later window is twice as long, up to a block.
const FIRST_WINDOW: u32 = 32;

pub struct KeyOrder<'a, 's> {
    selector: &'s mut Selector<'a>,
    cursors: Vec<Cursor>,
    /// Each unfinished part, under a key that none of its remaining matches is below.
    heap: BinaryHeap<Reverse<(&'a [u8], u32)>>,
}

struct Cursor {
    /// Matches that are yet to be returned, last first.
    matches: Vec<u32>,
    /// The next candidate that has not been put to the filter.
    candidate: Option<u32>,
    window: u32,
}

impl Cursor {
    fn head(&self) -> Option<u32> {
        self.matches.last().copied().or(self.candidate)
    }

    fn refill(&mut self, selector: &mut Selector<'_>, part: usize) -> Result<(), ReadError> {
        let Some(start) = self.candidate else { return Ok(()) };
        let source = selector.reader.parts()[part].source();
        let end = source.block_rows(source.locate(start).0).end.min(start.saturating_add(self.window));
        let selected = selector.select(part, start..end)?;
        self.matches.extend(selected.places.rows().map(|place| selected.row(place)));
        self.matches.reverse();
        self.candidate = selector.next_candidate(part, end);
        self.window = self.window.saturating_mul(2);
        Ok(())
    }
}

impl<'a, 's> KeyOrder<'a, 's> {
    pub fn new(selector: &'s mut Selector<'a>, after: Option<&Key>) -> Result<Self, ReadError> {
        let (mut cursors, mut heap) = (Vec::new(), BinaryHeap::new());
        for (number, part) in selector.reader.parts().iter().enumerate() {
            let start = after.map_or(Ok(0), |after| part.source().partition_point(|key| key <= &after.0[..]))?;
            let candidate = selector.next_candidate(number, start);
            if let Some(row) = candidate {
                heap.push(Reverse((part.source().key(row)?, number as u32)));
            }
            cursors.push(Cursor { matches: Vec::new(), candidate, window: FIRST_WINDOW });
        }
        Ok(Self { selector, cursors, heap })
    }

    /// The next match and its key.
    pub fn next(&mut self) -> Result<Option<(RowAddress, &'a [u8])>, ReadError> {
        let reader = self.selector.reader;
        while let Some(mut least) = self.heap.peek_mut() {
            let Reverse((key, part)) = *least;
            let cursor = &mut self.cursors[part as usize];
            let matched = cursor.matches.pop();
            if matched.is_none() {
                cursor.refill(self.selector, part as usize)?;
            }
            match cursor.head() {
                Some(row) => *least = Reverse((reader.key(RowAddress { part, row })?, part)),
                None => drop(PeekMut::pop(least)),
            }
            if let Some(row) = matched {
                return Ok(Some((RowAddress { part, row }, key)));
            }
        }
        Ok(None)
    }
}
