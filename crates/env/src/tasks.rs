//! Tasks, blocking work and threads. On a simulated machine all three are tasks of its one thread.

use std::io;
use std::num::NonZero;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, RuntimeFlavor};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::{Cost, Env};

/// How a thread ranks against those that serve requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    Background,
}

/// A thread from [`Env::spawn_thread`]. Dropping this leaves it running.
pub struct Thread<T>(oneshot::Receiver<T>);

impl<T> Thread<T> {
    /// Waits until its work has ended and has been dropped. `None` if it panicked.
    pub async fn join(self) -> Option<T> {
        self.0.await.ok()
    }
}

impl Env {
    pub fn cores(&self) -> usize {
        match self.0.simulation {
            Some(_) => 1,
            None => std::thread::available_parallelism().map_or(1, NonZero::get),
        }
    }

    /// Starts a task, from any thread. One that comes after the runtime has shut down is dropped.
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.runtime().spawn(task)
    }

    /// Runs work that blocks off the async threads. It goes on to its end even if the handle is dropped.
    pub fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        if self.0.simulation.is_none() {
            return self.runtime().spawn_blocking(work);
        }
        // Real threads are scheduled when they are, so now and then other tasks get well ahead of this work.
        let delay = match self.random::<u8>() {
            0..224 => None,
            224..255 => Some(Duration::from_millis(2)),
            255 => Some(Duration::from_millis(200)),
        };
        self.spawn(async move {
            if let Some(delay) = delay {
                tokio::time::sleep(delay).await;
            }
            work()
        })
    }

    /// Runs `work` here, first handing this thread's other tasks to another thread if it is heavy.
    pub fn compute<T>(&self, cost: Cost, work: impl FnOnce() -> T) -> T {
        if cost.is_heavy() && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
            tokio::task::block_in_place(work)
        } else {
            work()
        }
    }

    /// Gives `work` a thread of its own, where it may both block and await. Work that loops must await in each round,
    /// if only to yield, since on a simulated machine it shares the thread.
    pub fn spawn_thread<T: Send + 'static>(
        &self,
        name: &str,
        priority: Priority,
        work: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<Thread<T>> {
        let (done, outcome) = oneshot::channel();
        if self.0.simulation.is_some() {
            self.spawn(async move { done.send(work.await).ok() });
            return Ok(Thread(outcome));
        }
        std::thread::Builder::new().name(name.into()).spawn(move || {
            // Elsewhere than on Linux this would lower the whole process.
            if cfg!(target_os = "linux") && priority == Priority::Background {
                rustix::process::nice(5).ok();
            }
            // A runtime that only has timers opens nothing, so it cannot fail to start.
            if let Ok(runtime) = Builder::new_current_thread().enable_time().build() {
                done.send(runtime.block_on(work)).ok();
            }
        })?;
        Ok(Thread(outcome))
    }

    fn runtime(&self) -> &Handle {
        self.0.runtime.as_ref().expect("an Env that starts tasks is made inside a runtime")
    }
}
