//! What a node takes from the machine that it runs on: time, randomness, threads and files.
//!
//! Each part of a node is given an [`Env`], and `clippy.toml` keeps it from reaching around that. So the same code
//! runs in two ways. A real node has the system's clocks, a pool of threads and a disk. A simulated node has a tokio
//! runtime of its own whose clock is paused, a seed, and files in memory. All its work then runs on one thread, in an
//! order that the seed decides.
//!
//! | module | its job |
//! |---|---|
//! | `time` | the monotonic clock, timers and the wall clock |
//! | `tasks` | tasks, blocking work and threads |
//! | `offload` | which work is worth taking off the async threads |
//! | `pace` | how background work gives way to requests |
//! | [`files`] | the file system |

pub mod files;
mod offload;
mod pace;
mod tasks;
mod time;

use std::sync::Arc;

use parking_lot::Mutex;
use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Handle;

use self::files::{FileSystem, RealFiles};
pub use self::offload::Cost;
pub use self::pace::{give_way, give_way_at};
pub use self::tasks::{Priority, STACK_BYTES, Thread};
pub use self::time::Instant;

/// A handle, cheap to clone.
#[derive(Clone)]
pub struct Env(Arc<Machine>);

struct Machine {
    files: Arc<dyn FileSystem>,
    /// `None` for an offline tool, which starts no task.
    runtime: Option<Handle>,
    simulation: Option<Simulation>,
    /// The runtime itself, if nothing else owns it.
    _threads: Option<tasks::OwnThreads>,
}

struct Simulation {
    rng: Mutex<StdRng>,
    wall_clock: Box<dyn Fn() -> i64 + Send + Sync>,
}

impl Env {
    /// This machine. Tasks run on the runtime that this is called in.
    pub fn real() -> Self {
        Self::with_files(Arc::new(RealFiles))
    }

    /// This machine with another disk.
    pub fn with_files(files: Arc<dyn FileSystem>) -> Self {
        Self(Arc::new(Machine { files, runtime: Handle::try_current().ok(), simulation: None, _threads: None }))
    }

    /// A simulated machine. Call it inside that machine's own runtime, which has one thread and a paused clock.
    /// `wall_clock` gives microseconds since 1970.
    pub fn simulated(
        seed: u64,
        files: Arc<dyn FileSystem>,
        wall_clock: impl Fn() -> i64 + Send + Sync + 'static,
    ) -> Self {
        let simulation = Simulation { rng: Mutex::new(StdRng::seed_from_u64(seed)), wall_clock: Box::new(wall_clock) };
        Self(Arc::new(Machine {
            files,
            runtime: Some(Handle::current()),
            simulation: Some(simulation),
            _threads: None,
        }))
    }

    pub fn files(&self) -> &Arc<dyn FileSystem> {
        &self.0.files
    }

    pub fn random<T>(&self) -> T
    where
        StandardUniform: Distribution<T>,
    {
        match &self.0.simulation {
            Some(simulation) => simulation.rng.lock().random(),
            None => rand::random(),
        }
    }
}

impl std::fmt::Debug for Env {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.simulation.is_some() { "a simulated machine" } else { "this machine" })
    }
}
