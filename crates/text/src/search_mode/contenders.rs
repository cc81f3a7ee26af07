//! Narrows a top-k to the rows that could reach its threshold, by a test of each posting that is far cheaper than a score.
//!
//! Words are taken from the commonest on. A row is judged by the last word that it holds, as if it held all those before
//! it at the best that did not make it a contender. So common words put no row forward once rarer ones fill the page.
//!
//! Invariant: every row that scores at least the threshold, without equalling the query, is among the contenders.

use std::cmp::Reverse;

use lockstep_model::{Corrupt, RowMask};

use super::drafts::{LEAST_SCALE, OTHER_FIELDS, longest_fillable};
use super::finder::Finder;
use super::nearness;
use super::weights::WeighedWord;
use crate::index::{END, Lane, Lengths};

/// How many rows are scored to find a first threshold, and in what steps they are looked for.
const SAMPLE_ROWS: usize = if cfg!(test) { 16 } else { 64 };
const SAMPLE_STEP: u32 = if cfg!(test) { 32 } else { 1024 };
/// Wider than the rounding of any query's sums.
const MARGIN: f64 = 1e-3;

/// Some rows that are likely to score well: those that hold the weightiest forms, and of a broad prefix the shortest.
pub(super) fn sample(finder: &Finder, wanted: &[&WeighedWord], k: usize) -> Result<RowMask, Corrupt> {
    let mut forms =
        Vec::from_iter(wanted.iter().flat_map(|word| &word.forms).filter(|(form, _)| form.slots.len() == 1));
    forms.sort_by(|a, b| b.1.ceiling.total_cmp(&a.1.ceiling));
    let (mut rows, mut left) = (RowMask::none(finder.allowed.universe()), SAMPLE_ROWS.max(k.saturating_mul(2)));
    for (form, _) in forms {
        finder.for_each_lane(form, None, |mut lane| {
            let mut take = |row| {
                if left > 0 && finder.allowed.contains(row) && !rows.contains(row) {
                    rows.insert(row);
                    left -= 1;
                }
                left > 0
            };
            if let Some(postings) = lane.weightiest_first() {
                postings.iter().take_while(|&&(row, _)| take(row)).for_each(drop);
                return Ok(());
            }
            let (mut start, mut wants_more) = (lane.next_row(), true);
            while start != END && wants_more {
                lane.read(&(start..start.saturating_add(SAMPLE_STEP)), |row, _| wants_more = take(row));
                start = lane.next_row().max(start.saturating_add(SAMPLE_STEP));
            }
            Ok(())
        })?;
        if left == 0 {
            break;
        }
    }
    Ok(rows)
}

pub(super) fn contenders(finder: &Finder, wanted: &[&WeighedWord], threshold: f32) -> Result<RowMask, Corrupt> {
    let spread = 1.0 + f64::from(OTHER_FIELDS) * (finder.indexes.len().saturating_sub(1)) as f64;
    let idf = wanted.iter().map(|word| f64::from(word.idf)).sum::<f64>().max(f64::MIN_POSITIVE);
    let postings = wanted.iter().map(|word| finder.postings(word)).collect::<Result<Vec<_>, _>>()?;
    let mut order = Vec::from_iter(0..wanted.len());
    order.sort_by_key(|&number| Reverse(postings[number]));
    let (mut is_counted, mut rest, mut scale) = (vec![false; wanted.len()], 0.0, f64::from(LEAST_SCALE));
    let mut rows = RowMask::none(finder.allowed.universe());
    for (place, &number) in order.iter().enumerate() {
        let word = wanted[number];
        let neighbours =
            [number.wrapping_sub(1), number + 1].into_iter().filter(|&it| is_counted.get(it) == Some(&true));
        rest += neighbours.map(|other| f64::from(nearness::bound([wanted[other], word]))).sum::<f64>();
        scale += f64::from((1.0 - LEAST_SCALE) * word.idf) / idf;
        let needed = (f64::from(threshold) * (1.0 - MARGIN) / scale - rest) / spread - f64::from(f32::MIN_POSITIVE);
        // A row that fills a field holds every word, and gains more than is counted here.
        let fillable = (place + 1 == order.len()).then(|| longest_fillable(wanted));
        for (form, scorer) in &word.forms {
            if f64::from(scorer.ceiling) < needed && fillable.is_none() {
                continue;
            }
            let lengths = finder.indexes[form.field].lengths()?;
            let reaches = |frequency: u32, length: u32| {
                Some(length) <= fillable || f64::from(scorer.score(frequency as f32, length as f32)) >= needed
            };
            // Most postings have a frequency of one, and are settled by their length.
            let too_long = least_without(|length| reaches(1, length));
            finder.for_each_lane(form, None, |mut lane| {
                put_forward(&mut lane, lengths, too_long, reaches, &mut rows);
                lane.check()
            })?;
        }
        (is_counted[number], rest) = (true, rest + f64::from(word.ceiling()).min(needed.max(0.0)) * spread);
    }
    rows.intersect(finder.allowed);
    Ok(rows)
}

/// Apart from its caller, the loop keeps its values in registers.
#[inline(never)]
fn put_forward(
    lane: &mut Lane,
    lengths: Lengths,
    too_long: u32,
    reaches: impl Fn(u32, u32) -> bool,
    rows: &mut RowMask,
) {
    let mut judge = |row, frequency| {
        let length = lengths.get(row);
        let passes = length < too_long || frequency > 1 && reaches(frequency, length);
        if passes {
            rows.insert(row);
        }
        passes
    };
    let Some(postings) = lane.weightiest_first() else {
        return lane.read(&(0..END), |row, frequency| _ = judge(row, frequency));
    };
    for &(row, frequency) in postings {
        if !judge(row, frequency) && frequency == 1 {
            break;
        }
    }
}

/// The least length of which `holds` is false, given that it is false of all longer ones.
fn least_without(holds: impl Fn(u32) -> bool) -> u32 {
    if holds(u32::MAX) {
        return u32::MAX;
    }
    let bits = (0..32).find(|bit| !holds((1 << bit) - 1)).unwrap_or(32);
    (0..bits).rev().fold(0, |known, bit| known | u32::from(holds((known | 1 << bit) - 1)) << bit)
}
