//! Validates a write and divides it into one log entry for each shard.
//!
//! Invariant: nothing is proposed unless the whole request is valid, and a shard's ops keep their order.

use std::collections::{BTreeMap, BTreeSet};

use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use lockstep_filter::{Bound, Filter, NOW, Update};
use lockstep_model::rows::{conform, hash_cell};
use lockstep_model::{
    Command, Error, KeyEncoder, NameIndex, Op, Params, RequestId, Result, SchemaVersion, ShardId, ShardWrite, Table,
    WriteRequest, codec, ipc, limits, quoted,
};
use lockstep_shard::query::bind_params;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

/// What a filter, or one column of a `set`, counts as in each shard, beside its text and its parameters.
const FILTER_BYTES: usize = 256;
const ASSIGNMENT_BYTES: usize = 128;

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

/// What the SQL of one op asks of each shard that gets it.
#[derive(Default)]
struct Expressions {
    /// The shards that its filter can match; `None` for all, or without a filter.
    shards: Option<Vec<ShardId>>,
    param_names: BTreeSet<String>,
    bytes: usize,
}

impl Expressions {
    fn compile(table: &Table, op: &Op, params: &Params) -> Result<Self> {
        let mut all = Self::default();
        if let Op::DeleteWhere { filter, .. } | Op::UpdateWhere { filter, .. } = op {
            let compiled = Filter::compile(table, filter, params)?;
            all.shards = compiled.shards(table);
            all.add(FILTER_BYTES + filter.len(), compiled.bound());
        }
        if let Op::Update { set, sequence, .. } | Op::UpdateWhere { set, sequence, .. } = op {
            let compiled = Update::compile(table, set, *sequence, params)?;
            all.add(set.values().map(|sql| ASSIGNMENT_BYTES + sql.len()).sum(), compiled.bound());
        }
        Ok(all)
    }

    fn add(&mut self, bytes: usize, bound: &Bound) {
        self.bytes += bytes + bound.bytes;
        self.param_names.extend(bound.names.iter().cloned());
    }
}

/// Gives the shard whose share a current shard's ops belong to: itself, or an ancestor that took them before a split.
pub(super) type ShareOf<'a> = &'a (dyn Fn(ShardId) -> ShardId + Sync);

