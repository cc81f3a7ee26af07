//! The thread that copies the events to disk.
//!
//! Invariant: it sleeps until there is an event, never holds the lock while it calls the store, and is waited for
//! only with a deadline.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lockstep_model::Event;
use parking_lot::{Condvar, Mutex};

use crate::retained::{Entries, Retained};
use crate::store::Store;

/// How long a start or a stop waits for the disk.
const PATIENCE: Duration = Duration::from_secs(5);
/// The least time between two writes, so that a burst of events is written together.
const PAUSE: Duration = Duration::from_millis(100);
/// A flood is written no faster than this. Events that are pushed out meanwhile never reach the disk.
const BYTES_PER_SECOND: f64 = 128.0 * 1024.0;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

pub struct Writer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<WriterState>,
    /// Wakes the thread for the first event that is not on disk, and to close.
    work: Condvar,
    /// Tells of a change of `phase`.
    progress: Condvar,
}

#[derive(Default)]
struct WriterState {
    retained: Retained,
    has_unsaved: bool,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Reading,
    Writing,
    Closing,
    /// The events are in memory only.
    Closed,
}

impl Writer {
    pub fn start(dir: &Path) -> Self {
        let shared = Arc::new(Shared::default());
        let (for_thread, dir) = (shared.clone(), dir.to_owned());
        let thread = std::thread::Builder::new().name("journal".into()).spawn(move || {
            match Store::open(&dir) {
                Ok((store, entries)) => for_thread.write_until_closed(store, entries),
                Err(error) => tracing::warn!(%error, "events are kept in memory only"),
            }
            for_thread.state.lock().phase = Phase::Closed;
            for_thread.progress.notify_all();
        });
        match thread {
            Ok(_) => shared.wait_out(Phase::Reading),
            Err(error) => {
                tracing::warn!(%error, "events are kept in memory only");
                shared.state.lock().phase = Phase::Closed;
            }
        }
        Self(shared)
    }

    pub fn push(&self, event: Event) {
        let mut state = self.0.state.lock();
        state.retained.push(Arc::new(event));
        if !std::mem::replace(&mut state.has_unsaved, true) {
            self.0.work.notify_one();
        }
    }

    pub fn entries(&self) -> Entries {
        self.0.entries()
    }

    pub fn close(&self) {
        self.ask_to_close();
        self.0.wait_out(Phase::Closing);
    }

    fn ask_to_close(&self) {
        let mut state = self.0.state.lock();
        if state.phase == Phase::Writing {
            state.phase = Phase::Closing;
            self.0.work.notify_one();
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.ask_to_close();
    }
}

impl Shared {
    /// Waits for the thread to leave `phase`, or gives it up.
    fn wait_out(&self, phase: Phase) {
        let mut state = self.state.lock();
        self.progress.wait_while_for(&mut state, |state| state.phase == phase, PATIENCE);
        if state.phase == phase {
            state.phase = Phase::Closed;
            tracing::warn!("the event journal's files do not respond, so the node goes on without them");
        }
    }

    fn entries(&self) -> Entries {
        // Sorting is done without the lock.
        let entries = self.state.lock().retained.unexpired();
        entries.into_iter().collect()
    }

    fn write_until_closed(&self, mut store: Store, stored: Entries) {
        let mut state = self.state.lock();
        if state.phase != Phase::Reading {
            return;
        }
        (state.retained, state.phase) = (Retained::from_stored(stored), Phase::Writing);
        self.progress.notify_all();
        drop(state);

        let (mut pause, mut is_failing) = (Duration::ZERO, false);
        while let Some(is_last) = self.next_turn(pause) {
            let saved = store.save(&self.entries());
            if let (Err(error), false) = (&saved, is_failing) {
                tracing::warn!(%error, "cannot write the event journal; events are kept in memory meanwhile");
            }
            pause = match saved {
                Ok(bytes) => PAUSE.max(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)),
                // The first failure may have been that database's, and the next attempt makes a new one.
                Err(_) if !is_failing => PAUSE,
                Err(_) => PAUSE_AFTER_FAILURE,
            };
            is_failing = saved.is_err();
            self.state.lock().has_unsaved |= is_failing;
            if is_last {
                break;
            }
        }
    }

    /// Waits out `pause`, and then for something to write. Tells whether that is the last write.
    fn next_turn(&self, pause: Duration) -> Option<bool> {
        let mut state = self.state.lock();
        self.work.wait_while_for(&mut state, |state| state.phase == Phase::Writing, pause);
        self.work.wait_while(&mut state, |state| state.phase == Phase::Writing && !state.has_unsaved);
        let is_due = std::mem::take(&mut state.has_unsaved) && state.phase != Phase::Closed;
        is_due.then_some(state.phase == Phase::Closing)
    }
}
