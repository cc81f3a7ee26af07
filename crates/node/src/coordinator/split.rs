//! Validates a write and splits it into one log entry for each shard.
//!
//! Invariant: nothing is proposed unless the whole request is valid, and a shard's ops keep their order.

use std::collections::{BTreeMap, BTreeSet};

use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use lockstep_filter::{Filter, NOW};
use lockstep_model::rows::{conform, hash_cell};
use lockstep_model::{
    Command, Error, KeyEncoder, Op, Params, RequestId, Result, ShardId, ShardWrite, Table, WriteRequest, codec, ipc,
    limits, quoted,
};
use lockstep_shard::query::bind_params;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

/// What a `delete_where` counts as in each shard, beside its text and its parameters.
const DELETE_WHERE_BYTES: usize = 256;

/// One shard's share of a request.
pub(super) struct Part {
    pub shard: ShardId,
    /// Where each of its ops stands in the request.
    pub op_numbers: Vec<usize>,
    pub digest: u64,
    pub entry: Vec<u8>,
}

#[derive(Default)]
struct Share {
    op_numbers: Vec<usize>,
    ops: Vec<Op>,
    rows: Vec<u32>,
    param_names: BTreeSet<String>,
}

/// Gives the shard whose share a current shard's ops belong to: itself, or an ancestor that took them before a split.
pub(super) type ShareOf<'a> = &'a (dyn Fn(ShardId) -> ShardId + Sync);

/// `own_id` stands in where the client chose none.
pub(super) fn split(
    table: &Table,
    request: WriteRequest,
    own_id: RequestId,
    now: i64,
    share_of: ShareOf,
) -> Result<Vec<Part>> {
    let WriteRequest { request_id, ops, rows, mut params, all_or_nothing } = request;
    if ops.iter().any(|op| !op.takes_row()) {
        params = bind_params(table, params, now);
    }
    let client_id = request_id.as_deref().map(hash_request_id).transpose()?;
    let rows = conformed_rows(table, &ops, &rows)?;
    let shares = shares(table, ops, &rows, &params, share_of)?;
    if all_or_nothing && shares.len() > 1 {
        return Err(Error::invalid_argument(format!(
            "all_or_nothing needs every op in one shard, and these span {}; give them the same shard_by values",
            shares.len()
        )));
    }
    let parts = shares.into_iter().map(|(shard, Share { op_numbers, ops, rows: own_rows, param_names })| {
        let rows = match own_rows.len() {
            0 => ipc::no_rows(),
            all if all == rows.num_rows() => rows.clone(),
            _ => take_record_batch(&rows, &UInt32Array::from(own_rows))?,
        };
        let params = param_names.into_iter().filter_map(|name| params.get(&name).cloned().map(|value| (name, value)));
        let params = params.collect();
        let id = client_id.unwrap_or(own_id);
        let mut write = ShardWrite { id, digest: 0, schema: table.version, ops, rows, params, all_or_nothing };
        if client_id.is_some() {
            write.digest = digest(table, &write)?;
        }
        Ok(Part { shard, op_numbers, digest: write.digest, entry: Command::Write(write).encode()? })
    });
    parts.collect()
}

fn hash_request_id(id: &str) -> Result<RequestId> {
    if id.is_empty() || id.len() > limits::REQUEST_ID_BYTES {
        return Err(Error::invalid_argument(format!("request_id must have 1 to {} bytes", limits::REQUEST_ID_BYTES)));
    }
    Ok(RequestId(xxh3_128(id.as_bytes())))
}

fn conformed_rows(table: &Table, ops: &[Op], rows: &RecordBatch) -> Result<RecordBatch> {
    if ops.len() > limits::REQUEST_ROWS {
        return Err(Error::too_large(format!("a write has at most {} ops, not {}", limits::REQUEST_ROWS, ops.len())));
    }
    let row_ops = || ops.iter().enumerate().filter(|(_, op)| op.takes_row());
    let (needed, given) = (row_ops().count(), rows.num_rows());
    if needed != given {
        return Err(Error::invalid_argument(format!("the ops need {needed} rows, and the request has {given}")));
    }
    conform(table, rows, |row| format!("op {}", row_ops().nth(row).map_or(row, |(number, _)| number)))
}

