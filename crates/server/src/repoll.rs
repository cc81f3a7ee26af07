//! Polls a future again at once if it wakes itself.
//!
//! An HTTP/1.1 connection hands each body to its handler within one task. Tokio takes that wake-up for a yield, and
//! wakes another thread to take the task over, which costs more than a small request does.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use futures::task::AtomicWaker;

/// After this many polls in a row, other tasks get their turn.
const MOST_POLLS: usize = 4;

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Default)]
struct Relay {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.compare_exchange(POLLING, WOKEN, SeqCst, SeqCst) == Err(IDLE) {
            self.task.wake();
        }
    }
}

pub async fn repolled<F: Future>(future: F) -> F::Output {
    let (mut future, relay) = (pin!(future), Arc::<Relay>::default());
    let waker = Waker::from(relay.clone());
    poll_fn(|context| {
        relay.task.register(context.waker());
        for _ in 0..MOST_POLLS {
            relay.state.store(POLLING, SeqCst);
            let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
            if relay.state.swap(IDLE, SeqCst) != WOKEN || polled.is_ready() {
                return polled;
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    async fn wake_self(mut times: usize) {
        poll_fn(|context| {
            let Some(left) = times.checked_sub(1) else { return Poll::Ready(()) };
            times = left;
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    #[tokio::test]
    async fn a_few_wake_ups_need_no_scheduler_and_none_is_lost() {
        assert!(repolled(wake_self(MOST_POLLS - 1)).now_or_never().is_some());
        assert!(repolled(wake_self(MOST_POLLS)).now_or_never().is_none());
        let both_kinds = async {
            wake_self(100).await;
            tokio::time::sleep(Duration::from_millis(1)).await;
        };
        let task = tokio::spawn(repolled(both_kinds));
        tokio::time::timeout(Duration::from_secs(60), task).await.unwrap().unwrap();
    }
}
