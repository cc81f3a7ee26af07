//! Reads a request's body whole, within bounds on its size, its size once decompressed, and its pace.

use std::io::Read;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, EXPECT};
use http::request::Parts;
use http::{HeaderValue, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use lockstep_model::{Code, Error, Outcome, Result, limits};
use memchr::memmem;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::body::Body;

use super::frame;
use super::target::Target;
use crate::admission::Ticket;
use crate::operation::Kind;

/// How long a body may pause, and how long a refused one is read before the reply.
const PATIENCE: Duration = Duration::from_secs(10);
/// The slowest pace at which a body may arrive, after `PATIENCE`.
const MIN_BYTES_PER_SECOND: u64 = 16 << 10;
const INFLATE_STEP: u64 = 256 << 10;

pub struct Upload {
    /// `None` once nothing more is to be read.
    body: Option<Incoming>,
    target: Target,
    encoding: Option<HeaderValue>,
    /// The client sends its body only if it is asked for, which reading does.
    awaits_invitation: bool,
    request_id: IdWatch,
}

impl Upload {
    pub fn new(head: &Parts, body: Incoming, target: Target) -> Self {
        let encoding = head.headers.get(if target.is_grpc() { frame::ENCODING } else { CONTENT_ENCODING });
        let encoding = encoding.filter(|name| *name != "identity").cloned();
        let opaque = target.is_grpc() || encoding.is_some() || target.operation().kind != Kind::Write;
        Self {
            body: Some(body).filter(|body| !body.is_end_stream()),
            target,
            encoding,
            awaits_invitation: head.version == Version::HTTP_11 && head.headers.contains_key(EXPECT),
            request_id: IdWatch { possible: opaque, tail: Vec::new() },
        }
    }

    /// The body as a stream, for a service that reads it by itself.
    pub fn take(&mut self) -> Body {
        self.body.take().map(Body::new).unwrap_or_default()
    }

    /// Gives plain JSON, or one uncompressed gRPC frame, and takes the request's place among those in flight.
    pub async fn read(&mut self, ticket: &mut Ticket) -> Result<Bytes> {
        let limit = match self.target.operation().kind {
            Kind::Write | Kind::Lookup => limits::REQUEST_BYTES,
            _ => lockstep_proto::FIELD_BYTES,
        };
        let prefix = if self.target.is_grpc() { frame::PREFIX_BYTES } else { 0 };
        let mut body = self.receive(prefix, limit, ticket).await?;
        ticket.take_place()?;
        let compressed = if self.target.is_grpc() { frame::is_compressed(&body)? } else { self.encoding.is_some() };
        if compressed {
            let encoding = self.encoding.as_ref().and_then(|name| name.to_str().ok()).unwrap_or_default();
            let mut plain = vec![0; prefix];
            block_in_place(|| inflate(encoding, &body[prefix..], &mut plain, limit, ticket))?;
            if self.target.is_grpc() {
                frame::write_prefix(&mut plain);
            }
            body = plain.into();
        }
        if self.target.is_grpc() {
            frame::check_fields(&body[prefix..])?;
        }
        Ok(body)
    }

    async fn receive(&mut self, prefix: usize, limit: usize, ticket: &mut Ticket) -> Result<Bytes> {
        if self.body.as_ref().is_some_and(|body| body.size_hint().lower() > (prefix + limit) as u64) {
            return Err(too_large(limit));
        }
        self.awaits_invitation = false;
        let (started, mut whole) = (Instant::now(), Vec::new());
        loop {
            let earned = Duration::from_millis(whole.len() as u64 * 1000 / MIN_BYTES_PER_SECOND);
            let Ok(chunk) = timeout_at((started + earned).min(Instant::now()) + PATIENCE, self.next()).await else {
                self.body = None;
                return Err(Error::invalid_argument(format!("the body stalled after {} bytes", whole.len())));
            };
            let Some(chunk) = chunk? else { return Ok(whole.into()) };
            if whole.len() + chunk.len() > prefix + limit {
                return Err(too_large(limit));
            }
            ticket.add_bytes(chunk.len())?;
            if whole.is_empty() && self.body.is_none() {
                return Ok(chunk);
            }
            whole.extend_from_slice(&chunk);
        }
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(body) = &mut self.body else { return Ok(None) };
        let frame = body.frame().await;
        if body.is_end_stream() || !matches!(frame, Some(Ok(_))) {
            self.body = None;
        }
        let frame =
            frame.transpose().map_err(|error| Error::invalid_argument(format!("the body broke off: {error}")))?;
        let chunk = frame.map(|frame| frame.into_data().unwrap_or_default());
        chunk.iter().for_each(|chunk| self.request_id.see(chunk));
        Ok(chunk)
    }

    /// Reads and drops what is left of the body.
    pub async fn drain(&mut self) {
        // A reflection stream stays open until it is answered.
        let is_unary = !self.target.is_grpc() || matches!(self.target, Target::Rpc(_));
        if self.body.is_some() && is_unary && !self.awaits_invitation {
            let _ = timeout(PATIENCE, async { while let Ok(Some(_)) = self.next().await {} }).await;
        }
    }

    /// The outcome of a write that never reached the node. If the refusal is a passing one, an earlier
    /// attempt with the same request id may have got through.
    pub fn outcome_if_refused(&self, code: Code) -> Outcome {
        let passing = matches!(code, Code::Overloaded | Code::Unavailable);
        if passing && (self.request_id.possible || self.body.is_some()) {
            Outcome::Unknown
        } else {
            Outcome::NotApplied
        }
    }
}

fn too_large(limit: usize) -> Error {
    Error::too_large(format!("the request is over its limit of {} MiB", limit >> 20))
}

/// Appends to `plain` in steps, so that a small body that inflates to a huge one stops at the limit.
fn inflate(encoding: &str, packed: &[u8], plain: &mut Vec<u8>, limit: usize, ticket: &mut Ticket) -> Result<()> {
    let broken = |error| Error::invalid_argument(format!("the body is not valid {encoding}: {error}"));
    let mut reader: Box<dyn Read> = match encoding.to_ascii_lowercase().as_str() {
        "gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        "zstd" => Box::new(zstd::Decoder::with_buffer(packed).map_err(broken)?),
        _ => return Err(Error::invalid_argument("a body may be compressed with gzip or zstd only")),
    };
    let end = plain.len() + limit;
    loop {
        match reader.by_ref().take(INFLATE_STEP).read_to_end(plain).map_err(broken)? {
            0 => return Ok(()),
            _ if plain.len() > end => return Err(too_large(limit).at("once decompressed")),
            added => ticket.add_bytes(added)?,
        }
    }
}

/// Tells, without keeping or parsing a JSON body, that it has no `request_id`.
struct IdWatch {
    possible: bool,
    /// The end of what was seen, since the name may span two chunks.
    tail: Vec<u8>,
}

impl IdWatch {
    /// The name, and the escapes that could spell one of its characters.
    const SIGNS: [&[u8]; 4] = [b"request_id", b"\\u005", b"\\u006", b"\\u007"];
    const OVERLAP: usize = Self::SIGNS[0].len() - 1;

    fn see(&mut self, chunk: &[u8]) {
        if self.possible {
            return;
        }
        self.tail.extend_from_slice(&chunk[..chunk.len().min(Self::OVERLAP)]);
        let has_sign = |bytes: &[u8]| Self::SIGNS.iter().any(|sign| memmem::find(bytes, sign).is_some());
        self.possible = has_sign(&self.tail) || has_sign(chunk);
        let seen = if chunk.len() > Self::OVERLAP { chunk } else { &self.tail };
        self.tail = seen[seen.len().saturating_sub(Self::OVERLAP)..].to_vec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_id_is_seen_however_the_body_is_cut() {
        for (body, expected) in [
            (r#"{"ops": [], "request_id": "a"}"#, true),
            (r#"{"ops": [], "request\u005Fid": "a"}"#, true),
            (r#"{"ops": [{"upsert": {"request": "_id \u00e9"}}]}"#, false),
        ] {
            for size in 1..=body.len() {
                let mut watch = IdWatch { possible: false, tail: Vec::new() };
                body.as_bytes().chunks(size).for_each(|chunk| watch.see(chunk));
                assert_eq!(watch.possible, expected, "{body} in chunks of {size}");
            }
        }
    }
}
