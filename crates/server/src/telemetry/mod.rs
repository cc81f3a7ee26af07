//! Sets up the process's logs, metrics and traces.

mod request;
mod traces;

use std::io::{self, IsTerminal};
use std::time::Duration;

use lockstep_model::{Error, Result};
use lockstep_node::TraceHooks;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::Handle;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

pub use metrics_exporter_prometheus::PrometheusHandle as Metrics;
pub use request::Observation;

use crate::options::{LogFormat, LogOptions};

const SECONDS_BUCKETS: &[f64] =
    &[0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0];
/// Histograms keep their samples until they are folded into buckets, whether or not anyone scrapes them.
const UPKEEP_PERIOD: Duration = Duration::from_secs(2);

pub struct Telemetry {
    metrics: Metrics,
    tracer: Option<SdkTracerProvider>,
}

impl Telemetry {
    pub fn install(options: &LogOptions, node: &str, runtime: &Handle) -> Result<Self> {
        let filter: Targets =
            options.log.parse().map_err(|error| Error::invalid_argument(format!("--log: {error}")))?;
        let logs = fmt::layer().with_writer(io::stderr).log_internal_errors(false);
        let logs = match options.log_format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let mut warnings = Vec::new();
        let tracer = traces::provider(node, runtime, &mut warnings);
        let layers: Vec<_> = tracer.iter().map(traces::layer).chain([logs.with_filter(filter).boxed()]).collect();
        let broken = |error: &dyn std::error::Error| Error::internal(format!("setting up telemetry: {error}"));
        tracing_subscriber::registry().with(layers).try_init().map_err(|error| broken(&error))?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let recorder =
            PrometheusBuilder::new().set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS_BUCKETS);
        let metrics = recorder.and_then(PrometheusBuilder::install_recorder).map_err(|error| broken(&error))?;
        metrics::gauge!("lockstep_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        let upkeep = metrics.clone();
        runtime.spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_PERIOD).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self { metrics, tracer })
    }

    pub fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }

    pub fn trace_hooks(&self) -> Option<TraceHooks> {
        self.tracer.as_ref().map(|_| traces::HOOKS)
    }

    /// Sends the spans that are still queued. The runtime must still be running.
    pub fn flush(self) {
        if let Some(Err(error)) = self.tracer.map(|tracer| tracer.shutdown_with_timeout(Duration::from_secs(2))) {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}
