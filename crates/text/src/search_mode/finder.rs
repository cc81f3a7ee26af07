//! Finds where the forms of a query stand in the rows of one source.

use std::borrow::Cow;
use std::cell::OnceCell;

use lockstep_model::{Corrupt, RowMask};
use smallvec::SmallVec;

use super::Form;
use super::weights::WeighedWord;
use crate::index::{Lane, Picked};
use crate::{Holders, Term, TextIndex};

/// Where to look.
#[derive(Clone, Copy)]
pub(super) enum Rows<'a> {
    In(&'a RowMask),
    Among(&'a Picked),
}

pub(super) struct Finder<'a> {
    /// One for each field.
    pub indexes: Vec<&'a TextIndex>,
    /// By field, then by term.
    terms: &'a [Vec<Cow<'a, Term>>],
    /// Likewise. Each is looked up only once.
    holders: Vec<Vec<OnceCell<Holders<'a>>>>,
}

impl<'a> Finder<'a> {
    pub fn new(indexes: Vec<&'a TextIndex>, terms: &'a [Vec<Cow<'a, Term>>]) -> Self {
        let holders = terms.iter().map(|terms| terms.iter().map(|_| OnceCell::new()).collect()).collect();
        Self { indexes, terms, holders }
    }

    /// Calls `visit` with lanes that between them have each of `rows` that holds `form`, and how often. They may have
    /// other rows too.
    pub fn for_each_lane<'s>(
        &'s self,
        form: &Form,
        rows: Rows,
        mut visit: impl FnMut(Lane<'s>) -> Result<(), Corrupt>,
    ) -> Result<(), Corrupt> {
        if let [only] = form.slots[..] {
            return self.holders(form.field, only.term)?.lanes()?.try_for_each(|lane| visit(lane?));
        }
        let starts = self.phrase_starts(form, rows)?;
        let postings = starts.chunk_by(|a, b| a.0 == b.0).map(|of_row| (of_row[0].0, of_row.len() as u32));
        if starts.is_empty() { Ok(()) } else { visit(Lane::Listed(0, postings.collect(), None)) }
    }

    /// How many postings of `word` would be scored. A phrase has few, and counts as none.
    pub fn postings(&self, word: &WeighedWord) -> Result<u64, Corrupt> {
        let single = word.forms.iter().filter(|(form, _)| form.slots.len() == 1);
        single.map(|(form, _)| Ok(self.holders(form.field, form.slots[0].term)?.postings())).sum()
    }

    /// Adds those of `rows` that hold `form` to `found`.
    pub fn add_rows(&self, form: &Form, rows: &RowMask, found: &mut RowMask) -> Result<(), Corrupt> {
        match form.slots[..] {
            [only] => self.holders(form.field, only.term)?.for_each_in(rows, |row, _| found.insert(row)),
            _ => {
                let starts = self.phrase_starts(form, Rows::In(rows))?;
                starts.into_iter().for_each(|(row, _)| found.insert(row));
                Ok(())
            }
        }
    }

    /// Each row and position at which `form` begins, in ascending order.
    pub fn starts(&self, form: &Form, rows: &Picked) -> Result<Vec<(u32, u32)>, Corrupt> {
        match form.slots[..] {
            [only] => self.holders(form.field, only.term)?.occurrences_among(rows),
            _ => self.phrase_starts(form, Rows::Among(rows)),
        }
    }

    /// The rarest term leaves the fewest rows in which to read the positions of the others. Its own are read last.
    fn phrase_starts(&self, form: &Form, rows: Rows) -> Result<Vec<(u32, u32)>, Corrupt> {
        let slots = form.slots.iter().map(|slot| Ok((self.holders(form.field, slot.term)?, slot.offset)));
        let mut slots = slots.collect::<Result<SmallVec<[_; 4]>, Corrupt>>()?;
        slots.sort_by_key(|(holders, _)| holders.postings());
        let (mut left, mut starts) = (Vec::new(), None::<Vec<(u32, u32)>>);
        match rows {
            Rows::In(mask) => slots[0].0.for_each_in(mask, |row, _| left.push(row))?,
            Rows::Among(picked) => left = slots[0].0.rows_among(picked)?,
        }
        slots.rotate_left(1);
        for (holders, offset) in slots {
            if left.is_empty() {
                break;
            }
            let mut implied = holders.occurrences_among(&Picked::from_rows(left))?;
            implied.retain_mut(|(row, position)| {
                position.checked_sub(offset).is_some_and(|start| {
                    *position = start;
                    starts.as_ref().is_none_or(|known| known.binary_search(&(*row, start)).is_ok())
                })
            });
            left = implied.iter().map(|&(row, _)| row).collect();
            starts = Some(implied);
        }
        Ok(starts.unwrap_or_default())
    }

    fn holders(&self, field: usize, term: usize) -> Result<&Holders<'a>, Corrupt> {
        let cell = &self.holders[field][term];
        if let Some(known) = cell.get() {
            return Ok(known);
        }
        let holders = self.indexes[field].holders(&self.terms[field][term])?;
        Ok(cell.get_or_init(|| holders))
    }
}
