//! The connections between simulated nodes. Each keeps its packets in order, and loses some only by ending.
//!
//! A cut holds packets back and closes nothing, as a real one does, so what was sent during it may arrive after it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use lockstep_consensus::{Accepted, Acceptor, CallError, Error, Hello, Packets};
use lockstep_model::FeatureLevel;
use lockstep_proto::peer::Packet;
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use xxhash_rust::xxh3::Xxh3Default;

use super::machine::Life;
use super::world::Clock;
use crate::flow::{Flow, Passage};
use crate::history::Micros;

pub fn address_of(node: usize) -> String {
    format!("n{node}:7401")
}

fn node_at(address: &str) -> Option<usize> {
    address.strip_prefix('n')?.split(':').next()?.parse().ok()
}

/// A handle, cheap to clone.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

struct State {
    clock: Clock,
    rng: StdRng,
    /// The longest that a packet takes when nothing is wrong, beside the tick.
    jitter: Micros,
    last_id: u64,
    connections: BTreeMap<u64, [End; 2]>,
    /// The ends that have something on its way, by their node.
    awaited: BTreeSet<(usize, EndId)>,
    listeners: BTreeMap<usize, Listener>,
    /// The machines that answer nothing, not even with a reset.
    silent: BTreeSet<usize>,
    impairments: BTreeMap<u64, Impairment>,
    /// Of every packet that has arrived, and when.
    hash: Xxh3Default,
}

type Impairment = Box<dyn Fn(Flow) -> Passage + Send>;
/// A connection, and [`DIALLER`] or the other side.
type EndId = (u64, usize);
const DIALLER: usize = 0;

struct End {
    node: usize,
    /// `None` until a dial is accepted, and after its process has ended.
    inbox: Option<UnboundedSender<Message>>,
    /// Each with the earliest time at which it arrives.
    on_the_way: VecDeque<(Micros, Message)>,
}

enum Message {
    Dial(Hello),
    Answer(Result<FeatureLevel, CallError>),
    Packet(Packet),
    Close,
}

type Listener = UnboundedSender<(EndId, Hello, UnboundedReceiver<Message>)>;

impl Network {
    pub fn new(clock: Clock, jitter: Duration, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            clock,
            rng: StdRng::seed_from_u64(seed),
            jitter: jitter.as_micros() as Micros,
            last_id: 0,
            connections: BTreeMap::new(),
            awaited: BTreeSet::new(),
            listeners: BTreeMap::new(),
            silent: BTreeSet::new(),
            impairments: BTreeMap::new(),
            hash: Xxh3Default::new(),
        })))
    }

    /// The network as a process that starts on `node` sees it.
    pub fn attach(&self, node: usize, life: Arc<Life>) -> Interface {
        self.0.lock().silent.remove(&node);
        Interface { network: self.clone(), node, life }
    }

    /// The process on `node` has ended. Unless the machine is silent, its peers are told at once.
    pub fn detach(&self, node: usize, is_silent: bool) {
        let mut state = self.0.lock();
        state.listeners.remove(&node);
        if is_silent {
            state.silent.insert(node);
        }
        for end in state.ends_on(node) {
            if state.end(end).and_then(|end| end.inbox.take()).is_some() {
                state.lose_some(opposite(end));
                if !is_silent {
                    state.send(end, Message::Close);
                }
            }
        }
    }

    pub fn drop_connections(&self, node: usize) {
        let mut state = self.0.lock();
        for end in state.ends_on(node).into_iter().flat_map(|end| [end, opposite(end)]) {
            state.lose_some(opposite(end));
            state.send(end, Message::Close);
        }
    }

    /// Affects some flows until `until` has finished.
    pub async fn impair(&self, passage: Passage, affects: impl Fn(Flow) -> bool + Send + 'static, until: impl Future) {
        let id = self.0.lock().next_id();
        self.0.lock().impairments.insert(id, Box::new(move |flow| if affects(flow) { passage } else { Passage::Open }));
        until.await;
        self.0.lock().impairments.remove(&id);
    }

    /// Hands `node` all that has reached it by now.
    pub fn deliver_to(&self, node: usize) {
        let mut state = self.0.lock();
        if !state.silent.contains(&node) {
            let ends: Vec<_> = state.awaited.range((node, (0, 0))..(node + 1, (0, 0))).map(|&(_, end)| end).collect();
            for end in ends {
                if state.deliver(end).is_none() {
                    state.awaited.remove(&(node, end));
                }
            }
        }
    }

    pub fn hash(&self) -> u64 {
        self.0.lock().hash.digest()
    }
}

fn opposite((connection, side): EndId) -> EndId {
    (connection, 1 - side)
}

impl State {
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn end(&mut self, (connection, side): EndId) -> Option<&mut End> {
        Some(&mut self.connections.get_mut(&connection)?[side])
    }

    fn ends_on(&self, node: usize) -> Vec<EndId> {
        let sides = self.connections.iter().flat_map(|(&id, ends)| [0, 1].map(|side| (ends[side].node, (id, side))));
        sides.filter(|&(on, _)| on == node).map(|(_, end)| end).collect()
    }

    fn flow_to(&self, (connection, side): EndId) -> Option<Flow> {
        let ends = self.connections.get(&connection)?;
        Some(Flow { from: ends[1 - side].node, to: ends[side].node, dialler: ends[DIALLER].node })
    }

    fn is_cut(&self, flow: Flow) -> bool {
        self.impairments.values().any(|impairment| matches!(impairment(flow), Passage::Cut))
    }

