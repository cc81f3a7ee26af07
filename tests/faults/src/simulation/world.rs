//! Virtual time, and everything that it moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::Result;
use lockstep_node::Bootstrap;
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::runtime::Runtime;

use super::machine::{Machine, Surroundings};
use super::monitor;
use super::network::Network;
use super::plan::Plan;
use super::store::Bucket;
use crate::client::Client;
use crate::history::Micros;
use crate::members::Node;

/// In November 2023.
const START: Micros = 1_700_000_000_000_000;

/// The true time, which no node can read.
#[derive(Clone, Debug, Default)]
pub struct Clock(Arc<AtomicI64>);

impl Clock {
    pub fn now(&self) -> Micros {
        self.0.load(Ordering::Relaxed)
    }

    pub fn since_1970(&self) -> Micros {
        START + self.now()
    }
}

pub struct World<'a> {
    plan: &'a Plan,
    pub surroundings: Surroundings,
    /// Node `n` is at `n - 1`.
    machines: Mutex<Vec<Machine>>,
    rng: Mutex<StdRng>,
}

impl<'a> World<'a> {
    pub fn new(plan: &'a Plan, seed: u64) -> Self {
        let (mut rng, clock) = (StdRng::seed_from_u64(seed), Clock::default());
        let network = Network::new(clock.clone(), plan.jitter, rng.random());
        let surroundings = Surroundings { network, bucket: Bucket::new(clock.clone()), clock };
        Self { plan, surroundings, machines: Mutex::default(), rng: Mutex::new(rng) }
    }

    /// Starts a node on a new machine.
    pub fn add(&self, bootstrap: Bootstrap) -> Result<Node> {
        let mut machines = self.machines.lock();
        let number = machines.len() + 1;
        let config = self.plan.config(number, bootstrap);
        let machine = Machine::new(number, config, self.surroundings.clone(), self.rng.lock().random());
        machine.start()?;
        machines.push(machine.clone());
        Ok(Node { number, client: Client::Simulated(machine) })
    }

    pub fn machine(&self, number: usize) -> Machine {
        self.machines.lock()[number - 1].clone()
    }

    /// Runs every node for one tick. An error describes a node's panic, failure or logged error.
    pub fn step(&self, tick: Duration) -> Result<(), String> {
        let Surroundings { clock, network, .. } = &self.surroundings;
        monitor::set_time(clock.now());
        let machines = self.machines.lock();
        // A packet arrives within the tick if its receiver's turn comes later, so no node may always go first.
        let first = self.rng.lock().random_range(0..machines.len().max(1));
        for at in (first..machines.len()).chain(0..first) {
            network.deliver_to(at + 1);
            machines[at]
                .step(tick)
                .map_err(|what| format!("n{} at {:.3} s {what}", at + 1, clock.now() as f64 / 1e6))?;
        }
        clock.0.fetch_add(tick.as_micros() as Micros, Ordering::Relaxed);
        Ok(())
    }
}

/// A runtime whose clock moves only while it is being run, and whose random choices follow from `seed`.
#[cfg(tokio_unstable)]
pub fn paused_runtime(seed: u64) -> Result<Runtime> {
    let seed = tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes());
    Ok(tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).rng_seed(seed).build()?)
}

#[cfg(not(tokio_unstable))]
pub fn paused_runtime(_: u64) -> Result<Runtime> {
    anyhow::bail!("the simulation needs a build with `--cfg tokio_unstable`; RUSTFLAGS overrides .cargo/config.toml")
}
