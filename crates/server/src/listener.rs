//! Accepts client connections, and speaks HTTP/1.1 or HTTP/2 on each, with or without TLS.
//!
//! Invariant: connections are bounded in number, and one that is silent or stuck is closed in bounded time.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::coalesce::coalesced;
use crate::gate::Gate;
use crate::repoll::repolled;
use crate::tls::Tls;

/// How long a client may take over a handshake or its first request, leave a ping unanswered, or leave a reply unread.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long it may take to send each later HTTP/1.1 request's head. A load balancer must close an idle connection
/// first, or it may send a request just as the node closes it, and most do so after 60 to 90 seconds.
const IDLE_PATIENCE: Duration = Duration::from_secs(120);
/// How long a connection that was opened just before a stop may take to send its request.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(250);
/// How every HTTP/2 connection begins, and no HTTP/1.1 method.
const HTTP2_OPENING: &[u8] = b"PRI";
const HEAD_BYTES: u32 = 64 << 10;
const STREAMS: u32 = 1024;
const WINDOW_BYTES: u32 = 4 << 20;

pub struct Listener {
    gate: Arc<Gate>,
    tls: Option<Arc<Tls>>,
    stop: CancellationToken,
    http: auto::Builder<TokioExecutor>,
}

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

impl Listener {
    pub fn new(gate: Arc<Gate>, tls: Option<Arc<Tls>>, stop: CancellationToken) -> Arc<Self> {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_PATIENCE).max_buf_size(4 * HEAD_BYTES as usize);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(PATIENCE)
            .keep_alive_timeout(PATIENCE)
            .max_header_list_size(HEAD_BYTES)
            .max_concurrent_streams(STREAMS)
            .max_pending_accept_reset_streams(STREAMS as usize)
            .max_frame_size(256 << 10)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        Arc::new(Self { gate, tls, stop, http })
    }

    /// Serves until `stop`, and returns once the requests in flight have been answered.
    pub async fn run(self: Arc<Self>, socket: TcpListener, max_connections: u32) {
        let places = Arc::new(Semaphore::new(max_connections as usize));
        self.stop.run_until_cancelled(self.accept(&socket, &places)).await;
        drop(socket);
        let _all_closed = places.acquire_many(max_connections).await;
    }

    async fn accept(self: &Arc<Self>, socket: &TcpListener, places: &Arc<Semaphore>) {
        let open = metrics::gauge!("lockstep_client_connections");
        while let Ok(place) = places.clone().acquire_owned().await {
            let stream = match socket.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let (listener, open) = (self.clone(), open.clone());
            tokio::spawn(async move {
                open.increment(1);
                if let Err(error) = listener.connect(stream).await {
                    tracing::debug!(%error, "a client connection failed");
                }
                open.decrement(1);
                drop(place);
            });
        }
    }

    async fn connect(&self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(PATIENCE))?;
        match &self.tls {
            Some(tls) => self.converse(timeout(PATIENCE, tls.acceptor().accept(stream)).await??).await,
            None => self.converse(stream).await,
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> io::Result<()> {
        let mut stream = BufReader::with_capacity(HTTP2_OPENING.len(), stream);
        let is_http2 = tokio::select! {
            opening = stream.fill_buf() => opening? == HTTP2_OPENING,
            () = self.time_to_close(|| false) => return Ok(()),
        };
        // HTTP/1.1 has one reply at a time, and so nothing to coalesce.
        if !is_http2 {
            return repolled(self.exchange(stream)).await;
        }
        let (stream, sending) = coalesced(stream);
        let sending = AbortOnDropHandle::new(tokio::spawn(sending));
        let ended = self.exchange(stream).await;
        timeout(PATIENCE, sending).await???;
        ended
    }

    async fn exchange(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> io::Result<()> {
        let used = AtomicBool::new(false);
        let service = service_fn(|request| {
            used.store(true, Ordering::Relaxed);
            Box::pin(self.gate.clone().handle(request))
        });
        let mut connection = pin!(self.http.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            ended = &mut connection => return ended.map_err(io::Error::other),
            () = self.time_to_close(|| used.load(Ordering::Relaxed)) => connection.as_mut().graceful_shutdown(),
        }
        // A client that never sent a request may not finish the farewell either.
        let ended = match timeout(FIRST_REQUEST_GRACE, &mut connection).await {
            Ok(ended) => ended,
            Err(_) if used.load(Ordering::Relaxed) => connection.await,
            Err(_) => Ok(()),
        };
        ended.map_err(io::Error::other)
    }

    async fn time_to_close(&self, has_had_a_request: impl Fn() -> bool) {
        let stopped = timeout(PATIENCE, self.stop.cancelled()).await.is_ok();
        match has_had_a_request() {
            true => self.stop.cancelled().await,
            false if stopped => sleep(FIRST_REQUEST_GRACE).await,
            false => {}
        }
    }
}
