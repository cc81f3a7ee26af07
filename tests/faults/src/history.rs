//! Times every request, and records how it ended.
//!
//! Invariant: a call starts before its request is sent and ends after its reply has arrived, on one monotonic clock.
//! No two readings of it are equal, so they give the order of events even while virtual time stands still.

use std::fmt;
use std::time::Duration;

use lockstep_client::{Code, Error, Outcome};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use crate::members::Node;

/// Microseconds since the run began.
pub type Micros = i64;

/// Long enough to ride out some elections, and short enough that many requests are cut off midway.
pub const PATIENCE_UNDER_FAULTS: Duration = Duration::from_millis(1500);
pub const PATIENCE_IN_CALM: Duration = Duration::from_secs(12);

/// A fault that took place.
#[derive(Serialize)]
pub struct Fault {
    pub kind: String,
    pub start: Micros,
    pub end: Micros,
    pub detail: String,
}

/// One request to one node.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Call {
    pub workload: &'static str,
    pub node: usize,
    pub start: Micros,
    pub end: Micros,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

impl Call {
    pub fn succeeded(&self) -> bool {
        self.error.is_none()
    }

    /// For a write: whether it took effect, or may have, or may yet.
    pub fn may_have_applied(&self) -> bool {
        self.error.as_ref().is_none_or(|error| error.outcome != Some(Outcome::NotApplied))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "through n{} at {:.3}–{:.3} s", self.node, self.start as f64 / 1e6, self.end as f64 / 1e6)
    }
}

/// Whether a fault explains this error.
pub fn is_outage(error: &Error) -> bool {
    matches!(error.code, Code::Unavailable | Code::Overloaded)
}

pub struct Recorder {
    began: Instant,
    last_reading: Mutex<Micros>,
    calls: Mutex<Vec<Call>>,
    patience: Mutex<Duration>,
}

impl Recorder {
    pub fn new() -> Self {
        let patience = Mutex::new(PATIENCE_IN_CALM);
        Self { began: Instant::now(), last_reading: Mutex::default(), calls: Mutex::default(), patience }
    }

    pub fn now(&self) -> Micros {
        let mut last = self.last_reading.lock();
        *last = (*last + 1).max(self.began.elapsed().as_micros() as Micros);
        *last
    }

    /// How long a client waits before it gives a request up, with its outcome unknown.
    pub fn set_patience(&self, patience: Duration) {
        *self.patience.lock() = patience;
    }

    pub async fn call<T>(
        &self,
        workload: &'static str,
        node: &Node,
        request: impl Future<Output = Result<T, Error>>,
    ) -> (Call, Option<T>) {
        let (start, patience) = (self.now(), *self.patience.lock());
        let reply = tokio::time::timeout(patience, request).await;
        let reply = reply.unwrap_or_else(|_| Err(Error::unavailable("the client stopped waiting")));
        let call = Call { workload, node: node.number, start, end: self.now(), error: reply.as_ref().err().cloned() };
        tracing::debug!(error = ?call.error, "{workload} {call}");
        self.calls.lock().push(call.clone());
        (call, reply.ok())
    }

    pub fn successes(&self) -> usize {
        self.calls.lock().iter().filter(|call| call.succeeded()).count()
    }

    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.calls.lock())
    }
}
