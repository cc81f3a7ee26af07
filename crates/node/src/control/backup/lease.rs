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

const RECHECK: Duration = Duration::from_millis(200);
const RENEWAL: Duration = Duration::from_secs(5);
/// A lease that has not been renewed for this long was left by a crash.
const LIFETIME: Duration = Duration::from_secs(60);
/// One that is this old has missed a renewal.
const OVERDUE: Duration = Duration::from_secs(8);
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

    /// The age of the newest live lease that has the other purpose. Dead ones are removed.
    pub async fn opponent(&self, repository: &Repository) -> Result<Option<Duration>> {
        let listed = repository.list(FOLDER, is_lease).await?.into_iter();
        let leases: Vec<_> = listed.map(|(_, lease)| lease).filter(|lease| lease.size == 0).collect();
        let own = leases.iter().find(|lease| lease.location == self.path).ok_or_else(lost)?;
        let mut ages = Vec::new();
        for lease in &leases {
            let age = (own.last_modified - lease.last_modified).to_std().unwrap_or_default();
            if age > LIFETIME {
                self.store.delete(&lease.location).await.ok();
            } else if lease.location.filename().is_some_and(|name| !name.starts_with(self.purpose.name())) {
                ages.push(age);
            }
        }
        Ok(ages.into_iter().min())
    }

    /// For a backup. A sweep that has fallen silent may yet delete a file, so this then says how long that can last.
    pub async fn wait_for_sweeps(&self, repository: &Repository) -> Result<()> {
        let mut has_waited = false;
        while let Some(age) = self.opponent(repository).await? {
            if age > OVERDUE {
                let seconds = (LIFETIME - age).as_secs() + 1;
                return Err(Error::unavailable(format!(
                    "a node stopped while it deleted unused files from the backup store; \
                     its lease lapses in {seconds} s, so back up again then"
                )));
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("a backup waits while unused files are deleted from its store");
            }
            self.env.sleep(RECHECK).await;
        }
        Ok(())
    }

    /// Gives `work` up, retries and all, well before others would take this lease for dead.
    pub async fn while_held(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let deadline = *self.renewed.lock() + LIFETIME / 2;
        if self.env.now() >= deadline {
            return Err(lost());
        }
        self.env.timeout_at(deadline, work).await.unwrap_or_else(|_| Err(lost()))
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