fn shares(
    table: &Table,
    ops: Vec<Op>,
    rows: &RecordBatch,
    params: &Params,
    share_of: ShareOf,
) -> Result<BTreeMap<ShardId, Share>> {
    let keys = (rows.num_rows() > 0).then(|| KeyEncoder::new(table, rows)).transpose()?;
    let sequences = table.sequence_column().and_then(|column| rows.column_by_name(&column.name));
    let mut shares = BTreeMap::<ShardId, Share>::new();
    let (mut row, mut scratch, mut filter_bytes) = (0, Vec::new(), 0);
    for (number, mut op) in ops.into_iter().enumerate() {
        let at_op = |error: Error| error.at(format_args!("op {number}"));
        if let Op::DeleteWhere { filter, sequence } = &op {
            check_sequence(table, &op, sequence.is_some()).map_err(at_op)?;
            let compiled = Filter::compile(table, filter, params).map_err(at_op)?;
            let shards = compiled.shards(table).unwrap_or_else(|| table.shard_ids().collect());
            filter_bytes += shards.len() * (DELETE_WHERE_BYTES + filter.len() + compiled.bound().bytes);
            check_filter_bytes(filter_bytes).map_err(at_op)?;
            for shard in BTreeSet::from_iter(shards.into_iter().map(share_of)) {
                let share = shares.entry(shard).or_default();
                share.param_names.extend(compiled.bound().names.iter().cloned());
                share.op_numbers.push(number);
                share.ops.push(op.clone());
            }
        } else if let Some(keys) = &keys {
            let has_sequence = sequences.is_some_and(|array| array.is_valid(row));
            check_sequence(table, &op, has_sequence).map_err(at_op)?;
            if let Op::Patch { columns, .. } = &mut op {
                settle_patch_columns(table, columns, has_sequence).map_err(at_op)?;
            }
            let share = shares.entry(share_of(keys.shard(row, &mut scratch))).or_default();
            share.op_numbers.push(number);
            share.ops.push(op);
            share.rows.push(row as u32);
            row += 1;
        }
    }
    Ok(shares)
}

/// Each shard logs its filters and compiles them in apply, which every read waits for.
fn check_filter_bytes(bytes: usize) -> Result<()> {
    if bytes > limits::REQUEST_BYTES {
        return Err(Error::too_large(format!(
            "with their parameters, and once for each shard that they span, the filters pass {} MiB; send fewer at once",
            limits::REQUEST_BYTES >> 20
        )));
    }
    Ok(())
}

fn check_sequence(table: &Table, op: &Op, given: bool) -> Result<()> {
    let message = match (table.sequence_column(), op) {
        (None, _) if given => "the table has no sequence column, so \"sequence\" has no meaning".into(),
        (None, _) => return Ok(()),
        (Some(_), _) if given => return Ok(()),
        (Some(column), Op::Patch { columns, if_version: Some(_), .. }) if !columns.contains(&column.name) => {
            return Ok(());
        }
        (Some(column), Op::DeleteWhere { .. }) => {
            format!("delete_where needs a \"sequence\", since {} orders this table's writes", quoted(&column.name))
        }
        (Some(column), _) => format!("sequence column {} is missing or NULL", quoted(&column.name)),
    };
    Err(Error::invalid_argument(message))
}

/// One spelling for one patch: sorted, without the key, and with the sequence if the row carries it.
fn settle_patch_columns(table: &Table, columns: &mut Vec<String>, has_sequence: bool) -> Result<()> {
    columns.iter().try_for_each(|name| table.column(name).map(drop))?;
    columns.retain(|name| table.key_columns().all(|key| key.name != *name));
    columns.extend(table.sequence_column().filter(|_| has_sequence).map(|column| column.name.clone()));
    columns.sort_unstable();
    columns.dedup();
    Ok(())
}

