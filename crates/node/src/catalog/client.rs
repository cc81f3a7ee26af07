//! Reads and changes the catalog from any node.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lockstep_consensus::Group;
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Error, Result, codec};
use tokio::time::{sleep, timeout};

use super::{Catalog, Change, Proposal, TableRecord};
use crate::Node;
use crate::peer::Request;

const RETRY_PAUSE: Duration = Duration::from_millis(20);

impl Node {
    /// The applied copy, which may lag.
    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.inner.catalog.applied()
    }

    /// A catalog with every change that was committed before the call.
    pub(crate) async fn refresh_catalog(&self) -> Result<Arc<Catalog>> {
        self.insist(|group| async move { group.read_barrier().await.ok() }).await?;
        Ok(self.catalog())
    }

    /// The live table with this name or alias, from a refreshed catalog.
    pub(crate) async fn current_record(&self, name: &str) -> Result<Arc<TableRecord>> {
        self.refresh_catalog().await?.resolve(name).cloned()
    }

    /// Commits a change, once, and gives a catalog that includes it.
    pub(crate) async fn commit(&self, change: Change) -> Result<Arc<Catalog>> {
        let proposal = &Bytes::from(codec::encode(&Proposal { id: rand::random(), change }));
        let attempt = |group: Group| async move {
            let request = Request::Commit(proposal.clone());
            let (index, outcome): (u64, Bytes) = self.ask(group.leader()?, request).await.ok()?;
            group.wait_applied(index).await.ok().map(|()| outcome)
        };
        codec::decode::<Result<()>>(&self.insist(attempt).await?)??;
        Ok(self.catalog())
    }

    /// The leader's half of [`Self::commit`]: the entry's index and its encoded outcome.
    pub(crate) async fn commit_here(&self, proposal: Bytes) -> Result<(u64, Bytes)> {
        // An entry that cannot be decoded would halt the catalog on every node.
        codec::decode::<Proposal>(&proposal)?;
        let group = self.catalog_group().ok_or_else(no_catalog)?;
        let applied = group.propose(proposal).await.map_err(|error| Error::unavailable(error.to_string()))?;
        Ok((applied.index, applied.reply))
    }

    pub(crate) fn catalog_group(&self) -> Option<&Group> {
        self.inner.catalog_group.get()
    }

    /// True on one node of the cluster, except briefly around an election.
    pub(crate) fn leads_catalog(&self) -> bool {
        self.catalog_group().is_some_and(Group::is_leader)
    }

    /// Repeats `attempt` until it gives something, or patience runs out.
    async fn insist<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn(Group) -> F) -> Result<T> {
        let attempts = async {
            loop {
                if let Some(group) = self.catalog_group()
                    && let Some(value) = attempt(group.clone()).await
                {
                    return value;
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        timeout(PATIENCE, attempts).await.map_err(|_| no_catalog())
    }
}

fn no_catalog() -> Error {
    Error::unavailable("the catalog has no leader that this node can reach; a majority of its voters must be up")
}
