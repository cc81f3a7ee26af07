//! Spreads the loops of training over the cores.

use std::num::NonZero;
use std::{panic, thread};

use lockstep_env::{Priority, give_way};

/// More would gain little, since the steps between the loops are serial.
const MOST_THREADS: usize = 8;

/// Applies `work` to even shares of `items`, and joins what it gives in their order.
pub(super) fn map_shares<T: Sync, R: Send>(items: &[T], work: impl Fn(&[T]) -> Vec<R> + Sync) -> Vec<R> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let (mut shares, priority) = (items.chunks(items.len().div_ceil(threads).max(1)), Priority::of_this_thread());
    let work = &|share: &[T]| {
        priority.pace_this_thread();
        work(share)
    };
    thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let others: Vec<_> =
            shares.map(|share| (share, thread::Builder::new().spawn_scoped(scope, move || work(share)))).collect();
        let mut results = work(own);
        for (share, thread) in others {
            results.extend(match thread {
                Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
                Err(_) => work(share),
            });
        }
        results
    })
}

/// Like [`map_shares`], for work that takes one item at a time.
pub(super) fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    map_shares(items, |share| share.iter().inspect(|_| give_way()).map(&work).collect())
}
