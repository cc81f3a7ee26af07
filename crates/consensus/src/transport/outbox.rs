//! Turns messages into packets, and packets back into messages.
//!
//! Invariant: a message is delivered only once its last slice has left the outbox, so whatever is still
//! inside when the outbox closes was certainly not delivered.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::BytesMut;
use futures::Stream;
use lockstep_proto::peer::{Frame, Packet};
use parking_lot::Mutex;

use super::{Lane, LocalNode};

const SLICE_BYTES: usize = 256 << 10;
/// The most that one message, or all those waiting on a connection, may hold.
const MAX_BYTES: usize = 2 << 30;
/// What a frame counts for beside its body.
const FRAME_BYTES: usize = 128;

pub struct Outbox {
    lane: Lane,
    queues: Mutex<Queues>,
}

#[derive(Default)]
struct Queues {
    in_order: VecDeque<Frame>,
    /// Large messages, which take turns to send a slice.
    in_turns: VecDeque<Frame>,
    bytes: usize,
    reader: Option<Waker>,
    closed: bool,
}

impl Outbox {
    pub fn new(lane: Lane) -> Arc<Self> {
        Arc::new(Self { lane, queues: Mutex::default() })
    }

    pub fn push(&self, frame: Frame) -> Result<(), &'static str> {
        let mut queues = self.queues.lock();
        if queues.closed {
            return Err("the connection is closed");
        }
        if !frame.body.is_empty() && queues.bytes + frame.body.len() > MAX_BYTES {
            return Err("more than 2 GiB would be waiting to be sent");
        }
        queues.bytes += FRAME_BYTES + frame.body.len();
        if self.lane == Lane::Log || frame.body.len() <= SLICE_BYTES {
            queues.in_order.push_back(frame);
        } else {
            queues.in_turns.push_back(frame);
        }
        let reader = queues.reader.take();
        drop(queues);
        reader.into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// Sends no more of a large message.
    pub fn withdraw(&self, call: u64) {
        let mut queues = self.queues.lock();
        let position = queues.in_turns.iter().position(|frame| frame.call == call);
        if let Some(frame) = position.and_then(|position| queues.in_turns.remove(position)) {
            queues.bytes -= FRAME_BYTES + frame.body.len();
        }
    }

    /// Ends the stream, and gives the messages that never left.
    pub fn close(&self) -> impl Iterator<Item = Frame> + use<> {
        let old = std::mem::replace(&mut *self.queues.lock(), Queues { closed: true, ..Queues::default() });
        old.reader.into_iter().for_each(Waker::wake);
        old.in_order.into_iter().chain(old.in_turns)
    }

    pub fn packets(self: Arc<Self>, local: Arc<LocalNode>) -> impl Stream<Item = Packet> {
        futures::stream::unfold((self, local), |(outbox, local)| async {
            let frames = outbox.next_frames().await?;
            let cluster = local.cluster.read().map(|cluster| cluster.0);
            Some((Packet { cluster, frames }, (outbox, local)))
        })
    }

    async fn next_frames(&self) -> Option<Vec<Frame>> {
        loop {
            poll_fn(|context| self.queues.lock().poll_filled(context)).await?;
            // A woken task runs next, so without this each request's call would get a system call of its own.
            if self.lane == Lane::Calls {
                tokio::task::yield_now().await;
            }
            let frames = self.queues.lock().take_frames();
            if !frames.is_empty() {
                return Some(frames);
            }
        }
    }
}

impl Queues {
    /// `None` once closed.
    fn poll_filled(&mut self, context: &Context<'_>) -> Poll<Option<()>> {
        if self.closed || !self.in_order.is_empty() || !self.in_turns.is_empty() {
            return Poll::Ready((!self.closed).then_some(()));
        }
        self.reader = Some(context.waker().clone());
        Poll::Pending
    }

    fn take_frames(&mut self) -> Vec<Frame> {
        let (mut frames, mut bytes) = (Vec::new(), 0);
        while bytes < SLICE_BYTES
            && let Some(frame) = self.in_order.pop_front()
        {
            let (slice, rest) = self.slice(frame);
            rest.into_iter().for_each(|rest| self.in_order.push_front(rest));
            bytes += FRAME_BYTES + slice.body.len();
            frames.push(slice);
        }
        if let Some(frame) = self.in_turns.pop_front() {
            let (slice, rest) = self.slice(frame);
            self.in_turns.extend(rest);
            frames.push(slice);
        }
        frames
    }

    fn slice(&mut self, mut frame: Frame) -> (Frame, Option<Frame>) {
        if frame.body.len() <= SLICE_BYTES {
            self.bytes -= FRAME_BYTES + frame.body.len();
            return (frame, None);
        }
        self.bytes -= SLICE_BYTES;
        let body = frame.body.split_to(SLICE_BYTES);
        (Frame { body, remaining: frame.body.len() as u64, ..frame.clone() }, Some(frame))
    }
}

/// Joins the slices of large messages.
#[derive(Default)]
pub struct Assembler {
    partial: HashMap<u64, BytesMut>,
    bytes: usize,
}

impl Assembler {
    /// Gives the whole message once its last slice is in.
    pub fn add(&mut self, mut frame: Frame) -> Result<Option<Frame>, &'static str> {
        let body = match self.partial.entry(frame.call) {
            Entry::Vacant(_) if frame.remaining == 0 => return Ok(Some(frame)),
            _ if frame.remaining > MAX_BYTES as u64 || self.bytes + frame.body.len() > 2 * MAX_BYTES => {
                return Err("the peer sent a message that is too large");
            }
            entry => entry.or_insert_with(|| BytesMut::with_capacity(frame.body.len() + frame.remaining as usize)),
        };
        body.extend_from_slice(&frame.body);
        self.bytes += frame.body.len();
        if frame.remaining > 0 {
            return Ok(None);
        }
        frame.body = self.remove(frame.call).unwrap_or_default().freeze();
        Ok(Some(frame))
    }

    pub fn remove(&mut self, call: u64) -> Option<BytesMut> {
        self.partial.remove(&call).inspect(|body| self.bytes -= body.len())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn messages_arrive_whole_and_the_log_lane_keeps_their_order() {
        let noise: bytes::Bytes = (0..4 * SLICE_BYTES).map(|at| (at % 251) as u8).collect();
        for seed in 0..32 {
            let mut rng = StdRng::seed_from_u64(seed);
            let lane = Lane::ALL[seed as usize % 3];
            let (outbox, mut assembler) = (Outbox::new(lane), Assembler::default());
            let (mut sent, mut received) = (Vec::new(), Vec::new());
            while sent.len() < 20 || received.len() < sent.len() {
                if sent.len() < 20 && rng.random_bool(0.6) {
                    let size = [0, 100, SLICE_BYTES, SLICE_BYTES + 1, 3 * SLICE_BYTES][rng.random_range(0..5)];
                    let (call, start) = (sent.len() as u64, rng.random_range(0..SLICE_BYTES));
                    sent.push(Frame { call, method: 7, body: noise.slice(start..start + size), ..Frame::default() });
                    outbox.push(sent[call as usize].clone()).unwrap();
                } else {
                    let frames = outbox.queues.lock().take_frames();
                    received.extend(frames.into_iter().filter_map(|frame| assembler.add(frame).unwrap()));
                }
            }
            if lane != Lane::Log {
                received.sort_by_key(|frame| frame.call);
            }
            assert!(received == sent, "seed {seed}");
            assert_eq!((outbox.queues.lock().bytes, assembler.bytes), (0, 0), "seed {seed}");
        }
    }
}
