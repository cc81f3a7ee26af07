//! Catches what a node says about itself: a panic, which tokio would swallow, or an error in its log.
//!
//! All of it is kept per thread, so that tests can run seeds side by side.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Write};
use std::sync::Once;

use tracing::field::Field;
use tracing::subscriber::DefaultGuard;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::history::Micros;

thread_local! {
    /// The virtual time, and the node whose code runs now.
    static RUNNING: Cell<(Micros, Option<usize>)> = const { Cell::new((0, None)) };
    static ALARMS: RefCell<Vec<Alarm>> = const { RefCell::new(Vec::new()) };
}

pub struct Alarm {
    pub is_panic: bool,
    pub message: String,
}

/// Watches this thread until the guard is dropped, and prints the events that `log` lets through.
pub fn watch(log: Option<Targets>) -> DefaultGuard {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let is_a_nodes = RUNNING.get().1.is_some();
            if is_a_nodes {
                ALARMS.with_borrow_mut(|alarms| alarms.push(Alarm { is_panic: true, message: panic.to_string() }));
            }
            if !is_a_nodes || std::env::var_os("RUST_BACKTRACE").is_some() {
                usual(panic);
            }
        }));
    });
    RUNNING.set((0, None));
    let errors = Errors.with_filter(Targets::new().with_target("lockstep", Level::ERROR));
    let printer = tracing_subscriber::fmt::layer().with_ansi(false).with_timer(write_time as fn(&mut Writer<'_>) -> _);
    let printer = printer.with_filter(log.unwrap_or_default());
    tracing::subscriber::set_default(tracing_subscriber::registry().with(errors).with(printer))
}

pub fn set_time(now: Micros) {
    RUNNING.set((now, None));
}

/// Runs code of a node, and gives the alarms that it raised.
pub fn observe(node: usize, work: impl FnOnce()) -> Vec<Alarm> {
    let (now, _) = RUNNING.get();
    RUNNING.set((now, Some(node)));
    work();
    RUNNING.set((now, None));
    ALARMS.take()
}

fn write_time(out: &mut Writer<'_>) -> fmt::Result {
    let (now, node) = RUNNING.get();
    write!(out, "{:7.3} {:3}", now as f64 / 1e6, node.map(|node| format!("n{node}")).unwrap_or_default())
}

/// A node logs an error only when its files or its replicas are damaged, and no simulated fault does that.
struct Errors;

impl<S: Subscriber> Layer<S> for Errors {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::from("logged an error:");
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| write!(message, " {field}={value:?}").unwrap_or(()));
        ALARMS.with_borrow_mut(|alarms| alarms.push(Alarm { is_panic: false, message }));
    }
}
