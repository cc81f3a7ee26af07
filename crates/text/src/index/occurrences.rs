//! Reads where a term occurs, in the rows of a mask, without first making one list of its tokens.

use lockstep_model::{Corrupt, RowMask};

use super::{END, Holders};

impl Holders<'_> {
    /// Calls `visit` with a row and a frequency, for each token of the term that the row holds or only for the most frequent.
    pub(crate) fn for_each_in(&self, mask: &RowMask, mut visit: impl FnMut(u32, u32)) -> Result<(), Corrupt> {
        for lane in self.lanes() {
            let mut lane = lane?;
            lane.read(&(0..END), |row, frequency| {
                if mask.contains(row) {
                    visit(row, frequency);
                }
            });
            lane.check()?;
        }
        Ok(())
    }

    /// Each row and position, in ascending order.
    pub(crate) fn occurrences_in(&self, mask: &RowMask) -> Result<Vec<(u32, u32)>, Corrupt> {
        if let Some(broad) = &self.broad {
            return Ok(broad.occurrences_in(mask));
        }
        let (mut occurrences, mut rows, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        for entry in &self.entries {
            let mut cursor = self.index.cursor(entry, true)?;
            while cursor.block_end() != END {
                rows.extend(cursor.block_rows().iter().filter(|&&row| mask.contains(row)));
                for row in rows.drain(..) {
                    if cursor.seek(row) == row {
                        cursor.positions(&mut positions);
                        occurrences.extend(positions.drain(..).map(|position| (row, position)));
                    }
                }
                let passed = cursor.block_end();
                cursor.next_block();
                if cursor.block_end() != END {
                    cursor.skip_to(mask.first_in(passed.saturating_add(1)..mask.universe() as u32).unwrap_or(END));
                }
            }
            cursor.check()?;
        }
        occurrences.sort_unstable();
        Ok(occurrences)
    }
}
