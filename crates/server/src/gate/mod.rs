//! What every request goes through before its protocol decodes it.
//!
//! In order: the checks against web pages, the token and its role, the body within its bounds, a place among
//! the requests in flight, and the deadline. Invariant: nothing is kept of a body until its sender is known,
//! and every failure is in the contract's shape. Dropping a request's future, which the connection does when
//! its client goes away, ends the work.

mod body;
mod browser;
mod frame;
mod target;

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use futures::FutureExt;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use lockstep_model::{Code, Error, Outcome, Result, quoted};
use lockstep_node::Node;
use lockstep_proto::v1::lockstep_server::LockstepServer;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::HealthService;
use tower::ServiceExt;
use tracing::Instrument;

use self::body::Upload;
use self::browser::BrowserGuard;
use self::target::Target;
use crate::admission::Admission;
use crate::call::Call;
use crate::operation::Kind;
use crate::options::ServeOptions;
use crate::telemetry::{Metrics, Observation};
use crate::tokens::{Grant, Tokens};
use crate::waiting::{WaitLimit, Waits};
use crate::{grpc, http as rest};

pub struct Gate {
    /// Set once the node has opened its files. Probes are answered before that.
    node: OnceLock<Node>,
    token_file: Option<PathBuf>,
    tokens: ArcSwapOption<Tokens>,
    browsers: BrowserGuard,
    admission: Arc<Admission>,
    waits: Waits,
    slow_query: Duration,
    metrics: Metrics,
    api: LockstepServer<grpc::Service>,
    /// Health and reflection.
    standard: Routes,
}

