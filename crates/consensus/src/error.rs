//! The ways in which consensus fails. Each says whether the thing asked for may have happened.

use std::fmt::Display;
use std::io;
use std::path::Path;

use lockstep_model::NodeId;

use crate::raft::wire::Malformed;

/// Why a call to a peer gave no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The peer's handler never saw the call.
    #[error("{0}")]
    NotDelivered(String),
    /// The peer is of another cluster or protocol version, or one of the two builds is too old. Its handler never saw the call.
    #[error("{0}")]
    Refused(String),
    /// The handler may have run.
    #[error("{0}")]
    Unknown(String),
}

/// Why a proposal gave no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProposeError {
    /// It is in no log, and never will be. A stopped group answers this too.
    #[error("this replica is not the leader")]
    NotLeader { hint: Option<NodeId> },
    /// It is in no log, and never will be.
    #[error("too many writes are in flight")]
    Overloaded,
    /// Leadership was lost or the group stopped after the entry was appended. It may yet apply.
    #[error("the leader changed before the write was committed")]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("this replica is not the leader")]
    NotLeader { hint: Option<NodeId> },
    /// No leader, no majority or no peer for now. Trying again may work.
    #[error("{0}")]
    Unavailable(String),
    /// The group was stopped, or has halted.
    #[error("the replica is stopped")]
    Stopped,
    /// A file cannot be read or written, has a newer format, or does not fit its machine. The message names it.
    #[error("{0}")]
    Storage(String),
    /// A file of the log is flipped, cut short or missing. The message names it.
    #[error("{0}")]
    Damaged(String),
    /// The request or the configuration makes no sense.
    #[error("{0}")]
    Invalid(String),
}

impl From<Error> for lockstep_model::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NotLeader { .. } | Error::Unavailable(_) | Error::Stopped => Self::unavailable(error.to_string()),
            Error::Storage(message) | Error::Damaged(message) => Self::internal(message),
            Error::Invalid(message) => Self::invalid_argument(message),
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<Malformed> for CallError {
    fn from(error: Malformed) -> Self {
        Self::Unknown(error.to_string())
    }
}

pub(crate) fn damaged(path: &Path, how: impl Display) -> Error {
    Error::Damaged(format!("{}: the log is damaged: {how}", path.display()))
}

pub(crate) fn storage(path: &Path, cause: impl Display) -> Error {
    Error::Storage(format!("{}: {cause}", path.display()))
}
