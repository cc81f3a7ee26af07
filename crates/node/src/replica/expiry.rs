//! SKELETON

use lockstep_env::Env;

use super::Replica;
use crate::metadata::Metadata;
use crate::peers::Peers;

/// Runs for as long as the replica does.
pub(super) async fn run(_env: &Env, _peers: &Peers, _metadata: &Metadata, _replica: &std::sync::Arc<Replica>) {
    std::future::pending().await
}
