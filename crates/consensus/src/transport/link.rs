//! Keeps the connections to one peer open, and knows whether it is up.
//!
//! Invariant: a peer is down only after a dial failed or its pings went unanswered. A connection that
//! merely drops is dialled again first, so a killed peer is noticed at once and a live one is not blamed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures::future::{select_all, try_join_all};
use lockstep_model::{FeatureLevel, NodeId};
use lockstep_proto::peer::request::Kind;
use prost::Message;
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Connection, Lane, LocalNode, Route, raft_frame};
use crate::CallError;
use crate::raft::wire;

pub struct Link {
    pub node: NodeId,
    pub address: String,
    state: watch::Sender<LinkState>,
    /// Ticks since the last pong.
    silence: AtomicU32,
    redial: Notify,
    closed: CancellationToken,
}

enum LinkState {
    Dialling,
    /// One connection for each of [`Lane::ALL`].
    Up(Vec<Arc<Connection>>),
    Down(CallError),
}

impl LinkState {
    fn hang_up(&self) {
        if let Self::Up(connections) = self {
            connections.iter().for_each(|connection| connection.closed.cancel());
        }
    }
}

impl Link {
    pub fn open(local: Arc<LocalNode>, node: NodeId, address: &str) -> Arc<Self> {
        let link = Arc::new(Self {
            node,
            address: address.into(),
            state: watch::Sender::new(LinkState::Dialling),
            silence: AtomicU32::new(0),
            redial: Notify::new(),
            closed: local.closed.child_token(),
        });
        let kept = link.clone();
        local.env.clone().spawn(async move {
            kept.closed.run_until_cancelled(kept.keep_open(&local)).await;
            kept.state
                .send_replace(LinkState::Down(CallError::NotDelivered(format!("{} is not in use", kept.address))));
        });
        link
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.state.borrow().hang_up();
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.state.borrow(), LinkState::Up(_))
    }

    pub fn is_down(&self) -> bool {
        matches!(*self.state.borrow(), LinkState::Down(_))
    }

    /// The feature level of the peer's build, while it is up.
    pub fn level(&self) -> Option<FeatureLevel> {
        match &*self.state.borrow() {
            LinkState::Up(connections) => connections.iter().map(|connection| connection.level).min(),
            LinkState::Dialling | LinkState::Down(_) => None,
        }
    }

    pub fn drop_if_too_old(&self, local: &LocalNode) {
        if let Some(Err(refusal)) = self.level().map(|level| local.check_level(Some(self.node), level)) {
            self.set_down(refusal).hang_up();
        }
    }

    pub async fn wait_up(&self) {
        self.state.subscribe().wait_for(|state| matches!(state, LinkState::Up(_))).await.ok();
    }

    /// Waits out a first dial, and fails at once while the peer is down.
    pub async fn connection(&self, lane: Lane) -> Result<Arc<Connection>, CallError> {
        loop {
            let mut changes = match &*self.state.borrow() {
                LinkState::Up(connections) => return Ok(connections[lane as usize].clone()),
                LinkState::Down(error) => return Err(error.clone()),
                LinkState::Dialling => self.state.subscribe(),
            };
            changes.changed().await.ok();
        }
    }

    pub async fn ask<R: Message + Default>(&self, route: Route, lane: Lane, kind: Kind) -> Result<R, CallError> {
        Ok(wire::decode(self.connection(lane).await?.call(raft_frame(route, kind)).await?)?)
    }

    /// The peer has just dialled us, so it is probably back.
    pub fn greeted(&self) {
        if self.is_down() {
            self.redial.notify_one();
        }
    }

    pub fn heard(&self) {
        self.silence.store(0, Ordering::Relaxed);
    }

    /// Counts a tick of silence, and hangs up after `limit` of them.
    pub fn tick(&self, limit: u32) {
        if !self.is_up() || self.silence.fetch_add(1, Ordering::Relaxed) < limit {
            return;
        }
        let silent = CallError::NotDelivered(format!("cannot reach {}: it does not answer", self.address));
        self.set_down(silent).hang_up();
    }

    fn set_down(&self, error: CallError) -> LinkState {
        if !self.is_down() {
            tracing::info!(node = %self.node, %error, "peer is down");
        }
        self.state.send_replace(LinkState::Down(error))
    }

    async fn keep_open(&self, local: &Arc<LocalNode>) {
        // A peer that hangs up as soon as it is dialled must not make this spin.
        let mut next_dial = local.env.now();
        loop {
            local.env.sleep_until(next_dial).await;
            next_dial = local.env.now() + local.redial / 10;
            match try_join_all(Lane::ALL.map(|lane| self.dial(local, lane))).await {
                Ok(dialled) => {
                    let (connections, _hang_up): (Vec<_>, Vec<_>) = dialled.into_iter().unzip();
                    self.heard();
                    self.state.send_replace(LinkState::Up(connections.clone()));
                    tracing::debug!(node = %self.node, address = self.address, "peer is up");
                    select_all(connections.iter().map(|connection| Box::pin(connection.closed.cancelled()))).await;
                    if self.is_up() {
                        self.state.send_replace(LinkState::Dialling);
                    }
                }
                Err(error) => {
                    if !matches!(self.set_down(error), LinkState::Down(_)) {
                        local.peer_lost.notify_one();
                    }
                    tokio::select! {
                        () = local.env.sleep(local.redial) => {}
                        () = self.redial.notified() => {}
                    }
                }
            }
        }
    }

    async fn dial(&self, local: &Arc<LocalNode>, lane: Lane) -> Result<(Arc<Connection>, DropGuard), CallError> {
        let connection = Connection::dial(local, &self.address, Some(self.node), lane).await?;
        let hang_up = connection.closed.clone().drop_guard();
        Ok((connection, hang_up))
    }
}
