//! Finds where the forms of a query stand in the rows of one source.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;
use lockstep_model::{Corrupt, RowMask};
use smallvec::SmallVec;

use super::Form;
use super::weights::WeighedWord;
use crate::index::{Lane, Picked};
use crate::{Holders, Term, TextIndex};

/// Each row and position at which a form begins, in ascending order.
type Starts = Vec<(u32, u32)>;

pub(super) struct Finder<'a> {
    /// One for each field.
    pub indexes: Vec<&'a TextIndex>,
    /// The rows that may match. Any others that a method is given lie among them.
    pub allowed: &'a RowMask,
    /// By field, then by term.
    terms: &'a [Vec<Cow<'a, Term>>],
    /// Likewise. Each is looked up only once.
    holders: Vec<Vec<OnceCell<Holders<'a>>>>,
    /// The phrases that have been looked for in all allowed rows, by the address of their form. Forms
    /// belong to the query's weights, which outlive this.
    phrases: RefCell<HashMap<*const Form, Rc<Starts>>>,
}

impl<'a> Finder<'a> {
    pub fn new(indexes: Vec<&'a TextIndex>, terms: &'a [Vec<Cow<'a, Term>>], allowed: &'a RowMask) -> Self {
        let holders = terms.iter().map(|terms| terms.iter().map(|_| OnceCell::new()).collect()).collect();
        Self { indexes, allowed, terms, holders, phrases: RefCell::default() }
    }

    /// Calls `visit` with lanes that between them have each row that holds `form`, and how often: of those `picked`, or
    /// else of all that are allowed. They may have other rows too.
    pub fn for_each_lane<'s>(
        &'s self,
        form: &Form,
        picked: Option<&Picked>,
        mut visit: impl FnMut(Lane<'s>) -> Result<(), Corrupt>,
    ) -> Result<(), Corrupt> {
        if let [only] = form.slots[..] {
            return self.holders(form.field, only.term)?.lanes()?.try_for_each(|lane| visit(lane?));
        }
        let starts = match picked {
            Some(picked) => Rc::new(self.starts(form, picked)?),
            None => self.all_starts(form)?,
        };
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
        if let [only] = form.slots[..] {
            return self.holders(form.field, only.term)?.for_each_in(rows, |row, _| found.insert(row));
        }
        self.all_starts(form)?.iter().filter(|&&(row, _)| rows.contains(row)).for_each(|&(row, _)| found.insert(row));
        Ok(())
    }

    pub fn starts(&self, form: &Form, picked: &Picked) -> Result<Starts, Corrupt> {
        if let [only] = form.slots[..] {
            return self.holders(form.field, only.term)?.occurrences_among(picked);
        }
        match self.phrases.borrow().get(&std::ptr::from_ref(form)) {
            Some(all) => Ok(all.iter().copied().filter(|&(row, _)| picked.mask().contains(row)).collect()),
            None => self.read_phrase(form, |rarest| rarest.rows_among(picked)),
        }
    }

    /// Of a phrase, in all allowed rows.
    fn all_starts(&self, form: &Form) -> Result<Rc<Starts>, Corrupt> {
        if let Some(known) = self.phrases.borrow().get(&std::ptr::from_ref(form)) {
            return Ok(known.clone());
        }
        let starts = Rc::new(self.read_phrase(form, |rarest| {
            let mut rows = Vec::new();
            rarest.for_each_in(self.allowed, |row, _| rows.push(row)).map(|()| rows)
        })?);
        self.phrases.borrow_mut().insert(form, starts.clone());
        Ok(starts)
    }

    /// The rarest term leaves the fewest rows in which to read the positions of the others. Its own are read last.
    fn read_phrase(
        &self,
        form: &Form,
        rows_of: impl FnOnce(&Holders) -> Result<Vec<u32>, Corrupt>,
    ) -> Result<Starts, Corrupt> {
        let slots = form.slots.iter().map(|slot| Ok((self.holders(form.field, slot.term)?, slot.offset)));
        let mut slots = slots.collect::<Result<SmallVec<[_; 4]>, Corrupt>>()?;
        slots.sort_by_key(|(holders, _)| holders.postings());
        let (mut left, mut starts) = (rows_of(slots[0].0)?, None::<Starts>);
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
