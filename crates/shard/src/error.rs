//! How reads, apply and maintenance fail. What a log entry *does* is never an error: it is an `Applied`.

use std::io;
use std::path::Path;

use arrow_schema::ArrowError;
use lockstep_env::files::exhausted_limit;
use lockstep_model::{Corrupt, Error};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    /// For the user. The replica is healthy.
    #[error(transparent)]
    Refused(#[from] Error),
    /// The replica must be set aside; another may answer.
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error("the read was cancelled")]
    Cancelled,
}

/// A failure of this replica's storage. Unless it [is retryable](Self::is_retryable), set the replica aside.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StorageError {
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    /// Nothing was changed, and nothing may be: this is not damage.
    #[error("{file} has format {found}, and this build reads up to {known}; run a newer Lockstep")]
    NewerFormat { file: String, found: u32, known: u32 },
    /// What the step had written is removed again.
    #[error("no space is left to write {file}")]
    DiskFull { file: String },
    /// The system has none left of something that others will give back. This is not damage.
    #[error("{file}: {limit}")]
    Exhausted { file: String, limit: &'static str },
    #[error("{file}: {reason}")]
    Io { file: String, reason: String },
    /// The shard was closed, or is taking a peer's checkpoint.
    #[error("the replica is closing or being replaced")]
    Interrupted,
    #[error("{0}")]
    Internal(Error),
}

/// An entry could not be applied here. Going on would diverge, so the shard applies nothing more.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("the replica has halted: {0}")]
pub struct Halt(#[from] pub StorageError);

impl StorageError {
    /// The shard is unharmed, and the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::DiskFull { .. } | Self::Exhausted { .. } | Self::Interrupted)
    }

    pub(crate) fn io(path: &Path, error: &io::Error) -> Self {
        let file = path.display().to_string();
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull { file },
            _ if let Some(limit) = exhausted_limit(error) => Self::Exhausted { file, limit },
            _ => Self::Io { file, reason: error.to_string() },
        }
    }
}

impl From<ArrowError> for ReadError {
    fn from(error: ArrowError) -> Self {
        Self::Refused(error.into())
    }
}

impl From<ArrowError> for StorageError {
    fn from(error: ArrowError) -> Self {
        Self::Internal(error.into())
    }
}

impl From<ReadError> for StorageError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Refused(error) => Self::Internal(error),
            ReadError::Corrupt(corrupt) => Self::Corrupt(corrupt),
            ReadError::Cancelled => Self::Interrupted,
        }
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Refused(error) => error,
            ReadError::Corrupt(corrupt) => corrupt.into(),
            ReadError::Cancelled => Self::unavailable(error.to_string()),
        }
    }
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        match error {
            StorageError::DiskFull { .. } => Self::disk_full(error.to_string()),
            StorageError::Exhausted { .. } => Self::overloaded(error.to_string()),
            StorageError::Interrupted => Self::unavailable(error.to_string()),
            _ => Self::internal(error.to_string()),
        }
    }
}
