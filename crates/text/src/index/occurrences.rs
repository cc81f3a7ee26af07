//! Reads where a term occurs, in some rows, without first making one list of its tokens.

use lockstep_model::{Corrupt, RowMask};

use super::cursor::malformed;
use super::lanes::{POSTINGS_PER_PROBE, Stored, from_row};
use super::{END, Entry, Holders, Picked, varint};

/// Sorts as the pair does, in one comparison.
#[inline]
pub(super) fn in_order(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}

impl Holders<'_> {
    /// Calls `visit` with a row and a frequency, for each token of the term that the row holds or only for the most frequent.
    pub(crate) fn for_each_in(&self, mask: &RowMask, mut visit: impl FnMut(u32, u32)) -> Result<(), Corrupt> {
        // Counting the mask costs no more than reading such lists would.
        let postings = self.postings() as usize;
        let is_thin = postings > mask.words().len() && mask.count() * POSTINGS_PER_PROBE < postings;
        let few = if is_thin { Vec::from_iter(mask.rows()) } else { Vec::new() };
        for lane in self.lanes()? {
            let mut lane = lane?;
            if is_thin && few.len() * POSTINGS_PER_PROBE < lane.postings() {
                lane.probe(&few, &mut visit);
            } else {
                lane.read(&(0..END), |row, frequency| {
                    if mask.contains(row) {
                        visit(row, frequency);
                    }
                });
            }
            lane.check()?;
        }
        Ok(())
    }

    /// A row may be listed once for each of its tokens. If the lists are long, the cost follows `picked`.
    pub(crate) fn rows_among(&self, picked: &Picked) -> Result<Vec<u32>, Corrupt> {
        let mut postings = Vec::new();
        for lane in self.lanes()? {
            let mut lane = lane?;
            lane.read_among(picked, picked.rows(), &mut postings);
            lane.check()?;
        }
        Ok(postings.into_iter().map(|(row, _)| row).collect())
    }

    /// Each row and position, in ascending order.
    pub(crate) fn occurrences_among(&self, picked: &Picked) -> Result<Vec<(u32, u32)>, Corrupt> {
        if let Some(broad) = &self.broad {
            return Ok(broad.occurrences_among(picked.rows()));
        }
        let mut occurrences = Vec::new();
        for list in self.lists()? {
            match list {
                Stored::Short(entry, postings) => self.add_short(entry, postings, picked.mask(), &mut occurrences)?,
                Stored::Long(entry) => self.add_long(entry, picked.rows(), &mut occurrences)?,
            }
        }
        if self.entries.len() > 1 {
            occurrences.sort_unstable_by_key(|&(row, position)| in_order(row, position));
        }
        Ok(occurrences)
    }

    /// Positions are touched only once a row is wanted.
    fn add_short(
        &self,
        entry: &Entry,
        postings: &[(u32, u32)],
        mask: &RowMask,
        occurrences: &mut Vec<(u32, u32)>,
    ) -> Result<(), Corrupt> {
        let (mut unread, mut passed) = (None, 0);
        for &(row, frequency) in postings {
            if !mask.contains(row) {
                passed += u64::from(frequency);
                continue;
            }
            let unread = match &mut unread {
                Some(unread) => unread,
                None => unread.insert(self.index.lists.read(entry.positions.clone())?),
            };
            let own = varint::take_raw(unread, std::mem::take(&mut passed))
                .and_then(|_| varint::take_raw(unread, frequency.into()));
            let positions = varint::running_sums(own.ok_or_else(|| malformed(&self.index.lists))?);
            occurrences.extend(positions.map(|position| (row, position)));
        }
        Ok(())
    }

    fn add_long(&self, entry: &Entry, mut rows: &[u32], occurrences: &mut Vec<(u32, u32)>) -> Result<(), Corrupt> {
        let mut cursor = self.index.cursor(entry, true)?;
        while let Some(&row) = rows.split_off_first() {
            let found = cursor.seek(row);
            if found == row {
                occurrences.extend(cursor.positions_in(row).map(|position| (row, position)));
            }
            rows = from_row(rows, found, |&row| row);
        }
        cursor.check()
    }
}
