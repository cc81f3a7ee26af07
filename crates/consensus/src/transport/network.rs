//! What the transport needs from a network: to open a stream of packets each way between two nodes.
//!
//! Invariant: a connection delivers a prefix of the packets sent on it, whole and in order.

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use lockstep_model::{FeatureLevel, NodeId};
use lockstep_proto::peer::Packet;

use super::{Acceptor, Lane};
use crate::{CallError, Error};

/// One direction of a connection. A stream that ends is a closed connection.
pub type Packets = BoxStream<'static, Packet>;

/// What a node says of itself when it dials.
#[derive(Clone, Debug)]
pub struct Hello {
    pub from: NodeId,
    /// The node that it expects there, if it expects one.
    pub to: Option<NodeId>,
    pub lane: Lane,
    /// Of its build.
    pub level: FeatureLevel,
}

/// The answer to a [`Hello`].
pub struct Accepted {
    /// Of the answering node's build.
    pub level: FeatureLevel,
    pub packets: Packets,
}

/// One node's end of a network.
pub trait Network: Send + Sync + 'static {
    /// Where it listens.
    fn address(&self) -> String;

    /// Hands `hello` and `packets` to the [`Acceptor`] at `address`, and gives its answer. The caller sets the
    /// deadline, and adds the address to an error's message.
    fn dial(&self, address: &str, hello: Hello, packets: Packets) -> BoxFuture<'static, Result<Accepted, CallError>>;

    /// Whether the machine at `address` answers that nothing listens there. The caller sets the deadline.
    fn is_vacant(&self, address: &str) -> BoxFuture<'static, bool>;

    /// Serves until the future is dropped. One network serves one host, once.
    fn serve(&self, acceptor: Acceptor) -> Result<BoxFuture<'static, ()>, Error>;
}
