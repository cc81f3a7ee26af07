//! When a request that waits for changes must stop waiting.
//!
//! Invariant: a wait holds up no stop, does not outlast the tokens under which it began, and is not the reason
//! why a request misses its deadline.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// For the answer to a wait that was cut short. A request with a deadline keeps a quarter of its time, up to this.
pub const TIME_TO_ANSWER: Duration = Duration::from_secs(2);

/// Ends the waits of all requests at once.
pub struct Waits {
    stop: CancellationToken,
    current: ArcSwap<CancellationToken>,
}

impl Waits {
    /// Every wait ends at `stop`, also one that begins later.
    pub fn new(stop: CancellationToken) -> Self {
        Self { current: ArcSwap::from_pointee(stop.child_token()), stop }
    }

    /// Ends those of the requests that have arrived so far.
    pub fn end_all(&self) {
        self.current.swap(Arc::new(self.stop.child_token())).cancel();
    }

    pub fn limit(&self) -> WaitLimit {
        WaitLimit { ended: self.current.load_full(), answer_at: None }
    }
}

/// How long one request may wait.
pub struct WaitLimit {
    ended: Arc<CancellationToken>,
    answer_at: Option<Instant>,
}

impl WaitLimit {
    /// For a request whose client gives up after `timeout`.
    pub fn within(self, timeout: Option<Duration>) -> Self {
        let patience = timeout.map(|timeout| timeout - (timeout / 4).min(TIME_TO_ANSWER));
        Self { answer_at: patience.and_then(|patience| Instant::now().checked_add(patience)), ..self }
    }

    /// Resolves if a wait that begins now must be cut short.
    pub async fn cuts(&self, wait: Duration) {
        let deadline = async {
            match self.answer_at {
                Some(at) if at.saturating_duration_since(Instant::now()) < wait => sleep_until(at).await,
                _ => pending().await,
            }
        };
        self.ended.run_until_cancelled(deadline).await;
    }

    /// Resolves once the node is stopping or has read its tokens again.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}
