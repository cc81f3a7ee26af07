//! The real network: each connection is one gRPC stream on a TCP connection of its own, with mutual TLS if asked.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::{BoxFuture, select_ok};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use lockstep_model::{FeatureLevel, NodeId};
use lockstep_proto::peer::Packet;
use lockstep_proto::peer::peer_client::PeerClient;
use lockstep_proto::peer::peer_server::{Peer, PeerServer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tonic::metadata::MetadataMap;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tonic::{Code, Request, Response, Status, Streaming};

use super::resolver::Resolver;
use super::{Accepted, Acceptor, Hello, Lane, Network, Packets};
use crate::error::storage;
use crate::{CallError, Error, TlsFiles};

/// The version of the peer protocol that this build speaks. What is added within it goes by the feature level.
pub const PROTOCOL_VERSION: u32 = 1;

const PROTOCOL_HEADER: &str = "lockstep-protocol";
const LEVEL_HEADER: &str = "lockstep-level";
const FROM_HEADER: &str = "lockstep-from";
const TO_HEADER: &str = "lockstep-to";
const LANE_HEADER: &str = "lockstep-lane";
/// HTTP/2 flow control. It also bounds what a small call can find ahead of it.
const WINDOW_BYTES: u32 = 4 << 20;
/// Frees the streams of peers that vanished without closing them.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

pub struct GrpcNetwork {
    address: SocketAddr,
    /// Taken by `serve`, so that the port is free once serving ends. Until then it belongs to no runtime.
    listener: Mutex<Option<std::net::TcpListener>>,
    resolver: Resolver,
    tls: Option<(ClientTlsConfig, ServerTlsConfig)>,
}

impl GrpcNetwork {
    pub async fn bind(address: SocketAddr, tls: Option<&TlsFiles>) -> Result<Self, Error> {
        let listener = TcpListener::bind(address).await;
        Self::from_listener(
            listener.map_err(|error| Error::Invalid(format!("cannot listen on {address}: {error}")))?,
            tls,
        )
    }

    pub fn from_listener(listener: TcpListener, tls: Option<&TlsFiles>) -> Result<Self, Error> {
        let cannot_listen = |error| Error::Invalid(format!("cannot listen: {error}"));
        let address = listener.local_addr().map_err(cannot_listen)?;
        let listener = Mutex::new(Some(listener.into_std().map_err(cannot_listen)?));
        Ok(Self { address, listener, resolver: Resolver::default(), tls: tls.map(load_tls).transpose()? })
    }
}

impl Network for GrpcNetwork {
    fn address(&self) -> String {
        self.address.to_string()
    }

    fn dial(&self, address: &str, hello: Hello, packets: Packets) -> BoxFuture<'static, Result<Accepted, CallError>> {
        let (resolver, address) = (self.resolver.clone(), address.to_owned());
        let (tls, request) = (self.tls.as_ref().map(|(client, _)| client.clone()), request(&hello, packets));
        Box::pin(async move {
            let found = resolver.resolve(&address).await.map_err(CallError::NotDelivered)?;
            let attempts = Vec::from_iter(found.into_iter().map(|at| connect(&address, at, tls.as_ref()).boxed()));
            let connected = select_ok(attempts).await.map(|(channel, _others)| channel);
            let channel = connected.map_err(|error| CallError::NotDelivered(with_causes(&error)))?;
            match PeerClient::new(channel).exchange(request).await {
                Ok(response) => {
                    Ok(Accepted { level: level(response.metadata()), packets: until_error(response.into_inner()) })
                }
                Err(status) if status.code() == Code::FailedPrecondition => {
                    Err(CallError::Refused(status.message().into()))
                }
                Err(status) => Err(CallError::NotDelivered(status.message().into())),
            }
        })
    }

    /// It never goes by an earlier look-up, since the node may be running at a new address.
    fn is_vacant(&self, address: &str) -> BoxFuture<'static, bool> {
        let connecting = TcpStream::connect(address.to_owned());
        connecting.map(|result| result.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)).boxed()
    }

    fn serve(&self, acceptor: Acceptor) -> Result<BoxFuture<'static, ()>, Error> {
        let mut server = Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(1 << 20)
            .http2_keepalive_interval(Some(KEEP_ALIVE));
        if let Some((_, tls)) = &self.tls {
            let invalid = |error| Error::Invalid(format!("the peer TLS files are not usable: {}", with_causes(&error)));
            server = server.tls_config(tls.clone()).map_err(invalid)?;
        }
        let used = || Error::Invalid(format!("the listener on {} has served a host already", self.address));
        let listener = self.listener.lock().take().ok_or_else(used)?;
        Ok(Box::pin(async move {
            // Only here, so that it is the host's runtime that hears of connections.
            let incoming = match TcpListener::from_std(listener) {
                Ok(listener) => TcpIncoming::from(listener).with_nodelay(Some(true)),
                Err(error) => return tracing::error!(%error, "the peer listener failed"),
            };
            if let Err(error) = server.serve_with_incoming(PeerServer::new(PeerService(acceptor)), incoming).await {
                tracing::error!(error = with_causes(&error), "the peer listener failed");
            }
        }))
    }
}

