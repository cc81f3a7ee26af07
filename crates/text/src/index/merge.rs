//! Merges indexes under a renumbering of their rows, with no text analysed again.
//!
//! Invariant: the output has the same bytes as an index built from the surviving rows.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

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
    let mut writer = IndexWriter::new(Lengths(&lengths));
    let mut walks = inputs.iter().map(|input| input.index.dictionary.seek(b"")).collect::<Result<Vec<_>, _>>()?;
    let mut queue: BinaryHeap<_> =
        (0..).zip(&walks).filter_map(|(input, walk)| queued(walk, input, Vec::new())).collect();

    let (mut list, mut postings) = (ListWriter::default(), Vec::new());
    while let Some(Reverse((_, term, number))) = queue.pop() {
        let (MergeInput { index, new_rows }, walk) = (inputs[number], &mut walks[number]);
        if let Some((_, entry)) = walk.current() {
            let mut cursor = index.cursor(entry, true)?;
            cursor.for_each_with_positions(|row, frequency, positions| {
                if let Some(&new_row) = new_rows.get(row as usize).filter(|&&new_row| new_row < rows) {
                    postings.push((new_row, frequency, positions));
                }
            });
            cursor.check()?;
        }
        if queue.peek().is_none_or(|Reverse((_, next, _))| *next != term) {
            // Each input gave a sorted run, and the stable sort merges runs.
            postings.sort_by_key(|&(row, ..)| row);
            if postings.windows(2).any(|pair| pair[0].0 == pair[1].0) {
                return Err(index.lists.corrupt("a text index lists a row twice under one term"));
            }
            postings.drain(..).for_each(|(row, frequency, positions)| list.push(row, frequency, positions));
            writer.push(&term, &mut list);
        }
        walk.advance()?;
        queue.extend(queued(walk, number, term));
    }
    Ok(writer.finish())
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
