//! Merges indexes under a renumbering of their rows, with no text analysed again.
//!
//! Invariant: the output has the same bytes as an index built from the surviving rows.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lockstep_env::give_way_at;
use lockstep_model::Corrupt;

use super::TextIndex;
use super::dictionary::{Terms, head};
use super::postings::{Lengths, ListWriter};
use super::writer::IndexWriter;

/// The new number of a row that the output leaves out.
pub const DROPPED: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct MergeInput<'a> {
    pub index: &'a TextIndex,
    /// The output row for each row of `index`, or [`DROPPED`]. No two rows of a merge may share one.
    pub new_rows: &'a [u32],
}

/// The bytes of an index of `rows` rows.
pub fn merge(inputs: &[MergeInput], rows: u32) -> Result<Vec<u8>, Corrupt> {
    let lengths = merge_lengths(inputs, rows)?;
    // Growing would copy it all without giving way, and room that is never touched takes no memory.
    let input_bytes: usize = inputs.iter().map(|input| input.index.bytes).sum();
    let mut writer = IndexWriter::new(Lengths(&lengths), input_bytes + input_bytes / 8);
    let mut walks = inputs.iter().map(|input| input.index.dictionary.seek(b"")).collect::<Result<Vec<_>, _>>()?;
    let mut queue: BinaryHeap<_> =
        (0..).zip(&walks).filter_map(|(input, walk)| queued(walk, input, Vec::new())).collect();

    let (mut list, mut postings) = (ListWriter::default(), Gathered::new(rows));
    while let Some(Reverse((_, term, number))) = queue.pop() {
        let (MergeInput { index, new_rows }, walk) = (inputs[number], &mut walks[number]);
        if let Some((_, entry)) = walk.current() {
            let mut cursor = index.cursor(entry, true)?;
            cursor.for_each_with_positions(|row, frequency, positions| {
                if let Some(&new_row) = new_rows.get(row as usize).filter(|&&new_row| new_row < rows) {
                    postings.unordered.push((new_row, frequency, positions));
                    give_way_at(postings.unordered.len());
                }
            });
            cursor.check()?;
        }
        if queue.peek().is_none_or(|Reverse((_, next, _))| *next != term) {
            postings.drain_into(&mut list);
            writer.push(&term, &mut list);
        }
        walk.advance()?;
        queue.extend(queued(walk, number, term));
    }
    Ok(writer.finish())
}

/// One term's postings from all the inputs, and the means to put them in row order.
struct Gathered<'a> {
    /// Each a new row, a frequency and encoded positions.
    unordered: Vec<(u32, u32, &'a [u8])>,
    /// By new row, its place in `unordered`.
    places: Vec<u32>,
    /// A bit for each new row, and a bit for each word of those that is not zero. All clear between terms.
    present: Vec<u64>,
    summary: Vec<u64>,
}

impl Gathered<'_> {
    fn new(rows: u32) -> Self {
        let rows = rows as usize;
        let (present, summary) = (vec![0; rows.div_ceil(64)], vec![0; rows.div_ceil(64 * 64)]);
        Self { unordered: Vec::new(), places: vec![0; rows], present, summary }
    }

    /// Orders by setting and scanning bits, which takes no comparison; only a very short list is sorted.
    fn drain_into(&mut self, list: &mut ListWriter) {
        if self.unordered.len() <= 2 + self.summary.len() / 16 {
            self.unordered.sort_unstable_by_key(|&(row, ..)| row);
            self.unordered.dedup_by_key(|&mut (row, ..)| row);
            self.unordered.drain(..).for_each(|(row, frequency, positions)| list.push(row, frequency, positions));
            return;
        }
        for (place, &(row, ..)) in (0..).zip(&self.unordered) {
            let row = row as usize;
            self.places[row] = place;
            self.present[row / 64] |= 1 << (row % 64);
            self.summary[row / 64 / 64] |= 1 << (row / 64 % 64);
        }
        for (number, summary) in self.summary.iter_mut().enumerate().filter(|(_, summary)| **summary != 0) {
            for word in take_bits(summary, number) {
                for row in take_bits(&mut self.present[word], word) {
                    let (row, frequency, positions) = self.unordered[self.places[row] as usize];
                    list.push(row, frequency, positions);
                    give_way_at(list.len());
                }
            }
        }
        self.unordered.clear();
    }
}

/// Clears the word at `number` of a bit set, and gives the members that it held.
#[inline]
fn take_bits(word: &mut u64, number: usize) -> impl Iterator<Item = usize> + use<> {
    let mut word = std::mem::take(word);
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(number * 64 + bit as usize)
    })
}

/// An input's place in the queue. The head settles most comparisons without touching the term.
fn queued(walk: &Terms, input: usize, mut buffer: Vec<u8>) -> Option<Reverse<(u64, Vec<u8>, usize)>> {
    walk.current()?.0.clone_into(&mut buffer);
    Some(Reverse((head(&buffer), buffer, input)))
}

fn merge_lengths(inputs: &[MergeInput], rows: u32) -> Result<Vec<[u8; 4]>, Corrupt> {
    let mut lengths = vec![[0; 4]; rows as usize];
    for input in inputs {
        for (&new_row, &length) in input.new_rows.iter().zip(input.index.lengths()?.0) {
            if let Some(slot) = lengths.get_mut(new_row as usize) {
                *slot = length;
            }
        }
    }
    Ok(lengths)
}
