//! One simulated machine: a disk and two clocks that last, and a node's process that comes and goes.
//!
//! Invariant: once the power is off, nothing that the process does is seen: no packet, reply, file or object.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lockstep_client::{Code, Error, Outcome};
use lockstep_consensus::MemoryLogs;
use lockstep_env::Env;
use lockstep_env::files::{Fault, MemoryFiles};
use lockstep_node::{Bootstrap, Node, NodeConfig, Simulated};
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::runtime::Runtime;
use tokio::time::{advance, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::monitor;
use super::network::{Network, address_of};
use super::store::Bucket;
use super::world::{Clock, paused_runtime};

/// How long a node that stops lets its requests run on.
const DRAIN: Duration = Duration::from_secs(10);

/// What all machines share.
#[derive(Clone)]
pub struct Surroundings {
    pub clock: Clock,
    pub network: Network,
    pub bucket: Bucket,
}

/// A handle, cheap to clone. No task of the node itself touches it.
#[derive(Clone)]
pub struct Machine(Arc<Mutex<State>>);

struct State {
    number: usize,
    config: NodeConfig,
    surroundings: Surroundings,
    rng: StdRng,
    files: MemoryFiles,
    logs: MemoryLogs,
    /// Microseconds by which the wall clock is ahead.
    clock_offset: Arc<AtomicI64>,
    /// The pace of the monotonic clock.
    rate: f64,
    /// It is being removed from its cluster, so its node may fail.
    retired: bool,
    process: Option<Process>,
}

struct Process {
    runtime: Runtime,
    life: Arc<Life>,
    paused: bool,
    /// Time that has passed for the machine, and not yet for the runtime.
    owed: Duration,
    /// The part of a pause that its clock will jump over.
    missed: Duration,
}

/// One run of a process, as its tasks and the harness both see it.
#[derive(Default)]
pub struct Life {
    files: MemoryFiles,
    node: OnceLock<Node>,
    requests: TaskTracker,
    stop: CancellationToken,
    exit: OnceLock<Result<(), Error>>,
    ended: CancellationToken,
}

impl Life {
    /// The power may go in the middle of a tick, at a step of the disk.
    pub fn is_over(&self) -> bool {
        self.ended.is_cancelled() || self.files.has_failed()
    }

    /// What `lockstep serve` does.
    async fn serve(&self, config: NodeConfig, simulated: Simulated) -> Result<(), Error> {
        let node = Node::start_simulated(config, simulated).await?;
        self.node.get_or_init(|| node.clone());
        let failure = self.stop.run_until_cancelled(node.failure()).await;
        if failure.is_none() {
            node.hand_over().await;
        }
        self.requests.close();
        timeout(DRAIN, self.requests.wait()).await.ok();
        node.shutdown().await;
        failure.map_or(Ok(()), Err)
    }
}

impl Machine {
    pub(super) fn new(number: usize, config: NodeConfig, surroundings: Surroundings, seed: u64) -> Self {
        let (rng, (files, logs, clock_offset)) = (StdRng::seed_from_u64(seed), Default::default());
        let state = State {
            number,
            config,
            surroundings,
            rng,
            files,
            logs,
            clock_offset,
            rate: 1.0,
            retired: false,
            process: None,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Runs a client's request as a task of the node.
    pub async fn call<T: Send + 'static, F>(&self, request: impl FnOnce(Node) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let spawn = |Process { runtime, life, .. }: &Process| {
            let node = life.node.get().filter(|_| !life.requests.is_closed())?;
            let task = life.requests.spawn_on(request(node.clone()), runtime.handle());
            Some((AbortOnDropHandle::new(task), life.clone()))
        };
        let Some((task, life)) = self.0.lock().process.as_ref().and_then(spawn) else {
            return Err(Error::unavailable("the connection was refused").with_outcome(Outcome::NotApplied));
        };
        match life.ended.run_until_cancelled(task).await {
            Some(Ok(reply)) if !life.is_over() => reply,
            _ => Err(Error::unavailable("the connection was lost")),
        }
    }

    pub(super) fn start(&self) -> anyhow::Result<()> {
        let state = &mut *self.0.lock();
        anyhow::ensure!(state.process.is_none(), "n{} is started twice", state.number);
        let runtime = paused_runtime(state.rng.random())?;
        let life = Arc::new(Life { files: state.files.clone(), ..Life::default() });
        let Surroundings { clock, network, bucket } = state.surroundings.clone();
        let offset = state.clock_offset.clone();
        let env = {
            let _inside = runtime.enter();
            let wall_clock = move || clock.since_1970() + offset.load(Ordering::Relaxed);
            Env::simulated(state.rng.random(), Arc::new(state.files.clone()), wall_clock)
        };
        let simulated = Simulated {
            env,
            network: Arc::new(network.attach(state.number, life.clone())),
            logs: state.logs.clone(),
            backups: Arc::new(bucket.open(life.clone())),
        };
        let (config, own) = (state.config.clone(), life.clone());
        runtime.spawn(async move { own.exit.set(own.serve(config, simulated).await) });
        state.process = Some(Process { runtime, life, paused: false, owed: Duration::ZERO, missed: Duration::ZERO });
        Ok(())
    }

    /// Lets a tick of true time pass. An error describes what the node should not have done.
    pub(super) fn step(&self, tick: Duration) -> Result<(), String> {
        let state = &mut *self.0.lock();
        let Some(process) = state.process.as_mut().filter(|process| !process.paused) else { return Ok(()) };
        // Timers count whole milliseconds.
        process.owed += if state.rate == 1.0 { tick } else { tick.mul_f64(state.rate) };
        let length = Duration::from_millis(process.owed.as_millis() as u64);
        process.owed -= length;
        let missed = std::mem::take(&mut process.missed);
        let run = async {
            if !missed.is_zero() {
                advance(missed).await;
            }
            sleep(length).await;
        };
        let alarms = monitor::observe(state.number, || process.runtime.block_on(run));
        let has_lost_power = process.life.files.has_failed();
        if let Some(alarm) = alarms.into_iter().find(|alarm| alarm.is_panic || !has_lost_power) {
            return Err(alarm.message.replace('\n', " "));
        }
        match process.life.exit.get() {
            _ if has_lost_power => state.cut_power(),
            Some(Err(error)) if !state.retired || error.code == Code::Internal => {
                return Err(format!("failed: {error}"));
            }
            Some(_) => state.end_process(false),
            None => {}
        }
        Ok(())
    }

    pub(super) fn crash(&self) {
        self.0.lock().cut_power();
    }

    /// The power goes after this many more steps of the disk.
    pub(super) fn crash_after(&self, steps: usize) {
        self.0.lock().files.fail_after(steps, Fault::Crash);
    }

    /// As SIGTERM does.
    pub(super) fn ask_to_stop(&self) {
        self.0.lock().process.iter().for_each(|process| process.life.stop.cancel());
    }

    pub(super) async fn ended(&self) {
        let life = self.0.lock().process.as_ref().map(|process| process.life.clone());
        if let Some(life) = life {
            life.ended.cancelled().await;
        }
    }

    pub(super) fn pause(&self) {
        self.0.lock().process.iter_mut().for_each(|process| process.paused = true);
    }

    /// A stopped process finds that time has passed, and a suspended virtual machine does not.
    pub(super) fn resume(&self, missed: Duration) {
        let missed = Duration::from_millis(missed.as_millis() as u64);
        self.0.lock().process.iter_mut().for_each(|process| (process.paused, process.missed) = (false, missed));
    }

    pub(super) fn set_rate(&self, rate: f64) {
        self.0.lock().rate = rate;
    }

    pub(super) fn offset_clock(&self, seconds: i64) {
        self.0.lock().clock_offset.store(seconds * 1_000_000, Ordering::Relaxed);
    }

    pub(super) fn retire(&self) {
        self.0.lock().retired = true;
    }

    /// From its next start the node has an empty disk, and asks the member `through` for its old place.
    pub(super) fn replace_disk(&self, through: usize) {
        let state = &mut *self.0.lock();
        (state.files, state.logs) = Default::default();
        (state.config.bootstrap, state.config.replace) = (Bootstrap::Join(address_of(through)), true);
    }
}

impl State {
    fn cut_power(&mut self) {
        self.files = self.files.after_power_loss(&mut self.rng);
        let is_silent = self.rng.random();
        self.end_process(is_silent);
    }

    fn end_process(&mut self, is_silent: bool) {
        let Some(Process { runtime, life, .. }) = self.process.take() else { return };
        // The order in which tokio drops tasks differs from run to run, so all who wait for them are told first.
        life.ended.cancel();
        self.surroundings.network.detach(self.number, is_silent);
        // A real process would not have run these destructors, so what they report does not count.
        monitor::observe(self.number, || runtime.shutdown_background());
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.end_process(false);
    }
}
