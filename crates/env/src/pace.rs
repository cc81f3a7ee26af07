//! Has background work give its core to requests at short intervals.
//!
//! A lower priority only gives a thread a smaller share. Linux still lets it finish its time slice, so a request that wakes
//! beside it may wait for milliseconds, and again at each change of thread. The idle scheduling class would end that, but
//! steady requests could then starve a flush. So long loops call [`give_way`], which yields, and less often the longer that takes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::Priority;

/// Yielding takes under a hundredth of this if no other thread waits.
const SHORTEST_STRETCH: Duration = Duration::from_micros(100);
/// After a yield the thread goes on for at least its wait divided by this, so that on a busy machine it seldom yields.
const MOST_WAIT_PER_WORK: u32 = 3;
const QUICK_STEPS: usize = 128;

thread_local! {
    static PRIORITY: Cell<Priority> = const { Cell::new(Priority::Normal) };
    /// `None` on a thread that never yields.
    static NEXT_YIELD: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Priority {
    pub fn of_this_thread() -> Self {
        PRIORITY.get()
    }

    /// Decides whether this thread gives way. A new thread does not, though it inherits its parent's share.
    pub fn pace_this_thread(self) {
        PRIORITY.set(self);
        NEXT_YIELD.set((self != Self::Normal).then(Instant::now));
    }
}

/// On a background thread, now and then lets any other that waits for this core go first. Hold no lock that apply needs.
#[inline]
pub fn give_way() {
    if let Some(due) = NEXT_YIELD.get()
        && let now = Instant::now()
        && now >= due
    {
        std::thread::yield_now();
        NEXT_YIELD.set(Some(next_yield(now, Instant::now())));
    }
}

/// For the step of this number in a loop whose steps take no longer than reading the clock.
#[inline]
pub fn give_way_at(step: usize) {
    if step.is_multiple_of(QUICK_STEPS) {
        give_way();
    }
}

fn next_yield(yielded: Instant, resumed: Instant) -> Instant {
    resumed + SHORTEST_STRETCH.max((resumed - yielded) / MOST_WAIT_PER_WORK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_wait_puts_the_next_yield_off_for_longer() {
        let yielded = Instant::now();
        for micros in [0, 1, 299, 3_000, 60_000_000] {
            let resumed = yielded + Duration::from_micros(micros);
            let next = next_yield(yielded, resumed);
            assert!(4 * (next - resumed) >= next - yielded && next - resumed >= SHORTEST_STRETCH, "{micros}");
        }
    }

    #[tokio::test]
    async fn only_background_threads_yield() {
        for priority in [Priority::Normal, Priority::Background, Priority::Spare] {
            let yields = async {
                let before = NEXT_YIELD.get();
                give_way();
                (Priority::of_this_thread(), NEXT_YIELD.get() > before)
            };
            let thread = crate::Env::real().spawn_thread("paced", priority, yields).unwrap();
            assert_eq!(thread.join().await, Some((priority, priority != Priority::Normal)));
        }
    }
}
