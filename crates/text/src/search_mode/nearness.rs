//! The bonus for two neighbours in the query that stand near each other in a row.

use lockstep_model::{Corrupt, RowMask};

use super::finder::Finder;
use super::weights::WeighedWord;

/// For two words side by side, as a share of the most that the lesser can score.
const NEARNESS: f32 = 0.2;
/// In positions. Words in the wrong order count as one further apart.
const FURTHEST: u32 = 6;

/// Where a form stands in a row.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub row: u32,
    pub start: u32,
    pub end: u32,
    pub ceiling: f32,
}

/// Two words that follow each other in the query.
pub(super) struct Neighbours<'a> {
    pub words: [&'a WeighedWord; 2],
    /// By field, the rows that hold both.
    pub together: Vec<RowMask>,
}

impl Neighbours<'_> {
    /// No bonus in `field` exceeds this.
    pub fn bound(&self, field: usize) -> f32 {
        let ceiling = |word: &WeighedWord| word.forms_in(field).map(|(_, scorer)| scorer.ceiling).fold(0.0, f32::max);
        NEARNESS * ceiling(self.words[0]).min(ceiling(self.words[1]))
    }

    /// Calls `offer` with one of `rows` and a bonus, for each two places in it that are near.
    pub fn for_each_bonus(
        &self,
        finder: &Finder,
        rows: &RowMask,
        mut offer: impl FnMut(u32, f32),
    ) -> Result<(), Corrupt> {
        for (field, together) in self.together.iter().enumerate() {
            let mut both = together.clone();
            both.intersect(rows);
            if !both.any() {
                continue;
            }
            let left = places(finder, self.words[0], field, &both)?;
            let right = places(finder, self.words[1], field, &both)?;
            let mut from = 0;
            let widest = right.iter().map(|place| place.end - place.start).max().unwrap_or(0);
            for a in &left {
                let earliest = (a.row, a.start.saturating_sub(FURTHEST + widest));
                from += right[from..].iter().take_while(|b| (b.row, b.start) < earliest).count();
                let is_in_reach = |b: &&Place| b.row == a.row && b.start < a.end.saturating_add(FURTHEST);
                right[from..].iter().take_while(is_in_reach).for_each(|b| offer(a.row, bonus(a, b)));
            }
        }
        Ok(())
    }
}

/// By row, then by start.
fn places(finder: &Finder, word: &WeighedWord, field: usize, rows: &RowMask) -> Result<Vec<Place>, Corrupt> {
    let mut places = Vec::new();
    for (form, scorer) in word.forms_in(field) {
        let place = |(row, start): (u32, u32)| Place {
            row,
            start,
            end: start.saturating_add(form.width),
            ceiling: scorer.ceiling,
        };
        places.extend(finder.starts(form, rows)?.into_iter().map(place));
    }
    places.sort_by_key(|place| (place.row, place.start));
    Ok(places)
}

/// For two places in one row, of which `a` has the word that comes first in the query.
pub(super) fn bonus(a: &Place, b: &Place) -> f32 {
    let distance = match (b.start.checked_sub(a.end), a.start.checked_sub(b.end)) {
        (Some(gap), _) => gap.saturating_add(1),
        (_, Some(gap)) => gap.saturating_add(2),
        _ => return 0.0,
    };
    if distance > FURTHEST { 0.0 } else { NEARNESS * a.ceiling.min(b.ceiling) / distance as f32 }
}