/// `own_id` stands in where the client chose none. The shards share `copy_limit` equally.
pub(super) fn divide(
    table: &Table,
    request: WriteRequest,
    own_id: RequestId,
    now: i64,
    copy_limit: usize,
    share_of: ShareOf,
) -> Result<Vec<Part>> {
    let WriteRequest { request_id, ops, rows, mut params, all_or_nothing } = request;
    if ops.iter().any(Op::has_expressions) {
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
    // Each shard has room for a row of any size.
    let copy_limit = (copy_limit / shares.len().max(1)).max(2 * limits::ROW_BYTES);
    let parts = shares.into_iter().map(|(shard, Share { op_numbers, ops, rows: own_rows, param_names })| {
        let rows = match own_rows.len() {
            0 => ipc::no_rows(),
            all if all == rows.num_rows() => rows.clone(),
            _ => take_record_batch(&rows, &UInt32Array::from(own_rows))?,
        };
        let params = param_names.into_iter().filter_map(|name| params.get(&name).cloned().map(|value| (name, value)));
        let params = params.collect();
        let id = client_id.unwrap_or(own_id);
        let copy_limit = (!table.level.is_first() && ops.iter().any(Op::copies_rows)).then_some(copy_limit);
        let mut write =
            ShardWrite { id, digest: 0, schema: table.version, ops, rows, params, all_or_nothing, copy_limit };
        if client_id.is_some() {
            write.digest = digest(table, &write)?;
        }
        Ok(Part { shard, op_numbers, digest: write.digest, entry: Command::encode_write(table, write)? })
    });
    parts.collect()
}

/// An entry that a shard answers if it remembers the id, and that it can never apply.
pub(super) fn recall_entry(request_id: &str) -> Result<Vec<u8>> {
    let (id, schema, rows) = (hash_request_id(request_id)?, SchemaVersion(u64::MAX), ipc::no_rows());
    Command::Write(ShardWrite {
        id,
        digest: 0,
        schema,
        ops: Vec::new(),
        rows,
        params: Params::new(),
        all_or_nothing: false,
        copy_limit: None,
    })
    .encode()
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
    let names = std::cell::LazyCell::new(|| table.column_names());
    let (mut row, mut scratch, mut expression_bytes) = (0, Vec::new(), 0);
    for (number, mut op) in ops.into_iter().enumerate() {
        let at_op = |error: Error| error.at(format_args!("op {number}"));
        let has_sequence = match &op {
            Op::DeleteWhere { sequence, .. } | Op::Update { sequence, .. } | Op::UpdateWhere { sequence, .. } => {
                sequence.is_some()
            }
            _ => sequences.is_some_and(|array| array.is_valid(row)),
        };
        check_sequence(table, &op, has_sequence).map_err(at_op)?;
        let Expressions { shards, param_names, bytes } = Expressions::compile(table, &op, params).map_err(at_op)?;
        if !op.takes_row() {
            let shards = shards.unwrap_or_else(|| table.shard_ids().collect());
            expression_bytes += shards.len() * bytes;
            check_expression_bytes(expression_bytes).map_err(at_op)?;
            for shard in BTreeSet::from_iter(shards.into_iter().map(share_of)) {
                let share = shares.entry(shard).or_default();
                share.param_names.extend(param_names.iter().cloned());
                share.op_numbers.push(number);
                share.ops.push(op.clone());
            }
        } else if let Some(keys) = &keys {
            expression_bytes += bytes;
            check_expression_bytes(expression_bytes).map_err(at_op)?;
            if let Op::Patch { columns, .. } = &mut op {
                settle_patch_columns(table, &names, columns, has_sequence).map_err(at_op)?;
            }
            let share = shares.entry(share_of(keys.shard(row, &mut scratch))).or_default();
            share.param_names.extend(param_names);
            share.op_numbers.push(number);
            share.ops.push(op);
            share.rows.push(row as u32);
            row += 1;
        }
    }
    Ok(shares)
}

/// Each shard logs its expressions and compiles them in apply, which every read waits for.
fn check_expression_bytes(bytes: usize) -> Result<()> {
    if bytes > limits::REQUEST_BYTES {
        return Err(Error::too_large(format!(
            "with their parameters, and once for each shard that they span, the filters and updates pass {} MiB; \
             send fewer at once",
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
        (Some(_), Op::Update { if_version: Some(_), .. }) => return Ok(()),
        (Some(column), _) if op.has_expressions() => {
            let need = match op {
                Op::Update { .. } => "update needs a \"sequence\" or an \"if_version\"",
                Op::UpdateWhere { .. } => "update_where needs a \"sequence\"",
                _ => "delete_where needs a \"sequence\"",
            };
            format!("{need}, since {} orders this table's writes", quoted(&column.name))
        }
        (Some(column), _) => format!("sequence column {} is missing or NULL", quoted(&column.name)),
    };
    Err(Error::invalid_argument(message))
}

/// One spelling for one patch: sorted, without the key, and with the sequence if the row carries it.
fn settle_patch_columns(
    table: &Table,
    names: &NameIndex<'_>,
    columns: &mut Vec<String>,
    has_sequence: bool,
) -> Result<()> {
    if let Some(unknown) = columns.iter().find(|name| names.place(name).is_none()) {
        return Err(table.unknown_column(unknown));
    }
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
    let names = table.column_names();
    for (field, array) in write.rows.schema_ref().fields().iter().zip(write.rows.columns()) {
        let place = names.place(field.name()).ok_or_else(|| table.unknown_column(field.name()))?;
        let (ty, name) = (table.columns[place].ty, xxh3_64(field.name().as_bytes()));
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
    use lockstep_model::{Code, ColumnSpec, ColumnType, FeatureLevel, Position, TableId, TableSpec, Value};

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

    fn decoded(table: &Table, entry: Vec<u8>) -> ShardWrite {
        match Command::decode(&entry.into()).unwrap().1 {
            Command::Write(write) => write,
            Command::SmallWrites(one) => {
                ShardWrite { rows: lockstep_model::SmallWrite::rows(table, &one).unwrap(), ..one[0].write.clone() }
            }
            other => panic!("{other:?}"),
        }
    }

    fn writes(request: WriteRequest) -> Result<Vec<(Vec<usize>, ShardWrite)>> {
        let decode = |part: Part| (part.op_numbers, decoded(&table(), part.entry));
        Ok(divide(&table(), request, RequestId(0), 0, usize::MAX, &|shard| shard)?.into_iter().map(decode).collect())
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

    fn update(sql: &str, if_version: Option<Position>, sequence: Option<i64>) -> WriteRequest {
        let ops = vec![Op::Update { set: [("stock".into(), sql.into())].into(), if_version, sequence }];
        let params = [("by".into(), 2.into()), ("unused".into(), 3.into())].into();
        WriteRequest { ops, params, ..upserts(&["id"], &[1]) }
    }

    fn only_part(table: &Table, request: WriteRequest, now: i64) -> Result<Part> {
        Ok(divide(table, request, RequestId(0), now, usize::MAX, &|shard| shard)?.remove(0))
    }

    #[test]
    fn an_update_carries_the_parameters_that_it_uses_and_its_digest_leaves_out_the_time() {
        let mut table = table();
        table.level = FeatureLevel::SECOND;
        let part = |sql, now| only_part(&table, update(sql, None, None), now).unwrap();
        let sql = "stock + $by + extract(year FROM now())";
        let write = decoded(&table, part(sql, 5).entry);
        assert_eq!(write.params, [("by".into(), 2.into()), (NOW.into(), Value::Timestamp(5))].into());
        assert_eq!(part(sql, 5).digest, part(sql, 6).digest);
        assert_ne!(part(sql, 5).digest, part("stock + $by", 5).digest);
    }

    #[test]
    fn an_update_needs_the_second_level_and_follows_the_rules_of_a_sequence() {
        let refusal = |table: &Table, request| only_part(table, request, 0).err().map(|error| error.message);
        let mut table = table();
        assert!(refusal(&table, update("1", None, None)).unwrap().contains("needs feature level 2"));
        table.level = FeatureLevel::SECOND;
        assert!(refusal(&table, update("1", None, Some(1))).unwrap().contains("no sequence column"));
        table.sequence = Some(table.column("stock").unwrap().id);
        assert!(refusal(&table, update("1", None, None)).unwrap().contains("or an \"if_version\""));
        assert_eq!(refusal(&table, update("1", Some(Position(3)), None)), None);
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
