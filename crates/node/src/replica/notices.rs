//! Which nodes have lately said that they are short of something.

use std::collections::HashMap;
use std::time::Duration;

use lockstep_env::{Env, Instant};
use lockstep_model::NodeId;
use parking_lot::RwLock;

/// How often a node that is short says so.
pub const POLL: Duration = Duration::from_millis(250);
/// One that has not for this long is taken to have enough.
pub const NOTICE_LASTS: Duration = Duration::from_secs(3);

pub struct Notices {
    env: Env,
    /// When each last said so.
    heard: RwLock<HashMap<NodeId, Instant>>,
}

impl Notices {
    pub fn new(env: Env) -> Self {
        Self { env, heard: RwLock::default() }
    }

    pub fn note(&self, node: NodeId, is_short: bool) {
        let mut heard = self.heard.write();
        heard.retain(|&other, since| other != node && self.env.elapsed(*since) < NOTICE_LASTS);
        heard.extend(is_short.then(|| (node, self.env.now())));
    }

    pub fn is_short(&self, node: NodeId) -> bool {
        self.heard.read().get(&node).is_some_and(|since| self.env.elapsed(*since) < NOTICE_LASTS)
    }

    pub fn is_empty(&self) -> bool {
        self.heard.read().is_empty()
    }
}
