//! Finds where the forms of a query stand in the rows of one source.

use std::borrow::Cow;
use std::cell::OnceCell;

use lockstep_model::{Corrupt, RowMask};

use super::Form;
use super::weights::WeighedWord;
use crate::index::Lane;
use crate::{Holders, Term, TextIndex};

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

    /// Between them they have each of `rows` that holds `form`, and how often. They may have other rows too.
    pub fn lanes(&self, form: &Form, rows: &RowMask) -> Result<Vec<Lane<'_>>, Corrupt> {
        if let [only] = form.slots[..] {
            return self.holders(form.field, only.term)?.lanes().collect();
        }
        let starts = self.starts(form, rows)?;
        let postings = starts.chunk_by(|a, b| a.0 == b.0).map(|of_row| (of_row[0].0, of_row.len() as u32));
        Ok(Vec::from_iter((!starts.is_empty()).then(|| Lane::Listed(0, postings.collect()))))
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
            _ => self.starts(form, rows).map(|starts| starts.into_iter().for_each(|(row, _)| found.insert(row))),
        }
    }

    /// Each row and position at which `form` begins, in ascending order.
    pub fn starts(&self, form: &Form, rows: &RowMask) -> Result<Vec<(u32, u32)>, Corrupt> {
        let slots = form.slots.iter().map(|slot| Ok((self.holders(form.field, slot.term)?, slot.offset)));
        let mut slots = slots.collect::<Result<Vec<_>, Corrupt>>()?;
        // The rarest term leaves the fewest rows in which to read the positions of the others.
        slots.sort_by_cached_key(|(holders, _)| holders.postings());
        let mut starts: Option<Vec<(u32, u32)>> = None;
        for (holders, offset) in slots {
            let occurrences = match &starts {
                None => holders.occurrences_in(rows)?,
                Some(starts) if starts.is_empty() => break,
                Some(starts) => {
                    holders.occurrences_in(&RowMask::from_rows(rows.universe(), starts.iter().map(|at| at.0)))?
                }
            };
            let implied =
                occurrences.into_iter().filter_map(|(row, position)| Some((row, position.checked_sub(offset)?)));
            starts = Some(
                implied.filter(|at| starts.as_ref().is_none_or(|known| known.binary_search(at).is_ok())).collect(),
            );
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
