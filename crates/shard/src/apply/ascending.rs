//! Merges lists that are each in order, reading no further in any than the caller does.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lockstep_model::Corrupt;

/// Stop at the first error.
pub fn merge<T: Ord>(
    mut lists: Vec<impl Iterator<Item = Result<T, Corrupt>>>,
) -> impl Iterator<Item = Result<T, Corrupt>> {
    let (mut heads, mut headless) = (BinaryHeap::with_capacity(lists.len()), 0..lists.len());
    std::iter::from_fn(move || {
        for list in headless.by_ref() {
            match lists[list].next() {
                Some(Ok(head)) => heads.push(Reverse((head, list))),
                Some(Err(corrupt)) => return Some(Err(corrupt)),
                None => {}
            }
        }
        let Reverse((least, list)) = heads.pop()?;
        headless = list..list + 1;
        Some(Ok(least))
    })
}
