//! Decides, after each failed attempt, whether to try again, where, and what the attempts may have done.
//!
//! Invariant: a request is reported as without effect only if that is known of every one of its attempts.

use std::error::Error as _;
use std::iter::successors;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lockstep_model::{Code, Error, Outcome, Result, limits};
use tonic::{Response, Status};

use crate::connection::{Client, Node, Stub};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The attempts of one request.
pub(crate) struct Attempts {
    client: Client,
    node: usize,
    failures: usize,
    /// The attempts that met a node without the method.
    older_nodes: usize,
    started: Instant,
    first_failure: Option<Instant>,
    /// What a node itself last said, which tells more than another's refused connection.
    last_answer: Option<Error>,
    /// Whether an attempt before the latest may have taken effect.
    pub earlier_may_have_applied: bool,
    latest_may_have_applied: bool,
}

impl Attempts {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            node: client.0.current.load(Relaxed),
            failures: 0,
            older_nodes: 0,
            started: Instant::now(),
            first_failure: None,
            last_answer: None,
            earlier_may_have_applied: false,
            latest_may_have_applied: false,
        }
    }

    /// Sends `request` until a node accepts or refuses it, or patience runs out.
    pub async fn run<Q: Clone, R, F>(&mut self, request: &Q, send: impl Fn(Stub, Q) -> F) -> Result<R>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        loop {
            match send(self.node().stub.clone(), request.clone()).await {
                Ok(response) => {
                    self.client.0.reached.store(true, Relaxed);
                    return Ok(response.into_inner());
                }
                Err(status) => self.failed(&status).await?,
            }
        }
    }

    /// Notes progress, after which a long request has its whole patience again.
    pub fn progressed(&mut self) {
        *self = Self { node: self.node, ..Self::new(&self.client) };
    }

    /// Returns when it is time for the next attempt, or gives the error to report.
    pub async fn failed(&mut self, status: &Status) -> Result<()> {
        if status.code() == tonic::Code::Unimplemented {
            return self.pass_over_older_node(status);
        }
        let (error, answered, sent) = self.examine(status);
        let shared = &self.client.0;
        self.earlier_may_have_applied |= self.latest_may_have_applied;
        self.latest_may_have_applied = sent && error.outcome != Some(Outcome::NotApplied);
        if !matches!(error.code, Code::Unavailable | Code::Overloaded) {
            return Err(error);
        }
        if answered {
            shared.reached.store(true, Relaxed);
            self.last_answer = Some(error.clone());
        }
        let next = (self.node + 1) % shared.nodes.len();
        // Requests that fail together move the client on by one node, not by one each.
        let _ = shared.current.compare_exchange(self.node, next, Relaxed, Relaxed);
        self.node = next;
        self.failures += 1;

        let rounds = self.failures / shared.nodes.len();
        let patient = self.first_failure.get_or_insert_with(Instant::now).elapsed() < shared.retry_for;
        // A write that is repeated after the shards have forgotten its id would apply twice.
        let remembered = self.started.elapsed() < limits::REQUEST_MEMORY / 2;
        if !remembered || (rounds > 0 && !(patient && shared.reached.load(Relaxed))) {
            return Err(self.last_answer.take().unwrap_or(error));
        }
        if error.code == Code::Overloaded || self.failures.is_multiple_of(shared.nodes.len()) {
            let pause = (FIRST_PAUSE * (1 << rounds.min(8))).min(LONGEST_PAUSE);
            tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
        }
        Ok(())
    }

    /// During a rolling upgrade, another node may have a method that this one lacks.
    fn pass_over_older_node(&mut self, status: &Status) -> Result<()> {
        self.older_nodes += 1;
        if self.older_nodes >= self.client.0.nodes.len() {
            let (url, why) = (&self.node().url, status.message());
            return Err(Error::not_found(format!("{url} runs an older release, or is not Lockstep: {why}")));
        }
        self.node = (self.node + 1) % self.client.0.nodes.len();
        Ok(())
    }

    pub fn may_have_applied(&self) -> bool {
        self.earlier_may_have_applied || self.latest_may_have_applied
    }

    fn node(&self) -> &Node {
        &self.client.0.nodes[self.node]
    }

    /// The error, whether a node gave it, and whether the request may have left this process.
    fn examine(&self, status: &Status) -> (Error, bool, bool) {
        let error = lockstep_proto::from_status(status);
        if status.metadata().contains_key("lockstep-code") || !matches!(error.code, Code::Unavailable | Code::Internal)
        {
            return (error, true, true);
        }
        let causes = || successors(status.source(), |&cause| cause.source());
        let cause = causes().last().map_or(error.message, ToString::to_string);
        let sent = !causes().any(|cause| cause.is::<tonic::ConnectError>());
        let what = if sent { "no answer from" } else { "cannot connect to" };
        (Error::unavailable(format!("{what} {}: {cause}", self.node().url)), false, sent)
    }
}

/// The closure that sends one method's request, for [`Attempts::run`].
macro_rules! method {
    ($name:ident) => {
        |mut stub: $crate::connection::Stub, request| async move { stub.$name(request).await }
    };
}
pub(crate) use method;

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use lockstep_proto::to_status;

    use super::*;

    /// Runs a request whose attempts fail with `script` and then succeed. No connection is made.
    async fn run(script: Vec<Status>) -> (Result<()>, Attempts) {
        let mut attempts = Attempts::new(&Client::new("127.0.0.1:1,127.0.0.1:2").unwrap());
        let script = RefCell::new(script.into_iter());
        let send = |_, ()| std::future::ready(script.borrow_mut().next().map_or(Ok(Response::new(())), Err));
        (attempts.run(&(), send).await, attempts)
    }

    fn refusal(code: Code) -> Status {
        to_status(Error::new(code, "refused").with_outcome(Outcome::NotApplied))
    }

    #[tokio::test]
    async fn overload_and_unavailability_are_retried_on_the_next_node() {
        let (result, attempts) = run([Code::Overloaded, Code::Unavailable, Code::Overloaded].map(refusal).into()).await;
        assert_eq!((result, attempts.failures, attempts.client.0.current.load(Relaxed)), (Ok(()), 3, 1));
    }

    #[tokio::test]
    async fn a_refusal_is_final_and_does_not_hide_an_earlier_lost_reply() {
        let (result, attempts) = run(vec![refusal(Code::Overloaded), refusal(Code::DiskFull)]).await;
        assert_eq!((result.unwrap_err().code, attempts.may_have_applied()), (Code::DiskFull, false));
        let (result, attempts) = run(vec![Status::internal("connection reset"), refusal(Code::DiskFull)]).await;
        assert_eq!((result.unwrap_err().code, attempts.may_have_applied()), (Code::DiskFull, true));
    }

    #[tokio::test]
    async fn a_method_that_one_node_lacks_is_asked_of_each_other_once() {
        assert_eq!(run(vec![Status::unimplemented("no method")]).await.0, Ok(()));
        let (result, _) = run(vec![Status::unimplemented("no method"); 2]).await;
        assert!(result.unwrap_err().message.contains("older release"));
    }

    #[tokio::test]
    async fn addresses_that_never_answered_are_tried_once() {
        let (result, attempts) = run(vec![Status::unknown("no"); 3]).await;
        assert_eq!((result.unwrap_err().code, attempts.failures), (Code::Unavailable, 2));
    }
}
