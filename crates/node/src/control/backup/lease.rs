//! Keeps a sweep from deleting a file that a running backup counts on, across every cluster that shares a store.
//!
//! Each side first writes a lease and then looks for the other's, so at least one of them sees the other.
//! A backup then waits, and a sweep gives up. Ages are read from the store's own clock.

use std::sync::Arc;
use std::time::Duration;

use lockstep_env::{Env, Instant};
use lockstep_model::{Error, Result};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::repository::{Repository, store_error};
use crate::env::files::is_hex;

pub(super) const RECHECK: Duration = Duration::from_millis(200);
const RENEWAL: Duration = Duration::from_secs(5);
/// A lease that has not been renewed for this long was left by a crash.
const LIFETIME: Duration = Duration::from_secs(60);
const FOLDER: &str = "leases";

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Backup,
    Sweep,
}

pub(super) struct Lease {
    env: Env,
    store: Arc<dyn ObjectStore>,
    path: Path,
    purpose: Purpose,
    renewed: Arc<Mutex<Instant>>,
    renewer: AbortOnDropHandle<()>,
}

impl Purpose {
    fn name(self) -> &'static str {
        match self {
            Self::Backup => "backup",
            Self::Sweep => "sweep",
        }
    }
}

fn is_lease(name: &str) -> bool {
    let is_purpose = |text| [Purpose::Backup, Purpose::Sweep].iter().any(|purpose| purpose.name() == text);
    name.split_once('-').is_some_and(|(purpose, random)| is_purpose(purpose) && is_hex(random, 16))
}

impl Lease {
    pub async fn take(repository: &Repository, purpose: Purpose) -> Result<Self> {
        let (env, store) = (repository.env.clone(), repository.store.clone());
        let path = Path::from(format!("{FOLDER}/{}-{:016x}", purpose.name(), env.random::<u64>()));
        let renewed = Arc::new(Mutex::new(env.now()));
        store.put(&path, PutPayload::new()).await.map_err(store_error)?;
        let renewer =
            AbortOnDropHandle::new(env.spawn(renew(env.clone(), store.clone(), path.clone(), renewed.clone())));
        Ok(Self { env, store, path, purpose, renewed, renewer })
    }

    /// Whether a live lease has the other purpose. Dead ones are removed.
    pub async fn is_opposed(&self, repository: &Repository) -> Result<bool> {
        let listed = repository.list(FOLDER, is_lease).await?.into_iter();
        let leases: Vec<_> = listed.map(|(_, lease)| lease).filter(|lease| lease.size == 0).collect();
        let own = leases.iter().find(|lease| lease.location == self.path).ok_or_else(lost)?;
        let mut opposed = false;
        for lease in &leases {
            if (own.last_modified - lease.last_modified).to_std().is_ok_and(|age| age > LIFETIME) {
                self.store.delete(&lease.location).await.ok();
            } else {
                opposed |= lease.location.filename().is_some_and(|name| !name.starts_with(self.purpose.name()));
            }
        }
        Ok(opposed)
    }

    /// Fails well before others would take this lease for dead.
    pub fn check(&self) -> Result<()> {
        if self.env.elapsed(*self.renewed.lock()) < LIFETIME / 2 { Ok(()) } else { Err(lost()) }
    }

    pub async fn release(self) {
        self.renewer.abort();
        if let Err(error) = self.store.delete(&self.path).await {
            tracing::warn!(%error, "a lease in the backup store is left to expire");
        }
    }
}

/// Stops once the lease may have lapsed, since another may have acted on that.
async fn renew(env: Env, store: Arc<dyn ObjectStore>, path: Path, renewed: Arc<Mutex<Instant>>) {
    loop {
        env.sleep(RENEWAL).await;
        let now = env.now();
        let stored = store.put(&path, PutPayload::new()).await.is_ok();
        let mut renewed = renewed.lock();
        if env.elapsed(*renewed) >= LIFETIME / 2 {
            return;
        } else if stored {
            *renewed = now;
        }
    }
}

fn lost() -> Error {
    Error::unavailable("the lease in the backup store has lapsed")
}