struct PeerService(Acceptor);

#[tonic::async_trait]
impl Peer for PeerService {
    type ExchangeStream = BoxStream<'static, Result<Packet, Status>>;

    async fn exchange(&self, request: Request<Streaming<Packet>>) -> Result<Response<Self::ExchangeStream>, Status> {
        let hello = hello(request.metadata())?;
        let accepted = self.0.accept(hello, until_error(request.into_inner())).map_err(|error| match error {
            CallError::Refused(why) => Status::failed_precondition(why),
            CallError::NotDelivered(why) | CallError::Unknown(why) => Status::not_found(why),
        })?;
        let mut response = Response::new(accepted.packets.map(Ok).boxed());
        response.metadata_mut().insert(LEVEL_HEADER, accepted.level.0.into());
        Ok(response)
    }
}

/// `at` is one of the addresses of `name`, which is `host:port`. The peer's certificate must be for that host.
async fn connect(
    name: &str,
    at: SocketAddr,
    tls: Option<&ClientTlsConfig>,
) -> Result<Channel, tonic::transport::Error> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let mut endpoint = Endpoint::from_shared(format!("{scheme}://{at}"))?
        .tcp_nodelay(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES);
    if let Some(tls) = tls {
        let host = name.rsplit_once(':').map_or(name, |(host, _)| host).trim_matches(['[', ']']);
        endpoint = endpoint.tls_config(tls.clone().domain_name(host))?;
    }
    endpoint.connect().await
}

fn request(hello: &Hello, packets: Packets) -> Request<impl futures::Stream<Item = Packet> + Send + use<>> {
    let mut request = Request::new(packets);
    let headers = request.metadata_mut();
    headers.insert(PROTOCOL_HEADER, PROTOCOL_VERSION.into());
    headers.insert(LEVEL_HEADER, hello.level.0.into());
    headers.insert(FROM_HEADER, hello.from.0.into());
    headers.insert(LANE_HEADER, (hello.lane as u32).into());
    if let Some(to) = hello.to {
        headers.insert(TO_HEADER, to.0.into());
    }
    request
}

fn hello(headers: &MetadataMap) -> Result<Hello, Status> {
    let version = number(headers, PROTOCOL_HEADER).unwrap_or(0);
    if version != PROTOCOL_VERSION {
        return Err(Status::failed_precondition(format!(
            "this node speaks peer protocol {PROTOCOL_VERSION}, not {version}"
        )));
    }
    let lane = number::<usize>(headers, LANE_HEADER).and_then(|lane| Lane::ALL.get(lane));
    let (Some(from), Some(&lane)) = (number(headers, FROM_HEADER).map(NodeId), lane) else {
        return Err(Status::invalid_argument("the caller names no node or no lane"));
    };
    Ok(Hello { from, to: number(headers, TO_HEADER).map(NodeId), lane, level: level(headers) })
}

fn level(headers: &MetadataMap) -> FeatureLevel {
    number(headers, LEVEL_HEADER).map_or(FeatureLevel::FIRST, FeatureLevel)
}

fn number<T: std::str::FromStr>(headers: &MetadataMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

fn until_error(packets: Streaming<Packet>) -> Packets {
    stream::unfold(packets, |mut packets| async { Some((packets.message().await.ok()??, packets)) }).boxed()
}

#[allow(clippy::disallowed_methods, reason = "only a real network has certificates")]
fn load_tls(files: &TlsFiles) -> Result<(ClientTlsConfig, ServerTlsConfig), Error> {
    let read = |path| std::fs::read(path).map_err(|error| storage(path, error));
    let identity = Identity::from_pem(read(files.certificate.as_path())?, read(&files.key)?);
    let authority = Certificate::from_pem(read(&files.authority)?);
    let client = ClientTlsConfig::new().identity(identity.clone()).ca_certificate(authority.clone());
    Ok((client, ServerTlsConfig::new().identity(identity).client_ca_root(authority)))
}

/// An error with its causes, since `tonic`'s own message is just "transport error".
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut parts: Vec<_> = std::iter::successors(Some(error), |error| error.source()).map(|e| e.to_string()).collect();
    parts.dedup();
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_that_names_no_level_has_the_first() {
        let sent = Hello { from: NodeId(4), to: None, lane: Lane::Log, level: FeatureLevel::SECOND };
        let mut request = request(&sent, stream::empty().boxed());
        assert_eq!(hello(request.metadata()).unwrap().level, FeatureLevel::SECOND);
        request.metadata_mut().remove(LEVEL_HEADER);
        assert_eq!(hello(request.metadata()).unwrap().level, FeatureLevel::FIRST);
    }
}
