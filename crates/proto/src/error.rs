//! An [`Error`] as a gRPC status. The code and a write's outcome travel in metadata, since gRPC's codes are coarser.

use lockstep_model::{Code, Error, Outcome};
use tonic::Status;
use tonic::metadata::MetadataValue;

const CODE_KEY: &str = "lockstep-code";
const OUTCOME_KEY: &str = "lockstep-outcome";
/// The message is percent-encoded into a header, and many clients refuse headers over 8 KiB.
const MESSAGE_BYTES: usize = 2000;

pub fn to_status(error: Error) -> Status {
    let code = match error.code {
        Code::InvalidArgument => tonic::Code::InvalidArgument,
        Code::Unauthenticated => tonic::Code::Unauthenticated,
        Code::PermissionDenied => tonic::Code::PermissionDenied,
        Code::NotFound => tonic::Code::NotFound,
        Code::AlreadyExists => tonic::Code::AlreadyExists,
        Code::SnapshotExpired => tonic::Code::FailedPrecondition,
        Code::TooLarge => tonic::Code::OutOfRange,
        Code::Overloaded | Code::DiskFull => tonic::Code::ResourceExhausted,
        Code::Internal => tonic::Code::Internal,
        Code::Unavailable => tonic::Code::Unavailable,
    };
    let mut status = Status::new(code, &error.message[..error.message.floor_char_boundary(MESSAGE_BYTES)]);
    status.metadata_mut().insert(CODE_KEY, MetadataValue::from_static(error.code.name()));
    if let Some(outcome) = error.outcome {
        status.metadata_mut().insert(OUTCOME_KEY, MetadataValue::from_static(outcome.name()));
    }
    status
}

/// Whether [`to_status`] made this status, and not a transport or a proxy.
pub fn is_own_status(status: &Status) -> bool {
    status.metadata().contains_key(CODE_KEY)
}

/// The inverse of [`to_status`]. A status that Lockstep did not make, such as that of a broken connection,
/// gets the nearest code and no outcome.
pub fn from_status(status: &Status) -> Error {
    use tonic::Code as Grpc;
    let field = |key| status.metadata().get(key).and_then(|value| value.to_str().ok());
    let code = field(CODE_KEY).and_then(Code::from_name).unwrap_or(match status.code() {
        Grpc::InvalidArgument => Code::InvalidArgument,
        Grpc::Unauthenticated => Code::Unauthenticated,
        Grpc::PermissionDenied => Code::PermissionDenied,
        Grpc::NotFound => Code::NotFound,
        Grpc::AlreadyExists => Code::AlreadyExists,
        Grpc::OutOfRange => Code::TooLarge,
        Grpc::ResourceExhausted => Code::Overloaded,
        Grpc::Unavailable | Grpc::Cancelled | Grpc::DeadlineExceeded | Grpc::Unknown | Grpc::Aborted => {
            Code::Unavailable
        }
        _ => Code::Internal,
    });
    let outcome = [Outcome::NotApplied, Outcome::Unknown].into_iter().find(|o| Some(o.name()) == field(OUTCOME_KEY));
    Error { code, message: status.message().to_owned(), outcome }
}
