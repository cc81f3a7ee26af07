//! A node's life as its parts see it: its settings, its journal, its background work, and whether it is ready, leaving or failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lockstep_env::{Env, Priority, Thread};
use lockstep_journal::Journal;
use lockstep_model::{Error, EventKind, Result, quoted};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::data_dir::DataDir;
use crate::config::NodeConfig;

pub struct Process {
    env: Env,
    pub config: NodeConfig,
    pub dir: Arc<DataDir>,
    pub journal: Journal,
    ready: watch::Sender<bool>,
    leaving: AtomicBool,
    failure: SetOnce<Error>,
    stop: CancellationToken,
    tasks: TaskTracker,
    threads: Mutex<Vec<Thread<Option<()>>>>,
}

impl Process {
    pub fn new(env: Env, config: NodeConfig, dir: Arc<DataDir>, journal: Journal) -> Self {
        Self {
            env,
            config,
            dir,
            journal,
            ready: watch::Sender::new(false),
            leaving: AtomicBool::new(false),
            failure: SetOnce::new(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            threads: Mutex::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Notes something that an operator may later ask about.
    pub fn record(&self, kind: EventKind, message: String) {
        self.journal.record(self.env.wall_clock(), kind, message);
    }

    pub fn is_ready(&self) -> bool {
        *self.ready.borrow() && !self.is_leaving()
    }

    /// Says whether that is a change.
    pub fn set_ready(&self, ready: bool) -> bool {
        self.ready.send_replace(ready) != ready
    }

    pub async fn until_readiness_is(&self, wanted: bool) {
        self.ready.subscribe().wait_for(|&ready| ready == wanted).await.ok();
    }

    /// The node is about to stop, and should take on nothing new.
    pub fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Relaxed)
    }

    pub fn leave(&self) {
        self.leaving.store(true, Ordering::Relaxed);
    }

    /// Tells the node's owner that it cannot go on.
    pub fn fail(&self, error: Error) {
        self.leave();
        // The first failure is the cause of any others.
        self.failure.set(error).ok();
    }

    pub fn fail_as_removed(&self) {
        self.fail(Error::invalid_argument(format!(
            "node {} was removed from its cluster; to use it again, empty {} and pass --join",
            quoted(self.name()),
            self.dir.root().display()
        )));
    }

    pub async fn failure(&self) -> Error {
        self.failure.wait().await.clone()
    }

    /// Runs `task` until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.env.spawn(self.tasks.track_future(self.stop.clone().run_until_cancelled_owned(task)));
    }

    /// As [`Self::spawn`], for work that blocks.
    pub fn spawn_thread(
        &self,
        name: &str,
        priority: Priority,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let work = self.stop.clone().run_until_cancelled_owned(work);
        let thread = self.env.spawn_thread(&format!("lockstep-{name}"), priority, work);
        self.threads.lock().push(thread.map_err(|error| Error::internal(format!("cannot start a thread: {error}")))?);
        Ok(())
    }

    /// Ends the tasks, and tells the threads to end once they next await.
    pub async fn stop(&self) {
        self.leave();
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub async fn join_threads(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        for thread in threads {
            if thread.join().await.is_none() {
                tracing::error!("a background thread panicked");
            }
        }
    }
}