/// Depends on the ops and their values alone, so a repeat matches over either protocol, in any column
/// order, after a column was added, and at another time.
fn digest(table: &Table, write: &ShardWrite) -> Result<u64> {
    let params = BTreeMap::from_iter(write.params.iter().filter(|(name, _)| *name != NOW));
    let mut digest = xxh3_64(&codec::encode(&(&write.ops, params, write.all_or_nothing)));
    for (field, array) in write.rows.schema_ref().fields().iter().zip(write.rows.columns()) {
        let (ty, name) = (table.column(field.name())?.ty, xxh3_64(field.name().as_bytes()));
        let cells =
            (0..array.len()).filter_map(|row| hash_cell(array, ty, row, xxh3_64_with_seed(&row.to_le_bytes(), name)));
        digest = cells.fold(digest, u64::wrapping_add);
    }
    Ok(digest)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::cast::AsArray;
    use arrow_array::types::Int64Type;
    use arrow_array::{ArrayRef, Int64Array};
    use lockstep_model::{Code, ColumnSpec, ColumnType, TableId, TableSpec};

    use super::*;

    fn table() -> Table {
        let columns = ["id", "stock"].map(|name| ColumnSpec { name: name.into(), ty: ColumnType::Int64 }).into();
        let spec = TableSpec { columns, key: vec!["id".into()], shards: Some(4), ..TableSpec::default() };
        Table::create(TableId(1), "t", &spec, 1).unwrap()
    }

    /// Each column holds `ids`.
    fn upserts(columns: &[&str], ids: &[i64]) -> WriteRequest {
        let column = |name| (name, Arc::new(Int64Array::from(ids.to_vec())) as ArrayRef);
        let rows = RecordBatch::try_from_iter(columns.iter().map(column)).unwrap();
        let ops = vec![Op::Upsert { if_version: None }; ids.len()];
        WriteRequest { request_id: Some("once".into()), ops, rows, params: Params::new(), all_or_nothing: false }
    }

    fn writes(request: WriteRequest) -> Result<Vec<(Vec<usize>, ShardWrite)>> {
        let decode = |part: Part| match Command::decode(&part.entry.into()).unwrap() {
            (_, Command::Write(write)) => (part.op_numbers, write),
            other => panic!("{other:?}"),
        };
        Ok(split(&table(), request, RequestId(0), 0)?.into_iter().map(decode).collect(), &|shard| shard)
    }

    #[test]
    fn each_row_goes_to_one_shard_in_order_and_a_filter_to_all_that_it_can_match() {
        let mut request = upserts(&["id"], &Vec::from_iter(0..40));
        request.ops.extend(["stock = 0", "id = 7"].map(|sql| Op::DeleteWhere { filter: sql.into(), sequence: None }));
        let (parts, mut seen) = (writes(request).unwrap(), Vec::new());
        assert_eq!(parts.len(), 4);
        for (numbers, write) in parts {
            let ids = write.rows["id"].as_primitive::<Int64Type>().values().iter().map(|&id| id as usize);
            let filters = [40].into_iter().chain(numbers.contains(&7).then_some(41));
            assert!(numbers.is_sorted());
            assert_eq!(numbers, Vec::from_iter(ids.clone().chain(filters)));
            seen.extend(ids);
        }
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(0..40));
    }

    #[test]
    fn a_repeat_has_the_same_digest_in_any_column_order_and_other_values_do_not() {
        let digest = |columns, id| writes(upserts(columns, &[id])).unwrap()[0].1.digest;
        assert_eq!(digest(&["id", "stock"], 1), digest(&["stock", "id"], 1));
        assert_ne!(digest(&["id", "stock"], 1), digest(&["id", "stock"], 2));
        assert_ne!(digest(&["id", "stock"], 1), digest(&["id"], 1));
    }

    #[test]
    fn one_bad_op_refuses_the_whole_request_and_is_named() {
        let mut request = upserts(&["id"], &[1, 2]);
        request.ops.push(Op::DeleteWhere { filter: "price > 1".into(), sequence: None });
        let refusal = writes(request).unwrap_err();
        assert_eq!((refusal.code, refusal.message.starts_with("op 2")), (Code::InvalidArgument, true), "{refusal}");
        let spanning = WriteRequest { all_or_nothing: true, ..upserts(&["id"], &Vec::from_iter(0..40)) };
        assert!(writes(spanning).unwrap_err().message.contains("these span 4"));
    }
}
