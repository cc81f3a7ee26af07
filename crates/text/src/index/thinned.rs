//! A copy of one posting list without the rows that a search would only mask out.

use std::borrow::Cow;

use lockstep_model::{Corrupt, RowMask};

use super::postings::ListWriter;
use super::{END, Lengths, List};

/// It has no positions, so it serves for ranking and not for finding phrases.
pub struct Thinned {
    rows: u32,
    postings: Vec<u8>,
}

impl Thinned {
    pub(crate) fn of(list: &List<'_>, lengths: Lengths<'_>, kept: &RowMask) -> Result<Self, Corrupt> {
        let (mut cursor, mut writer) = (list.cursor(), ListWriter::default());
        // Damage that passed its checksum could bring rows out of order, which cannot be encoded.
        let mut next = 0;
        while cursor.block_end() != END {
            let (rows, repeats) = cursor.block_postings(0, END);
            for (&row, &repeats) in rows.iter().zip(repeats) {
                if row >= next && kept.contains(row) {
                    writer.push(row, repeats.wrapping_add(1), &[]);
                    next = row + 1;
                }
            }
            cursor.next_block();
        }
        cursor.check()?;
        let mut postings = Vec::new();
        writer.encode(lengths, &mut postings);
        postings.shrink_to_fit();
        Ok(Self { rows: writer.len() as u32, postings })
    }

    pub fn bytes(&self) -> usize {
        self.postings.len()
    }

    pub(crate) fn replace<'a>(&'a self, list: &mut List<'a>) {
        let (postings, positions) = (Cow::Borrowed(&self.postings[..]), Cow::default());
        *list = List { origin: list.origin, rows: self.rows, postings, positions };
    }
}
