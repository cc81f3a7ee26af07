//! Exports spans over OTLP, as the standard `OTEL_*` variables say.
//!
//! Invariant: with no endpoint and no exporter named, nothing is set up, sent or paid for.

use std::collections::HashMap;
use std::time::Duration;

use lockstep_model::{Error, Result, quoted};
use lockstep_node::TraceHooks;
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::Handle;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::{Layer, Registry};

pub const TRACEPARENT: &str = "traceparent";
pub const HOOKS: TraceHooks = TraceHooks { current, adopt };

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_wanted() -> Result<bool> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(false);
    }
    match variable("OTEL_TRACES_EXPORTER").as_deref() {
        None => {
            Ok(variable("OTEL_EXPORTER_OTLP_ENDPOINT").or(variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")).is_some())
        }
        Some("otlp") => Ok(true),
        Some("none") => Ok(false),
        Some(other) => {
            Err(Error::invalid_argument(format!("OTEL_TRACES_EXPORTER is {}, not otlp or none", quoted(other))))
        }
    }
}

pub fn provider(node: &str, runtime: &Handle) -> Result<Option<SdkTracerProvider>> {
    if !is_wanted()? {
        return Ok(None);
    }
    let _entered = runtime.enter();
    let exporter = opentelemetry_otlp::SpanExporter::builder().build();
    let exporter = exporter.map_err(|error| Error::invalid_argument(format!("the OTEL_* variables: {error}")))?;
    let own = [
        KeyValue::new("service.name", "lockstep"),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new("service.instance.id", node.to_owned()),
    ];
    let resource = Resource::builder_empty()
        .with_attributes(own)
        .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())])
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)));
    let exporter = OnRuntime { exporter, runtime: runtime.clone() };
    Ok(Some(SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build()))
}

pub fn layer(provider: &SdkTracerProvider) -> Box<dyn Layer<Registry> + Send + Sync> {
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("lockstep"));
    let layer = layer.with_location(false).with_threads(false);
    layer.with_filter(Targets::new().with_target("lockstep", Level::DEBUG)).boxed()
}

fn current() -> Option<String> {
    let mut fields = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut fields);
    fields.remove(TRACEPARENT)
}

pub fn adopt(span: &Span, traceparent: &str) {
    let fields = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
    // This fails only if the span is not being exported.
    let _ = span.set_parent(TraceContextPropagator::new().extract(&fields));
}

pub fn trace_id(span: &Span) -> Option<String> {
    let context = span.context();
    context.span().span_context().is_sampled().then(|| context.span().span_context().trace_id().to_string())
}

/// The SDK exports from a thread of its own, where the exporters' sockets and timers have no runtime.
#[derive(Debug)]
struct OnRuntime {
    exporter: opentelemetry_otlp::SpanExporter,
    runtime: Handle,
}

impl SpanExporter for OnRuntime {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.exporter.export(batch));
        result.inspect_err(|error| tracing::warn!(%error, "cannot export spans"))
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
