//! Exports spans over OTLP, as the standard `OTEL_*` variables say.
//!
//! Invariant: with no endpoint and no exporter named, nothing is set up, sent or paid for. A value that
//! cannot be used gives a warning and never stops the node, as OpenTelemetry's specification asks.

use std::collections::HashMap;
use std::time::Duration;

use lockstep_model::quoted;
use lockstep_node::TraceHooks;
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_otlp::{ExporterBuildError, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::Handle;
use tonic::transport::ClientTlsConfig;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::{Layer, Registry};

pub const TRACEPARENT: &str = "traceparent";
pub const HOOKS: TraceHooks = TraceHooks { current, adopt };

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The one for traces, or else the one for every signal.
fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn is_wanted(warnings: &mut Vec<String>) -> bool {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return false;
    }
    let Some(list) = variable("OTEL_TRACES_EXPORTER") else { return otlp_variable("ENDPOINT").is_some() };
    let names = Vec::from_iter(list.split(',').map(|name| name.trim().to_lowercase()));
    let unknown = names.iter().filter(|name| !["otlp", "none", ""].contains(&name.as_str()));
    warnings.extend(
        unknown.map(|name| format!("OTEL_TRACES_EXPORTER: {} is ignored; only otlp is built in", quoted(name))),
    );
    names.iter().any(|name| name == "otlp")
}

fn exporter() -> Result<opentelemetry_otlp::SpanExporter, ExporterBuildError> {
    let builder = opentelemetry_otlp::SpanExporter::builder();
    let is_grpc = otlp_variable("PROTOCOL").is_some_and(|protocol| protocol.eq_ignore_ascii_case("grpc"));
    if is_grpc && otlp_variable("ENDPOINT").is_some_and(|url| url.to_lowercase().starts_with("https:")) {
        // Left alone, the gRPC exporter trusts no authority at all.
        return builder.with_tonic().with_tls_config(ClientTlsConfig::new().with_native_roots()).build();
    }
    builder.build()
}

/// It runs before there is a log, so it gives back its `warnings`.
pub fn provider(node: &str, runtime: &Handle, warnings: &mut Vec<String>) -> Option<SdkTracerProvider> {
    if !is_wanted(warnings) {
        return None;
    }
    let _entered = runtime.enter();
    let exporter =
        exporter().map_err(|error| warnings.push(format!("no traces are sent: the OTEL_* variables: {error}"))).ok()?;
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
    Some(SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build())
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
