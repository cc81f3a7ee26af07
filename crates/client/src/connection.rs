//! The client's connections: one for each node, made at first use and made again when it breaks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use lockstep_model::{Error, Result, limits, quoted};
use lockstep_proto::v1::lockstep_client::LockstepClient;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic_health::pb::health_client::HealthClient;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A request may rightly take minutes, so a frozen node is told from a busy one by pings, not by a deadline.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);
const WINDOW_BYTES: u32 = 8 << 20;
/// Where Debian, Red Hat and macOS keep the certificates that the system trusts.
const SYSTEM_CERTIFICATES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

/// How a [`Client`] connects, and how long it keeps trying.
#[derive(Clone)]
pub struct Options {
    /// A bearer token.
    pub token: Option<String>,
    /// The PEM certificates to trust at `https` addresses. Default: the system's.
    pub ca_certificate: Option<Vec<u8>>,
    /// How long a request is retried after its first failure. Default: 30 seconds.
    pub retry_for: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { token: None, ca_certificate: None, retry_for: Duration::from_secs(30) }
    }
}

/// A handle to a cluster. Clones share their connections, and any number of requests may run at once.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub nodes: Vec<Node>,
    /// The node that the next request tries first.
    pub current: AtomicUsize,
    /// Whether any node was ever reached. Until then, a wrong address is likelier than a restart.
    pub reached: AtomicBool,
    pub retry_for: Duration,
}

pub(crate) struct Node {
    pub url: String,
    pub stub: Stub,
    pub health: HealthClient<Channel>,
}

pub(crate) type Stub = LockstepClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub(crate) struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

impl Client {
    /// A client of the nodes at `urls`, which are separated by commas. Must be called inside a Tokio runtime.
    pub fn new(urls: &str) -> Result<Self> {
        Self::with_options(urls, Options::default())
    }

    /// As [`Client::new`], with a token, certificates or another patience.
    pub fn with_options(urls: &str, options: Options) -> Result<Self> {
        let header =
            options.token.as_ref().map(|token| AsciiMetadataValue::try_from(format!("Bearer {}", token.trim())));
        let mut header =
            header.transpose().map_err(|_| Error::invalid_argument("the token must be printable ASCII"))?;
        header.iter_mut().for_each(|header| header.set_sensitive(true));
        let mut nodes = Vec::new();
        for url in urls.split(',').map(str::trim).filter(|url| !url.is_empty()) {
            let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
            let channel = endpoint(&url, &options).map_err(|error| error.at(quoted(&url)))?.connect_lazy();
            let health = HealthClient::new(channel.clone());
            let stub = LockstepClient::with_interceptor(channel, Bearer(header.clone()));
            nodes.push(Node { url, health, stub: stub.max_decoding_message_size(2 * limits::REPLY_BYTES) });
        }
        if nodes.is_empty() {
            return Err(Error::invalid_argument("give at least one URL, such as http://127.0.0.1:7400"));
        }
        Ok(Self(Arc::new(Shared { nodes, current: 0.into(), reached: false.into(), retry_for: options.retry_for })))
    }
}

fn endpoint(url: &str, options: &Options) -> Result<Endpoint> {
    let not_a_url = || Error::invalid_argument("expected a URL such as http://127.0.0.1:7400");
    let endpoint = Endpoint::from_shared(url.to_owned())
        .map_err(|_| not_a_url())?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES);
    match endpoint.uri().scheme_str() {
        Some("http") => Ok(endpoint),
        Some("https") => {
            let system = || SYSTEM_CERTIFICATES.iter().find_map(|path| std::fs::read(path).ok());
            let trusted = options.ca_certificate.clone().or_else(system);
            let trusted =
                trusted.ok_or_else(|| Error::invalid_argument("this system has no certificates; give a CA's"))?;
            let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(trusted)).timeout(CONNECT_TIMEOUT);
            endpoint.tls_config(tls).map_err(|_| Error::invalid_argument("the CA certificate is not valid PEM"))
        }
        _ => Err(not_a_url()),
    }
}
