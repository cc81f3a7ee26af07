//! Tells from positions whether a phrase occurs in a row. That is the dearest step of a search, so it comes last.

use std::ops::Range;

use lockstep_model::Corrupt;

use super::Best;
use crate::index::{Cursor, List};

pub(super) struct Phrase<'a> {
    /// Rarest first, each with its offset in the phrase.
    words: Vec<(Cursor<'a>, u32)>,
    starts: Vec<u32>,
}

impl<'a> Phrase<'a> {
    pub fn new(mut words: Vec<(&'a List<'a>, u32)>) -> Self {
        words.sort_by_key(|(list, _)| list.rows);
        Self { words: words.into_iter().map(|(list, offset)| (list.cursor(), offset)).collect(), starts: Vec::new() }
    }

    /// The row must hold every word, and rows must not go back.
    pub fn occurs_in(&mut self, row: u32) -> bool {
        self.starts.clear();
        for (number, (cursor, offset)) in self.words.iter_mut().enumerate() {
            let mut implied = cursor.positions_in(row).filter_map(|position| position.checked_sub(*offset));
            if number == 0 {
                self.starts.extend(implied);
            } else {
                let mut next = implied.next();
                self.starts.retain(|&start| {
                    while next.is_some_and(|other| other < start) {
                        next = implied.next();
                    }
                    next == Some(start)
                });
            }
            if self.starts.is_empty() {
                return false;
            }
        }
        true
    }

    pub fn check(&self) -> Result<(), Corrupt> {
        self.words.iter().try_for_each(|(cursor, _)| cursor.check())
    }
}

/// The phrases of a query that are ranked as if they occurred wherever all their words do, until a row could win.
#[derive(Default)]
pub(crate) struct Unconfirmed<'a>(Vec<Claim<'a>>);

struct Claim<'a> {
    phrase: Phrase<'a>,
    addends: Range<usize>,
    is_required: bool,
}

impl<'a> Unconfirmed<'a> {
    pub(super) fn push(&mut self, phrase: Phrase<'a>, addends: Range<usize>, is_required: bool) {
        self.0.push(Claim { phrase, addends, is_required });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Offers a row with its exact score, if it matches. `parts` has what each addend gives it. Rows must ascend.
    #[inline]
    pub(super) fn offer(&mut self, row: u32, parts: &mut [Option<f32>], best: &mut Best) {
        let sum = |parts: &[Option<f32>]| parts.iter().flatten().fold(0.0, |sum, part| sum + part);
        let mut score = sum(parts);
        for Claim { phrase, addends, is_required } in &mut self.0 {
            if !best.may_take_later_row(score) {
                return;
            }
            if parts[addends.start].is_some() && !phrase.occurs_in(row) {
                parts[addends.clone()].fill(None);
                if *is_required || parts.iter().all(Option::is_none) {
                    return;
                }
                score = sum(parts);
            }
        }
        best.offer(row, score);
    }

    pub(super) fn check(&self) -> Result<(), Corrupt> {
        self.0.iter().try_for_each(|claim| claim.phrase.check())
    }
}
