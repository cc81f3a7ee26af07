//! The HTTP/JSON front end: finds a request's route, and shapes replies and failures.

mod openapi;
mod routes;

use std::collections::BTreeMap;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use lockstep_model::{Code, Error, Result, quoted};
use lockstep_proto::json;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use tonic::body::Body;

pub use openapi::document;
use routes::ROUTES;
pub use routes::Route;

pub const JSON: &str = "application/json";

/// The route for a method and path. `HEAD` is served as `GET`.
pub fn find(method: &Method, path: &str) -> Option<&'static Route> {
    let method = if method == Method::HEAD { &Method::GET } else { method };
    ROUTES.iter().find(|route| route.method == method && route.matches(path))
}

impl Route {
    fn matches(&self, path: &str) -> bool {
        let mut segments = path.split('/');
        let fits = |pattern: &str| segments.next().is_some_and(|s| s == pattern || is_name(pattern) && !s.is_empty());
        self.path.split('/').all(fits) && segments.next().is_none()
    }

    /// The values of the `{name}`s in a path that this route matches.
    pub fn names(&self, path: &str) -> Result<Vec<String>> {
        let decode = |(_, segment)| match percent_decode_str(segment).decode_utf8() {
            Ok(name) => Ok(name.into_owned()),
            Err(_) => Err(Error::invalid_argument(format!("{} in the path is not UTF-8", quoted(segment)))),
        };
        self.path.split('/').zip(path.split('/')).filter(|(pattern, _)| is_name(pattern)).map(decode).collect()
    }

    /// The JSON body that a query string stands for.
    pub fn body_of_query(&self, query: &str) -> Result<Vec<u8>> {
        if self.query.is_empty() {
            return Err(Error::invalid_argument("this route takes no query string; put the fields in the JSON body"));
        }
        let mut fields = BTreeMap::new();
        for pair in query.split('&') {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            if !self.query.contains(&name) {
                let known = self.query.join(", ");
                return Err(Error::invalid_argument(format!("the query string takes {known}, not {}", quoted(name))));
            }
            let not_whole =
                |_| Error::invalid_argument(format!("{name} must be a whole number, not {}", quoted(value)));
            if fields.insert(name, value.parse::<u64>().map_err(not_whole)?).is_some() {
                return Err(Error::invalid_argument(format!("{name} is in the query string twice")));
            }
        }
        encode(&fields)
    }
}

fn is_name(pattern: &str) -> bool {
    pattern.starts_with('{')
}

/// The reply to a request that has no route: 405 if its path has other methods, else 404.
pub fn no_route(method: &Method, path: &str) -> Response<Body> {
    let allowed: Vec<_> =
        ROUTES.iter().filter(|route| route.matches(path)).map(|route| route.method.as_str()).collect();
    if allowed.is_empty() {
        return failure(Error::not_found(format!("there is no route {}; /openapi.json lists them", quoted(path))));
    }
    let allowed = allowed.join(", ");
    let mut response = failure(Error::invalid_argument(format!("{} takes {allowed}, not {method}", quoted(path))));
    *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
    response.headers_mut().extend(HeaderValue::try_from(allowed).map(|allowed| (ALLOW, allowed)));
    response
}

pub fn reply(content_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Body::new(Full::new(body.into())));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn failure(error: Error) -> Response<Body> {
    let code = error.code;
    let mut response = reply(JSON, encode(&json::Failure::from(error)).unwrap_or_default());
    *response.status_mut() = status(code);
    response.extensions_mut().insert(code);
    response.headers_mut().extend(match code {
        Code::Unauthenticated => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        Code::Overloaded => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
        _ => None,
    });
    response
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes =
        serde_json::to_vec(value).map_err(|error| Error::internal(format!("encoding the reply: {error}")))?;
    bytes.push(b'\n');
    Ok(bytes)
}

fn status(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists => StatusCode::CONFLICT,
        Code::SnapshotExpired => StatusCode::GONE,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
    }
}
