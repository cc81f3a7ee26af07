//! Makes one posting list of all the tokens under a prefix, so that ranking treats it as any other term.

use lockstep_model::Corrupt;

use super::dictionary::{Entries, Entry};
use super::occurrences::in_order;
use super::postings::ListWriter;
use super::{END, List, TextIndex};

impl TextIndex {
    /// Stops at `most` entries.
    pub(super) fn expand(&self, start: &str, stem: Option<&str>, most: usize) -> Result<Entries, Corrupt> {
        let mut entries = Entries::new();
        if let Some(stem) = stem {
            entries.extend(self.dictionary.get(stem.as_bytes())?);
        }
        let mut terms = self.dictionary.seek(start.as_bytes())?;
        while entries.len() < most
            && let Some((_, entry)) = terms.current().filter(|(term, _)| term.starts_with(start.as_bytes()))
        {
            entries.push(entry.clone());
            terms.advance()?;
        }
        Ok(entries)
    }

    /// A row's frequency is the sum of its frequencies in `entries`.
    pub(super) fn union(&self, entries: &[Entry], with_positions: bool) -> Result<List<'_>, Corrupt> {
        let mut list = ListWriter::default();
        if with_positions {
            list.push_occurrences(&self.occurrences(entries)?);
        } else {
            let frequencies = (0..).zip(self.frequencies(entries)?);
            frequencies
                .filter(|&(_, frequency)| frequency > 0)
                .for_each(|(row, frequency)| list.push(row, frequency, &[]));
        }
        let mut postings = Vec::new();
        list.encode(self.lengths()?, &mut postings);
        Ok(List {
            origin: &self.lists,
            rows: list.len() as u32,
            postings: postings.into(),
            positions: list.positions.into(),
        })
    }

    fn frequencies(&self, entries: &[Entry]) -> Result<Vec<u32>, Corrupt> {
        let mut frequencies = vec![0u32; self.rows() as usize];
        for entry in entries {
            let mut cursor = self.cursor(entry, false)?;
            while cursor.block_end() != END {
                let (rows, repeats) = cursor.block_postings(0, END);
                for (&row, &repeats) in rows.iter().zip(repeats) {
                    if let Some(frequency) = frequencies.get_mut(row as usize) {
                        *frequency = frequency.saturating_add(repeats).saturating_add(1);
                    }
                }
                cursor.next_block();
            }
            cursor.check()?;
        }
        Ok(frequencies)
    }

    /// Each row and position, in ascending order.
    pub(super) fn occurrences(&self, entries: &[Entry]) -> Result<Vec<(u32, u32)>, Corrupt> {
        let mut occurrences = Vec::new();
        for entry in entries {
            let mut cursor = self.cursor(entry, true)?;
            cursor.for_each_with_positions(|row, _, encoded| {
                occurrences.extend(
                    super::varint::running_sums(encoded).filter(|_| row != END).map(|position| (row, position)),
                );
            });
            cursor.check()?;
        }
        occurrences.sort_unstable_by_key(|&(row, position)| in_order(row, position));
        Ok(occurrences)
    }
}
