//! Finds the rows that match, without scoring them.

use std::borrow::Cow;

use lockstep_model::{Corrupt, RowMask};

use super::{Searcher, next_in};
use crate::index::{Cursor, END, List};
use crate::query::Clause;

impl Searcher<'_> {
    /// Every row that matches.
    pub fn matches(&self) -> Result<RowMask, Corrupt> {
        if self.query.required.is_empty() {
            self.matching_any(0..self.query.clauses.len())
        } else {
            Ok(self.allowed.clone().into_owned())
        }
    }

    /// Narrows `allowed` by each required group, rarest first so that the others can skip, and finds the phrases.
    pub(super) fn settle_masks(&mut self) -> Result<(), Corrupt> {
        let query = self.query;
        let mut groups: Vec<_> = query.required.iter().collect();
        groups.sort_by_cached_key(|group| {
            group.iter().map(|&clause| self.most_rows(&query.clauses[clause])).sum::<u64>()
        });
        for group in groups {
            self.find_phrases(group.iter().copied())?;
            self.allowed = Cow::Owned(self.matching_any(group.iter().copied())?);
        }
        self.find_phrases(0..query.clauses.len())
    }

    fn most_rows(&self, clause: &Clause) -> u64 {
        let rows =
            clause.slots.iter().map(|slot| self.lists[clause.field][slot.term].as_ref().map_or(0, |list| list.rows));
        rows.min().unwrap_or(0).into()
    }

    fn matching_any(&self, clauses: impl Iterator<Item = usize>) -> Result<RowMask, Corrupt> {
        let mut found = RowMask::none(self.allowed.universe());
        for number in clauses {
            let clause = &self.query.clauses[number];
            if let Some(phrase) = &self.phrases[number] {
                found.union(phrase);
            } else if let Some(list) = &self.lists[clause.field][clause.slots[0].term] {
                add_rows(list, &self.allowed, &mut found)?;
            }
        }
        found.intersect(&self.allowed);
        Ok(found)
    }

    fn find_phrases(&mut self, clauses: impl Iterator<Item = usize>) -> Result<(), Corrupt> {
        for number in clauses {
            let clause = &self.query.clauses[number];
            if clause.slots.len() > 1 && self.phrases[number].is_none() {
                self.phrases[number] = Some(self.find_phrase(clause)?);
            }
        }
        Ok(())
    }

    fn find_phrase(&self, phrase: &Clause) -> Result<RowMask, Corrupt> {
        let mut found = RowMask::none(self.allowed.universe());
        let lists = phrase.slots.iter().map(|slot| Some((self.lists[phrase.field][slot.term].as_ref()?, slot.offset)));
        let Some(mut lists) = lists.collect::<Option<Vec<_>>>() else { return Ok(found) };
        lists.sort_by_key(|(list, _)| list.rows);
        let mut words: Vec<_> = lists.into_iter().map(|(list, offset)| (list.cursor(), offset)).collect();

        let mut scratch = Default::default();
        let mut row = next_in(&self.allowed, 0);
        while row != END {
            let ahead = words.iter_mut().map(|(cursor, _)| cursor.seek(row)).find(|&next| next != row);
            if ahead.is_none() && line_up(&mut words, &mut scratch) {
                found.insert(row);
            }
            row = next_in(&self.allowed, ahead.unwrap_or(row).max(row + 1));
        }
        words.iter().try_for_each(|(cursor, _)| cursor.check())?;
        Ok(found)
    }
}

/// Adds the rows of every block of `list` that may hold one of `wanted`.
fn add_rows(list: &List, wanted: &RowMask, found: &mut RowMask) -> Result<(), Corrupt> {
    let mut cursor = list.cursor();
    let mut row = next_in(wanted, 0);
    while row != END {
        cursor.skip_to(row);
        cursor.block_rows().iter().for_each(|&row| found.insert(row));
        row = next_in(wanted, cursor.block_end().saturating_add(1));
    }
    cursor.check()
}

/// Whether, in the row that all the cursors stand on, the words occur at their offsets from some start.
fn line_up(words: &mut [(Cursor, u32)], (starts, positions): &mut (Vec<u32>, Vec<u32>)) -> bool {
    starts.clear();
    for (number, (cursor, offset)) in words.iter_mut().enumerate() {
        positions.clear();
        cursor.positions(positions);
        let mut implied = positions.iter().filter_map(|position| position.checked_sub(*offset)).peekable();
        if number == 0 {
            starts.extend(implied);
        } else {
            starts.retain(|start| {
                while implied.next_if(|other| other < start).is_some() {}
                implied.peek() == Some(start)
            });
        }
        if starts.is_empty() {
            return false;
        }
    }
    true
}
