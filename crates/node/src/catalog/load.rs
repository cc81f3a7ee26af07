//! Loads this node's copy of the catalog at its start.

use std::time::Duration;

use lockstep_consensus::StateMachine;
use lockstep_model::{Error, Result};
use tokio::time::sleep;

use super::CATALOG_GROUP;
use crate::Node;
use crate::data_dir::Scratch;
use crate::identity::Identity;
use crate::node::blocking;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

impl Node {
    /// Reads the catalog's file, or takes a peer's in place of one that is damaged.
    pub(crate) async fn load_catalog(&self, identity: &Identity) -> Result<()> {
        if !self.host().stored_groups().contains(&CATALOG_GROUP) && !self.dir().catalog().exists() {
            return Ok(());
        }
        let machine = self.inner.catalog.clone();
        let Err(damage) = blocking(move || machine.load()).await else { return Ok(()) };
        for &peer in identity.addresses.keys().filter(|&&peer| peer != self.id()).cycle() {
            tracing::error!(%damage, "fetching the catalog from a peer");
            if let Ok((path, mark)) = self.host().fetch_checkpoint(CATALOG_GROUP, peer).await {
                let (machine, files) = (self.inner.catalog.clone(), Scratch::adopt(path));
                let install = move || machine.install(files.path(), &mark).map_err(|e| Error::internal(e.to_string()));
                return blocking(install).await;
            }
            sleep(RETRY_PAUSE).await;
        }
        Err(damage)
    }
}
