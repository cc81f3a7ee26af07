//! What a request's head asks for, and what differs by its protocol.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, Method, Response, Version};
use lockstep_model::{Error, Result};
use tonic::body::Body;

use crate::console;
use crate::http::{self as rest, Route};
use crate::operation::{self, Operation};

#[derive(Clone, Copy)]
pub enum Target {
    Rest(&'static Route),
    Alive,
    Ready,
    Metrics,
    OpenApi,
    Console(console::File),
    NoRoute,
    Rpc(&'static Operation),
    GrpcHealth,
    Reflection,
    NoMethod,
}

impl Target {
    pub fn of(head: &Parts) -> Self {
        let path = head.uri.path();
        let grpc = head.headers.get(CONTENT_TYPE).is_some_and(|ty| ty.as_bytes().starts_with(b"application/grpc"));
        if grpc && head.version == Version::HTTP_2 && head.method == Method::POST {
            return match path.rsplit_once('/').unwrap_or_default() {
                ("/lockstep.v1.Lockstep", method) => operation::of_method(method).map_or(Self::NoMethod, Self::Rpc),
                ("/grpc.health.v1.Health", _) => Self::GrpcHealth,
                ("/grpc.reflection.v1.ServerReflection" | "/grpc.reflection.v1alpha.ServerReflection", _) => {
                    Self::Reflection
                }
                _ => Self::NoMethod,
            };
        }
        match (path, matches!(head.method, Method::GET | Method::HEAD)) {
            ("/healthz", true) => Self::Alive,
            ("/readyz", true) => Self::Ready,
            ("/metrics", true) => Self::Metrics,
            ("/openapi.json", true) => Self::OpenApi,
            (_, true) if let Some(file) = console::File::at(path) => Self::Console(file),
            _ => rest::find(&head.method, path).map_or(Self::NoRoute, Self::Rest),
        }
    }

    pub fn operation(self) -> &'static Operation {
        match self {
            Self::Rest(route) => route.operation,
            Self::Rpc(operation) => operation,
            Self::Alive | Self::Ready | Self::GrpcHealth => operation::HEALTH,
            Self::Metrics => operation::METRICS,
            Self::OpenApi | Self::Console(_) => operation::DOCUMENT,
            Self::Reflection => operation::REFLECTION,
            Self::NoRoute | Self::NoMethod => operation::UNKNOWN,
        }
    }

    pub fn is_grpc(self) -> bool {
        matches!(self, Self::Rpc(_) | Self::GrpcHealth | Self::Reflection | Self::NoMethod)
    }

    pub fn protocol(self) -> &'static str {
        if self.is_grpc() { "grpc" } else { "http" }
    }

    /// The reply for an error, with its code in the extensions.
    pub fn failure(self, error: Error) -> Response<Body> {
        if !self.is_grpc() {
            return rest::failure(error);
        }
        let code = error.code;
        let mut response = lockstep_proto::to_status(error).into_http();
        response.extensions_mut().insert(code);
        response
    }

    /// How long the client is willing to wait, if it said so.
    pub fn timeout(self, headers: &HeaderMap) -> Result<Option<Duration>> {
        let name = if self.is_grpc() { "grpc-timeout" } else { "lockstep-timeout-ms" };
        let Some(value) = headers.get(name) else { return Ok(None) };
        let text = value.to_str().unwrap_or_default();
        let timeout = if self.is_grpc() { grpc_timeout(text) } else { text.parse().ok().map(Duration::from_millis) };
        timeout.map(Some).ok_or_else(|| Error::invalid_argument(format!("the {name} header is not a duration")))
    }
}

fn grpc_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