    /// Loses the last few of the messages on their way to an end. Nothing may follow them but the close.
    fn lose_some(&mut self, (connection, side): EndId) {
        if let Some(ends) = self.connections.get_mut(&connection) {
            let messages = &mut ends[side].on_the_way;
            messages.truncate(self.rng.random_range(0..=messages.len()));
        }
    }

    fn send(&mut self, from: EndId, message: Message) {
        let to = opposite(from);
        let Some(flow) = self.flow_to(to) else { return };
        let mut arrival = self.clock.now() + self.rng.random_range(0..=self.jitter);
        for impairment in self.impairments.values() {
            if let Passage::Delayed(delay) = impairment(flow) {
                arrival += delay.as_micros() as Micros;
            }
        }
        self.end(to).into_iter().zip([message]).for_each(|(end, message)| end.on_the_way.push_back((arrival, message)));
        self.awaited.insert((flow.to, to));
    }

    /// `None` once nothing more is on its way to that end.
    fn deliver(&mut self, id: EndId) -> Option<()> {
        let (flow, now) = (self.flow_to(id)?, self.clock.now());
        let is_cut = self.is_cut(flow);
        while self.end(id)?.on_the_way.front()?.0 <= now && !is_cut {
            let (_, message) = self.end(id)?.on_the_way.pop_front()?;
            (now, id).hash(&mut self.hash);
            if let Message::Packet(Packet { frames, .. }) = &message {
                frames.iter().for_each(|frame| (frame.call, frame.kind, &frame.body).hash(&mut self.hash));
            }
            let is_taken = match message {
                Message::Close => return self.connections.remove(&id.0).and(None),
                Message::Dial(hello) => {
                    let (inbox, messages) = unbounded_channel();
                    self.end(id)?.inbox = Some(inbox);
                    self.listeners.get(&flow.to).is_some_and(|listener| listener.send((id, hello, messages)).is_ok())
                }
                message => self.end(id)?.inbox.as_ref().is_some_and(|inbox| inbox.send(message).is_ok()),
            };
            if !is_taken {
                self.send(id, Message::Close);
            }
        }
        Some(())
    }
}

/// One process's way into the network.
#[derive(Clone)]
pub struct Interface {
    network: Network,
    node: usize,
    life: Arc<Life>,
}

/// The sending half of one end. Dropping it closes the connection.
struct Sender {
    interface: Interface,
    end: EndId,
}

impl Sender {
    fn send(&self, message: Message) {
        if !self.interface.life.is_over() {
            self.interface.network.0.lock().send(self.end, message);
        }
    }

    async fn send_all(self, mut packets: Packets) {
        while let Some(packet) = packets.next().await {
            self.send(Message::Packet(packet));
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.send(Message::Close);
    }
}

fn packets_of(mut messages: UnboundedReceiver<Message>) -> Packets {
    let packet = |message| if let Some(Message::Packet(packet)) = message { Some(packet) } else { None };
    stream::poll_fn(move |context| messages.poll_recv(context).map(packet)).boxed()
}

impl lockstep_consensus::Network for Interface {
    fn address(&self) -> String {
        address_of(self.node)
    }

    fn dial(&self, address: &str, hello: Hello, packets: Packets) -> BoxFuture<'static, Result<Accepted, CallError>> {
        let refused = CallError::NotDelivered("connection refused".into());
        let (to, interface) = (node_at(address), self.clone());
        let dial = async move {
            let (inbox, mut messages) = unbounded_channel();
            let ends = [(interface.node, Some(inbox)), (to.ok_or_else(|| refused.clone())?, None)];
            let ends = ends.map(|(node, inbox)| End { node, inbox, on_the_way: VecDeque::new() });
            let id = interface.network.0.lock().next_id();
            interface.network.0.lock().connections.insert(id, ends);
            let sender = Sender { interface, end: (id, DIALLER) };
            sender.send(Message::Dial(hello));
            let Some(Message::Answer(answer)) = messages.recv().await else { return Err(refused) };
            let level = answer?;
            tokio::spawn(sender.send_all(packets));
            Ok(Accepted { level, packets: packets_of(messages) })
        };
        dial.boxed()
    }

    fn is_vacant(&self, address: &str) -> BoxFuture<'static, bool> {
        let (state, dialler) = (self.network.0.lock(), self.node);
        let is_vacant = node_at(address).is_some_and(|node| {
            let is_cut = |from, to| state.is_cut(Flow { from, to, dialler });
            let is_heard = !(state.silent.contains(&node) || is_cut(dialler, node) || is_cut(node, dialler));
            is_heard && !state.listeners.contains_key(&node)
        });
        futures::future::ready(is_vacant).boxed()
    }

    fn serve(&self, acceptor: Acceptor) -> Result<BoxFuture<'static, ()>, Error> {
        let ((listener, mut dials), interface) = (unbounded_channel(), self.clone());
        self.network.0.lock().listeners.insert(self.node, listener);
        let serve = async move {
            while let Some((end, hello, messages)) = dials.recv().await {
                let sender = Sender { interface: interface.clone(), end };
                match acceptor.accept(hello, packets_of(messages)) {
                    Ok(Accepted { level, packets }) => {
                        sender.send(Message::Answer(Ok(level)));
                        tokio::spawn(sender.send_all(packets));
                    }
                    Err(error) => sender.send(Message::Answer(Err(error))),
                }
            }
        };
        Ok(serve.boxed())
    }
}
