//! This process and what it has to itself. The clock, randomness and threads come from [`lockstep_env::Env`].

mod data_dir;
pub mod files;
mod identity;
mod process;
pub mod sealed;

use lockstep_env::Env;
use lockstep_model::{Error, Result};

pub use self::data_dir::DataDir;
pub use self::identity::{Identity, RecoveryStage};
pub use self::process::Process;

/// Runs work that blocks off the async threads. A panic in it becomes an error.
pub async fn blocking<T: Send + 'static>(env: &Env, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    env.blocking(work).await.map_err(|error| Error::internal(error.to_string()))?
}
