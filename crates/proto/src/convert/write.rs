//! Writes, their results, and the values that are bound to filters.

use std::collections::BTreeMap;

use lockstep_model::{Error, Op, OpResult, Params, Position, Result, Value, WriteReply, WriteRequest, ipc, quoted};

use super::{all, known, missing, try_all};
use crate::v1::{self, OpStatus, op, value::Kind};

const PLAIN_UPSERT: Op = Op::Upsert { if_version: None };

impl From<Value> for v1::Value {
    fn from(value: Value) -> Self {
        let kind = match value {
            Value::Null => return Self { kind: None },
            Value::Bool(x) => Kind::BoolValue(x),
            Value::Int(x) => Kind::IntValue(x),
            Value::Float(x) => Kind::FloatValue(x),
            Value::String(x) => Kind::StringValue(x),
            Value::Binary(x) => Kind::BinaryValue(x.into()),
            Value::Timestamp(x) => Kind::TimestampValue(x),
            Value::List(values) => Kind::ListValue(v1::ValueList { values: all(values) }),
            Value::Json(x) | Value::BigInt(x) => Kind::JsonValue(x),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<v1::Value> for Value {
    type Error = Error;

    fn try_from(value: v1::Value) -> Result<Self> {
        Ok(match value.kind {
            None => Self::Null,
            Some(Kind::BoolValue(x)) => Self::Bool(x),
            Some(Kind::IntValue(x)) => Self::Int(x),
            Some(Kind::FloatValue(x)) if x.is_finite() => Self::Float(x),
            Some(Kind::FloatValue(x)) => return Err(Error::invalid_argument(format!("{x} is not a finite number"))),
            Some(Kind::StringValue(x)) => Self::String(x),
            Some(Kind::BinaryValue(x)) => Self::Binary(x.into()),
            Some(Kind::TimestampValue(x)) => Self::Timestamp(x),
            Some(Kind::ListValue(list)) => Self::List(try_all(list.values)?),
            Some(Kind::JsonValue(x)) => Self::parse_integer(&x).unwrap_or(Self::Json(x)),
        })
    }
}

pub(super) fn wire_params(params: Params) -> BTreeMap<String, v1::Value> {
    params.into_iter().map(|(name, value)| (name, value.into())).collect()
}

pub(super) fn model_params(params: BTreeMap<String, v1::Value>) -> Result<Params> {
    let convert = |(name, value): (String, v1::Value)| match value.try_into() {
        Ok(value) => Ok((name, value)),
        Err::<_, Error>(error) => Err(error.at(format!("param {}", quoted(&name)))),
    };
    params.into_iter().map(convert).collect()
}

impl From<Op> for v1::Op {
    fn from(op: Op) -> Self {
        let number = |version: Option<Position>| version.map(|version| version.0);
        let kind = match op {
            Op::Upsert { if_version } => op::Kind::Upsert(v1::Upsert { if_version: number(if_version) }),
            Op::Patch { columns, create, if_version } => {
                op::Kind::Patch(v1::Patch { if_version: number(if_version), columns, create })
            }
            Op::Delete { if_version } => op::Kind::Delete(v1::Delete { if_version: number(if_version) }),
            Op::DeleteWhere { filter, sequence } => op::Kind::DeleteWhere(v1::DeleteWhere { filter, sequence }),
            Op::Update { set, if_version, sequence } => {
                op::Kind::Update(v1::Update { if_version: number(if_version), set, sequence })
            }
            Op::UpdateWhere { filter, set, sequence } => {
                op::Kind::UpdateWhere(v1::UpdateWhere { filter, set, sequence })
            }
        };
        Self { kind: Some(kind) }
    }
}

impl From<op::Kind> for Op {
    fn from(kind: op::Kind) -> Self {
        match kind {
            op::Kind::Upsert(upsert) => Self::Upsert { if_version: upsert.if_version.map(Position) },
            op::Kind::Patch(v1::Patch { if_version, columns, create }) => {
                Self::Patch { columns, create, if_version: if_version.map(Position) }
            }
            op::Kind::Delete(delete) => Self::Delete { if_version: delete.if_version.map(Position) },
            op::Kind::DeleteWhere(v1::DeleteWhere { filter, sequence }) => Self::DeleteWhere { filter, sequence },
            op::Kind::Update(v1::Update { if_version, set, sequence }) => {
                Self::Update { set, if_version: if_version.map(Position), sequence }
            }
            op::Kind::UpdateWhere(v1::UpdateWhere { filter, set, sequence }) => {
                Self::UpdateWhere { filter, set, sequence }
            }
        }
    }
}

impl v1::WriteRequest {
    pub fn new(table: &str, request: WriteRequest) -> Result<Self> {
        let WriteRequest { request_id, ops, rows, params, all_or_nothing } = request;
        if ops.is_empty() && rows.num_rows() > 0 {
            return Err(Error::invalid_argument("the write has rows but no ops"));
        }
        let implied = ops.len() == rows.num_rows() && ops.iter().all(|op| *op == PLAIN_UPSERT);
        Ok(Self {
            table: table.to_owned(),
            rows: ipc::encode(&rows)?,
            ops: if implied { Vec::new() } else { all(ops) },
            request_id,
            params: wire_params(params),
            all_or_nothing,
        })
    }
}

impl TryFrom<v1::WriteRequest> for WriteRequest {
    type Error = Error;

    fn try_from(request: v1::WriteRequest) -> Result<Self> {
        let rows = ipc::decode(request.rows)?;
        let convert = |(i, op): (usize, v1::Op)| op.kind.map(Op::from).ok_or_else(|| missing(&format!("op {i}: kind")));
        let ops = if request.ops.is_empty() {
            vec![PLAIN_UPSERT; rows.num_rows()]
        } else {
            request.ops.into_iter().enumerate().map(convert).collect::<Result<_>>()?
        };
        let params = model_params(request.params)?;
        Ok(Self { request_id: request.request_id, ops, rows, params, all_or_nothing: request.all_or_nothing })
    }
}

impl From<OpResult> for v1::OpResult {
    fn from(result: OpResult) -> Self {
        let plain = |status: OpStatus| Self { status: status.into(), ..Self::default() };
        match result {
            OpResult::Applied(version) => Self { version: version.0, ..plain(OpStatus::Applied) },
            OpResult::Deleted(rows) => Self { deleted: Some(rows), ..plain(OpStatus::Applied) },
            OpResult::Updated(rows) => Self { updated: Some(rows), ..plain(OpStatus::Applied) },
            OpResult::Aborted => plain(OpStatus::Aborted),
            OpResult::Conflict => plain(OpStatus::Conflict),
            OpResult::NotFound => plain(OpStatus::NotFound),
            OpResult::Stale => plain(OpStatus::Stale),
        }
    }
}

impl TryFrom<v1::OpResult> for OpResult {
    type Error = Error;

    fn try_from(result: v1::OpResult) -> Result<Self> {
        Ok(match known("status", result.status)? {
            OpStatus::Unspecified => return Err(missing("status")),
            OpStatus::Applied => match (result.deleted, result.updated) {
                (Some(rows), _) => Self::Deleted(rows),
                (_, Some(rows)) => Self::Updated(rows),
                _ => Self::Applied(Position(result.version)),
            },
            OpStatus::Aborted => Self::Aborted,
            OpStatus::Conflict => Self::Conflict,
            OpStatus::NotFound => Self::NotFound,
            OpStatus::Stale => Self::Stale,
        })
    }
}

impl From<WriteReply> for v1::WriteResponse {
    fn from(reply: WriteReply) -> Self {
        Self { results: all(reply.results), after: reply.after }
    }
}

impl TryFrom<v1::WriteResponse> for WriteReply {
    type Error = Error;

    fn try_from(reply: v1::WriteResponse) -> Result<Self> {
        Ok(Self { results: try_all(reply.results)?, after: reply.after })
    }
}