impl Gate {
    pub fn new(
        options: &ServeOptions,
        request_bytes: usize,
        metrics: Metrics,
        health: HealthService,
        stop: CancellationToken,
    ) -> Result<Self> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(lockstep_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(lockstep_proto::v1::lockstep_server::SERVICE_NAME)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
        };
        let broken = |error| Error::internal(format!("setting up reflection: {error}"));
        let standard = Routes::new(HealthServer::new(health).max_decoding_message_size(4096))
            .add_service(reflection().build_v1().map_err(broken)?)
            .add_service(reflection().build_v1alpha().map_err(broken)?);
        let gate = Self {
            node: OnceLock::new(),
            token_file: options.security.token_file.clone(),
            tokens: ArcSwapOption::empty(),
            browsers: BrowserGuard::new(options),
            admission: Admission::new(options.resources.max_requests, request_bytes),
            waits: Waits::new(stop),
            slow_query: Duration::from_millis(options.logs.slow_query_ms),
            metrics,
            api: LockstepServer::new(grpc::Service).max_decoding_message_size(usize::MAX),
            standard: standard.prepare(),
        };
        gate.load_tokens()?;
        Ok(gate)
    }

    /// Reads the token file. If it is unusable, the tokens in force stay so.
    pub fn load_tokens(&self) -> Result<()> {
        if let Some(path) = &self.token_file {
            self.tokens.store(Some(Arc::new(Tokens::load(path)?)));
            self.waits.end_all();
        }
        Ok(())
    }

    pub fn open(&self, node: Node) {
        self.node.get_or_init(|| node);
    }

    pub async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let target = Target::of(&head);
        let mut upload = Upload::new(&head, body, target);
        let mut observation = Observation::begin(target.operation(), target.protocol(), &head.headers, self.slow_query);
        let span = observation.span.clone();
        let served = AssertUnwindSafe(self.serve(target, head, &mut upload, &mut observation)).catch_unwind();
        let served = served.instrument(span).await.unwrap_or_else(|_| {
            Err(Error::internal("the request hit a bug; the node's log has the details").with_outcome(Outcome::Unknown))
        });
        // A client that is still sending would see its connection reset instead of the reply.
        upload.drain().await;
        let response = served.unwrap_or_else(|mut error| {
            let is_write = target.operation().kind == Kind::Write;
            error.outcome = is_write.then(|| error.outcome.unwrap_or_else(|| upload.outcome_if_refused(error.code)));
            target.failure(error)
        });
        observation.finish(response.extensions().get::<Code>().copied());
        Ok(response)
    }

    async fn serve(
        &self,
        target: Target,
        head: Parts,
        upload: &mut Upload,
        observation: &mut Observation,
    ) -> Result<Response<Body>> {
        self.browsers.check(&head, target)?;
        // Before the token is checked, so that a reload in between ends this request's waits too.
        let wait_limit = self.waits.limit();
        let grant = self.authorize(&head, target)?;
        match target {
            Target::Rpc(_) if let Some(refusal) = frame::refuse_encoding(&head.headers) => Ok(refusal),
            Target::Rest(_) | Target::Rpc(_) => {
                self.serve_api(target, head, upload, grant, wait_limit, observation).await
            }
            Target::GrpcHealth | Target::Reflection => {
                let Ok(response) = self.standard.clone().oneshot(Request::from_parts(head, upload.take())).await;
                Ok(response)
            }
            Target::Alive => Ok(rest::reply(rest::JSON, "{\"status\":\"up\"}\n")),
            Target::Ready if self.node()?.is_ready() => Ok(rest::reply(rest::JSON, "{\"status\":\"ready\"}\n")),
            Target::Ready => Err(Error::unavailable("the node has no majority, is catching up, or is stopping")),
            Target::Metrics => {
                grant.require_unlimited()?;
                self.admission.report();
                Ok(rest::reply("text/plain; version=0.0.4; charset=utf-8", self.metrics.render()))
            }
            Target::OpenApi => Ok(rest::reply(rest::JSON, rest::document())),
            Target::Console(file) => Ok(file.reply()),
            Target::NoRoute => Ok(rest::no_route(&head.method, head.uri.path())),
            Target::NoMethod => {
                let mut response = Status::unimplemented(format!("no method {}", quoted(head.uri.path()))).into_http();
                response.extensions_mut().insert(Code::NotFound);
                Ok(response)
            }
        }
    }

    fn node(&self) -> Result<&Node> {
        self.node.get().ok_or_else(|| Error::unavailable("the node is starting"))
    }

    fn authorize(&self, head: &Parts, target: Target) -> Result<Grant> {
        let (operation, tokens) = (target.operation(), self.tokens.load());
        let (Some(tokens), Some(needed)) = (&*tokens, operation.role) else { return Ok(Grant::EVERYTHING) };
        let grant = tokens.authenticate(head.headers.get(AUTHORIZATION).map(|value| value.as_bytes()))?;
        if grant.role < needed {
            let (name, needed, held) = (operation.name, needed.name(), grant.role.name());
            return Err(Error::permission_denied(format!("{name} needs the {needed} role, and the token has {held}")));
        }
        Ok(grant)
    }

    async fn serve_api(
        &self,
        target: Target,
        head: Parts,
        upload: &mut Upload,
        grant: Grant,
        wait_limit: WaitLimit,
        observation: &mut Observation,
    ) -> Result<Response<Body>> {
        let timeout = target.timeout(&head.headers)?;
        let call = Arc::new(Call::new(self.node()?.clone(), grant, self.admission.clone(), wait_limit.within(timeout)));
        observation.call = Some(call.clone());
        let mut ticket = self.admission.ticket();
        let work = async {
            let body = upload.read(&mut ticket).await?;
            if matches!(target.operation().kind, Kind::Lookup | Kind::Search) {
                self.admission.check_replies()?;
            }
            match target {
                Target::Rest(route) => serve_route(route, &call, &head, &body).await,
                _ => self.serve_rpc(call.clone(), head, body).await,
            }
        };
        let response = match timeout {
            Some(timeout) => tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| {
                let error = Error::unavailable(format!("the request ran past its deadline of {timeout:?}"));
                Err(error.with_outcome(Outcome::Unknown))
            }),
            None => work.await,
        }?;
        Ok(response.map(|body| ticket.hold_until_sent(body, call.take_claim())))
    }

    async fn serve_rpc(&self, call: Arc<Call>, mut head: Parts, message: Bytes) -> Result<Response<Body>> {
        head.headers.remove(frame::ENCODING);
        head.extensions.insert(call);
        let Ok(response) = self.api.clone().oneshot(Request::from_parts(head, Full::new(message))).await;
        // A call that fails before its first message has its status in the headers.
        match Status::from_header_map(response.headers()) {
            Some(status) if lockstep_proto::is_own_status(&status) => Err(lockstep_proto::from_status(&status)),
            Some(status) => Err(Error::invalid_argument(status.message())),
            None => Ok(response),
        }
    }
}

async fn serve_route(route: &rest::Route, call: &Call, head: &Parts, body: &[u8]) -> Result<Response<Body>> {
    let query = head.uri.query().filter(|query| !query.is_empty());
    let query = query.map(|query| route.body_of_query(query)).transpose()?;
    if query.is_some() && !body.is_empty() {
        return Err(Error::invalid_argument("a request with a query string takes no body"));
    }
    let body = query.as_deref().unwrap_or(body);
    let reply = (route.handle)(call, &route.names(head.uri.path())?, body).await;
    Ok(rest::reply(rest::JSON, reply.map_err(|error| call.redact(error))?))
}
