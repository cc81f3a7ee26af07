//! Tasks, blocking work and threads. On a simulated machine all three are tasks of its one thread.

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::{Cost, Env, Machine};

/// Of each thread that runs tasks. Compiling the deepest expression needs more than the default.
pub const STACK_BYTES: usize = 8 << 20;

pub(crate) struct OwnThreads(Option<Runtime>);

impl Drop for OwnThreads {
    /// The last handle may be dropped by one of these very threads, which cannot wait for itself.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// How a thread ranks against those that serve requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// Beside one busy thread it gets about a quarter of a core.
    Background,
    /// It gets about a sixteenth, and so hardly delays a request. Only for work that has time.
    Spare,
}

impl Priority {
    fn niceness(self) -> i32 {
        match self {
            Self::Normal => 0,
            Self::Background => 5,
            Self::Spare => 12,
        }
    }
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

    /// The same machine, with async threads that no task of `self` can hold up. They end with the last handle.
    pub fn with_own_threads(&self, name: &str, count: usize) -> io::Result<Self> {
        if self.0.simulation.is_some() {
            return Ok(self.clone());
        }
        let mut builder = Builder::new_multi_thread();
        let runtime =
            builder.enable_all().worker_threads(count).thread_name(name).thread_stack_size(STACK_BYTES).build()?;
        Ok(Self(Arc::new(Machine {
            files: self.files().clone(),
            runtime: Some(runtime.handle().clone()),
            simulation: None,
            _threads: Some(OwnThreads(Some(runtime))),
        })))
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
        if cost.is_heavy() && Handle::try_current().is_ok_and(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread) {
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
            if cfg!(target_os = "linux") && priority != Priority::Normal {
                rustix::process::nice(priority.niceness()).ok();
            }
            priority.pace_this_thread();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn own_threads_go_on_while_the_others_are_blocked_and_may_drop_their_last_handle() {
        let (apart, (done, heard)) = (Env::real().with_own_threads("apart", 1).unwrap(), std::sync::mpsc::channel());
        let (held, (release, released)) = (apart.clone(), oneshot::channel());
        apart.spawn(async move {
            released.await.unwrap();
            held.sleep(Duration::from_millis(1)).await;
            drop(held);
            done.send(()).unwrap();
        });
        drop(apart);
        release.send(()).unwrap();
        heard.recv_timeout(Duration::from_secs(60)).unwrap();
    }
}
