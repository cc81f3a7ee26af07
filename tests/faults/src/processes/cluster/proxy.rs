//! The network between nodes. Each node advertises a port of this proxy in place of its own.
//!
//! A cut holds bytes back and closes nothing, as a real one does, so what was sent during it may arrive after it.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;

use super::socket_owner;
use crate::flow::{Flow, Passage};

type Rule = Box<dyn Fn(Flow) -> Passage + Send + Sync>;

pub struct Proxy {
    network: Arc<Network>,
    listeners: Mutex<JoinSet<()>>,
}

struct Network {
    rule: watch::Sender<Rule>,
    /// Carries the nodes whose connections must close.
    drops: broadcast::Sender<usize>,
    process_ids: Mutex<BTreeMap<usize, u32>>,
}

impl Proxy {
    pub fn new() -> Self {
        let rule = watch::Sender::<Rule>::new(Box::new(|_| Passage::Open));
        let network = Network { rule, drops: broadcast::Sender::new(64), process_ids: Mutex::default() };
        Self { network: Arc::new(network), listeners: Mutex::default() }
    }

    /// Opens a port that leads to `node`, which listens at `target`.
    pub fn open(&self, node: usize, target: SocketAddr) -> io::Result<SocketAddr> {
        let listener = std::net::TcpListener::bind((target.ip(), 0))?;
        listener.set_nonblocking(true)?;
        let (address, listener, network) =
            (listener.local_addr()?, TcpListener::from_std(listener)?, self.network.clone());
        self.listeners.lock().spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(network.clone().carry(caller, node, target));
            }
        });
        Ok(address)
    }

    /// Only connections from the processes that are named here get through.
    pub fn recognise(&self, node: usize, process_id: u32) {
        self.network.process_ids.lock().insert(node, process_id);
    }

    /// Puts `passage` on the flows that `affects` picks, and opens all others.
    pub fn impair(&self, passage: Passage, affects: impl Fn(Flow) -> bool + Send + Sync + 'static) {
        let rule = move |flow| if affects(flow) { passage } else { Passage::Open };
        drop(self.network.rule.send_replace(Box::new(rule)));
    }

    pub fn heal(&self) {
        self.impair(Passage::Open, |_| true);
    }

    pub fn drop_connections(&self, node: usize) {
        self.network.drops.send(node).ok();
    }
}

impl Network {
    async fn carry(self: Arc<Self>, mut caller: TcpStream, to: usize, target: SocketAddr) -> io::Result<()> {
        let mut callee = TcpStream::connect(target).await?;
        let inode = socket_owner::inode(caller.peer_addr()?.port(), caller.local_addr()?.port())?;
        let process_ids = self.process_ids.lock().clone();
        let (from, _) =
            process_ids.into_iter().find(|&(_, id)| socket_owner::holds(id, inode)).ok_or(io::ErrorKind::NotFound)?;
        caller.set_nodelay(true)?;
        callee.set_nodelay(true)?;

        let mut drops = self.drops.subscribe();
        let dropped = async { while drops.recv().await.is_ok_and(|node| node != from && node != to) {} };
        let (caller, callee) = (caller.split(), callee.split());
        tokio::select! {
            ended = self.pump(Flow { from, to, dialler: from }, caller.0, callee.1) => ended,
            ended = self.pump(Flow { from: to, to: from, dialler: from }, callee.0, caller.1) => ended,
            () = dropped => Ok(()),
        }
    }

    async fn pump(&self, flow: Flow, mut source: ReadHalf<'_>, mut sink: WriteHalf<'_>) -> io::Result<()> {
        let (mut rule, mut buffer) = (self.rule.subscribe(), vec![0; 64 << 10]);
        loop {
            // The end of a connection is held back like any other news.
            let length = source.read(&mut buffer).await.unwrap_or(0);
            let passable = |rule: &Rule| !matches!(rule(flow), Passage::Cut);
            let passage = rule.wait_for(passable).await.map(|rule| rule(flow)).map_err(io::Error::other)?;
            if let Passage::Delayed(delay) = passage {
                tokio::time::sleep(delay).await;
            }
            if length == 0 {
                return Ok(());
            }
            sink.write_all(&buffer[..length]).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_cut_holds_one_direction_until_it_heals_and_a_drop_closes() {
        let (proxy, listener) = (Proxy::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        proxy.recognise(1, std::process::id());
        proxy.impair(Passage::Cut, |flow| flow.from == 1);
        let mut one = TcpStream::connect(proxy.open(2, listener.local_addr().unwrap()).unwrap()).await.unwrap();
        let (mut two, _) = listener.accept().await.unwrap();
        one.write_u8(1).await.unwrap();
        two.write_u8(2).await.unwrap();
        assert_eq!(one.read_u8().await.unwrap(), 2);
        assert!(timeout(Duration::from_millis(100), two.read_u8()).await.is_err());
        proxy.heal();
        assert_eq!(two.read_u8().await.unwrap(), 1);
        proxy.drop_connections(2);
        assert!(one.read_u8().await.is_err());
    }
}
