//! A node's life as a process: start, signals, and an orderly stop.
//!
//! Invariant: the client port opens before the node does, so `/healthz` answers during a long recovery. On a
//! stop, leaders move first and requests in flight finish, so a client that knows other nodes loses nothing.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use lockstep_model::{Error, Result};
use lockstep_node::{Node, NodeConfig};
use lockstep_proto::v1::lockstep_server::SERVICE_NAME;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, HealthService};

use crate::gate::Gate;
use crate::listener::{self, Listener};
use crate::options::ServeOptions;
use crate::telemetry::Telemetry;
use crate::tls::{self, Tls};

/// How long requests in flight may hold up a stop.
const DRAIN_PATIENCE: Duration = Duration::from_secs(8);
/// The whole server, and the API, as gRPC health checks name them.
const HEALTH_NAMES: [&str; 2] = ["", SERVICE_NAME];

/// Runs a node until SIGTERM or SIGINT. Installs the process's log subscriber and metrics recorder.
pub fn serve(options: ServeOptions) -> Result<()> {
    // For the HTTPS clients that export traces and reach S3.
    let _ = tls::provider().install_default();
    // Every connection takes a descriptor, and the usual soft limit is 1,024.
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.enable_all().thread_name("lockstep").thread_stack_size(lockstep_env::STACK_BYTES).build();
    let runtime = runtime.map_err(|error| Error::internal(format!("cannot start threads: {error}")))?;
    let telemetry = Telemetry::install(&options.logs, &options.name, runtime.handle())?;
    let result = runtime.block_on(run(&options, &telemetry));
    telemetry.flush();
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

async fn run(options: &ServeOptions, telemetry: &Telemetry) -> Result<()> {
    options.check_exposure()?;
    options.check_peer_certificate()?;
    let config = NodeConfig { trace_hooks: telemetry.trace_hooks(), ..options.node_config() };
    tracing::info!(bytes = ?config.memory, "memory is divided");
    let mut signals = Signals::listen().map_err(|error| Error::internal(format!("cannot handle signals: {error}")))?;
    let tls = options.security.tls_cert.as_deref().zip(options.security.tls_key.as_deref());
    let tls = tls.map(|(certificate, key)| Tls::load(certificate, key).map(Arc::new)).transpose()?;
    let mut health = HealthReporter::new();
    report_health(&health, false).await;
    let (stop, health_service) = (CancellationToken::new(), HealthService::from_health_reporter(health.clone()));
    let gate = Arc::new(Gate::new(options, config.memory.requests, telemetry.metrics(), health_service, stop.clone())?);

    let cannot_listen = |error| Error::unavailable(format!("cannot listen on {}: {error}", options.listen));
    let socket = listener::bind(options.listen).map_err(cannot_listen)?;
    let address = socket.local_addr().map_err(cannot_listen)?;
    let listener = Listener::new(gate.clone(), tls.clone(), stop.clone());
    let connections = tokio::spawn(listener.run(socket, most_connections(options.resources.max_connections)));

    let node = Node::start(config).await?;
    gate.open(node.clone());
    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    tracing::info!(node = node.name(), url, version = env!("CARGO_PKG_VERSION"), "serving");

    let reload = || gate.load_tokens().and_then(|()| tls.as_deref().map_or(Ok(()), Tls::reload));
    let result = tokio::select! {
        () = signals.stop(reload) => Ok(()),
        error = node.failure() => Err(error),
        never = follow_readiness(&node, &health) => match never {},
    };

    tracing::info!("stopping");
    report_health(&health, false).await;
    let drain = async {
        if result.is_ok() {
            node.hand_over().await;
        }
        stop.cancel();
        // This ends the streams of those who watch the health.
        for name in HEALTH_NAMES {
            health.clear_service_status(name).await;
        }
        if timeout(DRAIN_PATIENCE, connections).await.is_err() {
            tracing::warn!("cutting off the requests that are still running");
        }
    };
    tokio::select! {
        () = drain => {}
        () = signals.stop(reload) => tracing::warn!("asked again, so stopping at once"),
    }
    node.shutdown().await;
    result
}

/// Clients must not take the descriptors that storage and peers need.
fn most_connections(wanted: u32) -> u32 {
    let spare = getrlimit(Resource::Nofile).current.and_then(|files| u32::try_from(files / 2).ok());
    let Some(most) = spare.filter(|&spare| spare < wanted) else { return wanted };
    tracing::warn!("the limit on open files leaves room for {most} client connections, not {wanted}");
    most
}

async fn follow_readiness(node: &Node, health: &HealthReporter) -> std::convert::Infallible {
    loop {
        for ready in [true, false] {
            node.until_readiness_is(ready).await;
            report_health(health, ready).await;
        }
    }
}

async fn report_health(health: &HealthReporter, ready: bool) {
    for name in HEALTH_NAMES {
        health.set_service_status(name, if ready { ServingStatus::Serving } else { ServingStatus::NotServing }).await;
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// Waits to be told to stop, and runs `reload` for each SIGHUP meanwhile.
    async fn stop(&mut self, reload: impl Fn() -> Result<()>) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hangup.recv() => match reload() {
                    Ok(()) => tracing::info!("reloaded the credentials"),
                    Err(error) => tracing::error!(%error, "keeping the old credentials"),
                },
            }
        }
    }
}
