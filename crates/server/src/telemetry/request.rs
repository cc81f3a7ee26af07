//! What is recorded about one request: its span, its metrics, and a log line and an event if it was slow.
//!
//! Invariant: every request is counted exactly once, also if its client leaves before the reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderMap;
use lockstep_model::Code;
use tracing::Span;
use tracing::field::Empty;

use super::traces;
use crate::call::Call;
use crate::operation::{Kind, Operation};

pub struct Observation {
    pub span: Span,
    pub call: Option<Arc<Call>>,
    operation: &'static Operation,
    protocol: &'static str,
    started: Instant,
    slow: Duration,
    code: &'static str,
}

impl Observation {
    pub fn begin(operation: &'static Operation, protocol: &'static str, headers: &HeaderMap, slow: Duration) -> Self {
        let span = match operation.kind {
            Kind::Probe => Span::none(),
            _ => tracing::debug_span!(
                parent: None,
                "request",
                otel.name = operation.name,
                otel.kind = "server",
                otel.status_code = Empty,
                protocol,
                table = Empty,
                code = Empty,
            ),
        };
        if !span.is_disabled()
            && let Some(Ok(parent)) = headers.get(traces::TRACEPARENT).map(|value| value.to_str())
        {
            traces::adopt(&span, parent);
        }
        Self { span, call: None, operation, protocol, started: Instant::now(), slow, code: "cancelled" }
    }

    pub fn finish(mut self, failure: Option<Code>) {
        self.code = failure.map_or("ok", Code::name);
        if matches!(failure, Some(Code::Internal | Code::Unavailable | Code::DiskFull)) {
            self.span.record("otel.status_code", "error");
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let (operation, protocol, code) = (self.operation.name, self.protocol, self.code);
        let elapsed = self.started.elapsed();
        metrics::counter!("lockstep_requests_total", "operation" => operation, "protocol" => protocol, "code" => code)
            .increment(1);
        self.span.record("code", code);
        // Probes and requests that were turned away would only dilute the latencies.
        let Some(call) = self.call.as_ref().filter(|_| code != Code::Overloaded.name()) else { return };
        let wait = call.notes.wait.get().copied().unwrap_or_default();
        // So would those that asked to wait for changes.
        if wait.is_zero() {
            metrics::histogram!("lockstep_request_seconds", "operation" => operation, "protocol" => protocol)
                .record(elapsed);
        }
        let table = call.notes.table.get();
        self.span.record("table", table);
        if elapsed.saturating_sub(wait) >= self.slow && self.operation.kind != Kind::Control {
            metrics::counter!("lockstep_slow_queries_total").increment(1);
            tracing::warn!(
                target: "lockstep::slow_query",
                operation,
                protocol,
                code,
                milliseconds = elapsed.as_millis() as u64,
                table,
                search = call.notes.search.get(),
                filter = call.notes.filter.get(),
                trace_id = traces::trace_id(&self.span),
                "slow query"
            );
            call.record_as_slow(format!("{operation} over {protocol} took {} ms ({code})", elapsed.as_millis()));
        }
    }
}
