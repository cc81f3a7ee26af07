//! The bonus for two neighbours in the query that stand near each other in a row.

use lockstep_model::Corrupt;

use super::finder::Finder;
use super::weights::WeighedWord;
use crate::index::Picked;

/// For two words side by side, as a share of the most that the lesser can score.
const NEARNESS: f32 = 0.3;
/// In positions.
const FURTHEST: u32 = 8;
/// Words in the wrong order count as one further apart, and each word between them as this many.
const REVERSAL: u32 = 4;

/// Where a form stands in a row.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub row: u32,
    pub start: u32,
    pub end: u32,
    pub ceiling: f32,
}

/// No bonus for these two words exceeds this.
pub(super) fn bound(words: [&WeighedWord; 2]) -> f32 {
    NEARNESS * words[0].ceiling().min(words[1].ceiling())
}

/// Calls `offer` with one of `rows` and a bonus, for each two places of `words` in it that are near.
pub(super) fn for_each_bonus(
    finder: &Finder,
    words: [&WeighedWord; 2],
    rows: &Picked,
    mut offer: impl FnMut(u32, f32),
) -> Result<(), Corrupt> {
    for field in 0..finder.indexes.len() {
        let left = places(finder, words[0], field, rows)?;
        if left.is_empty() {
            continue;
        }
        let right = places(finder, words[1], field, rows)?;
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

/// By row, then by start.
fn places(finder: &Finder, word: &WeighedWord, field: usize, rows: &Picked) -> Result<Vec<Place>, Corrupt> {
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
        (_, Some(gap)) => gap.saturating_mul(REVERSAL).saturating_add(2),
        _ => return 0.0,
    };
    if distance > FURTHEST { 0.0 } else { NEARNESS * a.ceiling.min(b.ceiling) * (2.0 / (distance + 1) as f32) }
}
