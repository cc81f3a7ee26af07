//! Sends the replies that are ready together in one system call.
//!
//! HTTP/2 flushes after every reply of more than a few hundred bytes, and for a small request that write is the
//! dearest step. Here it writes into a pipe, which is emptied once the thread's other ready tasks have had a turn.

use std::io;

use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

const PIPE_BYTES: usize = 64 << 10;

/// The stream to use in place of `stream`, and the work that sends what is written to it, until it is dropped.
pub fn coalesced(
    stream: impl AsyncRead + AsyncWrite + Send,
) -> (impl AsyncRead + AsyncWrite + Unpin + Send, impl Future<Output = io::Result<()>> + Send) {
    let ((reader, writer), (inlet, outlet)) = (tokio::io::split(stream), tokio::io::duplex(PIPE_BYTES));
    (tokio::io::join(reader, inlet), send(outlet, writer))
}

async fn send(mut outlet: DuplexStream, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
    // The buffer starts empty and doubles with use, so that an idle connection holds little.
    let mut bytes = Vec::new();
    while outlet.read_buf(&mut bytes).await? > 0 {
        tokio::task::yield_now().await;
        while bytes.len() < PIPE_BYTES && matches!(outlet.read_buf(&mut bytes).now_or_never(), Some(Ok(1..))) {}
        writer.write_all(&bytes).await?;
        writer.flush().await?;
        bytes.clear();
    }
    writer.shutdown().await
}
