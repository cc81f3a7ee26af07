//! Drives any operation at a fixed rate or a fixed concurrency, and measures it.
//!
//! With a rate, each operation has an intended start, and its latency counts from then. A stall therefore
//! shows in every operation that should have begun during it, and not only in those that were in flight.
//! It also includes the lateness of our own timer, which is up to a millisecond.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const PROGRESS_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The most operations in flight.
    pub concurrency: usize,
    /// Operations a second. Without it, each starts as soon as another ends.
    pub rate: Option<f64>,
    pub duration: Duration,
    /// Ends the run early.
    pub operations: Option<u64>,
}

/// Why an operation does not count.
#[derive(Debug)]
pub enum Fault {
    /// The server refused it or could not be reached.
    Failed(String),
    /// The server's answer cannot be right.
    Wrong(String),
}

/// The kind of operation that was done, and how it went.
pub type Done = (&'static str, Result<(), Fault>);

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub seconds: f64,
    pub succeeded: u64,
    pub per_second: f64,
    pub failed: u64,
    pub wrong: u64,
    /// Operations that were due within the duration, but found no free slot before it ended.
    pub not_started: u64,
    pub first_fault: Option<String>,
    pub latency_ms: BTreeMap<&'static str, Latency>,
}

#[derive(Debug, Serialize)]
pub struct Latency {
    pub count: u64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Default)]
struct Tally {
    summary: Summary,
    microseconds: BTreeMap<&'static str, Histogram<u64>>,
}

/// Calls `operation` with 0, 1, 2, … Progress shows on standard error if that is a terminal.
pub async fn drive<F>(label: &str, pace: Pace, operation: impl Fn(u64) -> F + Send + Sync + 'static) -> Summary
where
    F: Future<Output = Done> + Send,
{
    let start = Instant::now();
    let due_in_time = pace.rate.map(|rate| (rate * pace.duration.as_secs_f64()).ceil() as u64);
    let planned = [due_in_time, pace.operations].into_iter().flatten().min();
    let shared = Arc::new((operation, AtomicU64::new(0), Mutex::new(Tally::default())));
    let mut workers = JoinSet::new();
    for _ in 0..pace.concurrency {
        let shared = shared.clone();
        workers.spawn(async move {
            let (operation, next, tally) = &*shared;
            while start.elapsed() < pace.duration {
                let number = next.fetch_add(1, Ordering::Relaxed);
                if planned.is_some_and(|planned| number >= planned) {
                    break;
                }
                let intended = pace.rate.map(|rate| start + Duration::from_secs_f64(number as f64 / rate));
                if let Some(intended) = intended.filter(|&intended| intended > Instant::now()) {
                    sleep_until(intended).await;
                }
                let began = intended.unwrap_or_else(Instant::now);
                let done = operation(number).await;
                tally.lock().record(done, began.elapsed());
            }
        });
    }
    let style = ProgressStyle::with_template("{prefix} {elapsed} {human_pos} done, {per_sec} {msg}");
    let bar = ProgressBar::new_spinner().with_prefix(label.to_owned());
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    let mut ended = std::pin::pin!(workers.join_all());
    while tokio::time::timeout(PROGRESS_PERIOD, &mut ended).await.is_err() {
        shared.2.lock().show(&bar);
    }
    bar.finish_and_clear();
    let tally = std::mem::take(&mut *shared.2.lock());
    tally.summarise(start.elapsed(), planned.filter(|_| pace.rate.is_some()))
}

impl Tally {
    fn record(&mut self, (kind, result): Done, latency: Duration) {
        let (counter, message) = match result {
            Ok(()) => {
                self.summary.succeeded += 1;
                let new = || Histogram::new(3).expect("three digits are within the library's range");
                *self.microseconds.entry(kind).or_insert_with(new) += latency.as_micros() as u64;
                return;
            }
            Err(Fault::Failed(message)) => (&mut self.summary.failed, message),
            Err(Fault::Wrong(message)) => (&mut self.summary.wrong, message),
        };
        *counter += 1;
        self.summary.first_fault.get_or_insert_with(|| format!("{kind}: {message}"));
    }

    fn show(&self, bar: &ProgressBar) {
        let p99 = self.microseconds.values().map(|latencies| latencies.value_at_quantile(0.99)).max().unwrap_or(0);
        let Summary { succeeded, failed, wrong, .. } = self.summary;
        bar.set_position(succeeded);
        bar.set_message(format!("p99 {:.2} ms, {failed} failed, {wrong} wrong", p99 as f64 / 1000.0));
    }

    fn summarise(self, elapsed: Duration, due: Option<u64>) -> Summary {
        let Summary { succeeded, failed, wrong, .. } = self.summary;
        let latency_ms = self.microseconds.iter().map(|(&kind, latencies)| {
            let [p50, p90, p99, p999, max] =
                [0.5, 0.9, 0.99, 0.999, 1.0].map(|q| latencies.value_at_quantile(q) as f64 / 1000.0);
            (kind, Latency { count: latencies.len(), p50, p90, p99, p999, max })
        });
        Summary {
            seconds: elapsed.as_secs_f64(),
            per_second: succeeded as f64 / elapsed.as_secs_f64(),
            not_started: due.map_or(0, |due| due - (succeeded + failed + wrong)),
            latency_ms: latency_ms.collect(),
            ..self.summary
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The clock is virtual, so these figures are exact.
    #[tokio::test(start_paused = true)]
    async fn a_stall_counts_against_every_operation_that_it_delays() {
        let pace = Pace { concurrency: 1, rate: Some(100.0), duration: Duration::from_secs(1), operations: None };
        let summary = drive("test", pace, |number| async move {
            if number == 0 {
                tokio::time::sleep(Duration::from_millis(800)).await;
            }
            ("op", if number == 99 { Err(Fault::Wrong("on purpose".into())) } else { Ok(()) })
        });
        let summary = summary.await;
        assert_eq!((summary.succeeded, summary.wrong, summary.not_started), (99, 1, 0));
        // Operation n waits 800 − 10n ms, and the median of the 99 that succeed is operation 49.
        assert_eq!(summary.latency_ms["op"].p50.round(), 310.0);
    }
}
