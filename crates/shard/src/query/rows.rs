//! Reads that return cells: of rows named by key, or of the next rows in key order.

use lockstep_filter::Ranks;
use lockstep_model::rows::cell_bytes;
use lockstep_model::{Column, ColumnId, Error, Key, Position, Value};

use super::field::{self, Field};
use super::key_order::KeyOrder;
use super::selector::Selector;
use super::{Chunk, HighlightSpec, Operand, ReplyBytes, Rows, ShardReply};
use crate::search::text::Highlights;
use crate::{ReadError, Reader, RowAddress};

/// What a row costs in a chunk beside its key and its cells' contents: its version and the key's vector.
const ROW_OVERHEAD: usize = size_of::<Position>() + size_of::<Key>();

pub fn fetch(
    reader: &Reader,
    keys: &[Key],
    columns: &[ColumnId],
    highlight: Option<&HighlightSpec>,
    max_bytes: Option<usize>,
) -> Result<ShardReply, ReadError> {
    let addresses = each_key(reader, keys, |key| Ok(reader.find(key)?))?;
    let found = addresses.iter().map(Option::is_some).collect();
    let addresses: Vec<RowAddress> = addresses.into_iter().flatten().collect();
    let located = reader.locate(&addresses, resolve(reader, columns)?)?;
    if max_bytes.is_some_and(|most| located.bytes > most) {
        return Ok(ShardReply::RowBytes(located.bytes));
    }
    let rows = located.copy()?;
    let mut highlights = Vec::new();
    if let Some(spec) = highlight {
        let highlighter = Highlights::new(reader, spec)?;
        for &address in &addresses {
            reader.check_cancelled()?;
            highlights.push(highlighter.of_row(reader, address)?);
        }
    }
    Ok(ShardReply::Rows(Rows { found, rows, highlights }))
}

pub fn contains(reader: &Reader, keys: &[Key], since: Option<Position>) -> Result<Vec<bool>, ReadError> {
    each_key(reader, keys, |key| match since {
        Some(since) => reader.changed_since(key, since),
        None => Ok(reader.find(key)?.is_some()),
    })
}

pub fn values(
    reader: &Reader,
    keys: &[Key],
    operands: &[Operand],
    ranks: &[[Option<f64>; 3]],
) -> Result<Vec<Vec<Value>>, ReadError> {
    let (fields, mut bytes) = (Field::all(reader.table(), operands)?, ReplyBytes::of(reader));
    let mut ranks = ranks.iter().copied().map(Ranks);
    each_key(reader, keys, |key| {
        let ranks = ranks.next().unwrap_or_default();
        let address =
            reader.find(key)?.ok_or_else(|| Error::internal("a row that was found is not in its snapshot"))?;
        let source = reader.source(address);
        let (block, place) = source.locate(address.row);
        let values = fields.iter().map(|field| Ok(field.open(source, block)?.value(place, &ranks)));
        let values = values.collect::<Result<Vec<_>, ReadError>>()?;
        bytes.add(field::bytes_of(&values), "values to sort and count by")?;
        Ok(values)
    })
}

pub fn chunk(
    mut selector: Selector<'_>,
    columns: &[ColumnId],
    after: Option<&Key>,
    max_bytes: usize,
) -> Result<Chunk, ReadError> {
    let reader = selector.reader;
    let columns = resolve(reader, columns)?;
    // A NULL takes its slot in an array too: all of a vector's, or about a word.
    let slots = columns.iter().map(|column| column.ty.vector_bytes().unwrap_or(8));
    let fixed_bytes = ROW_OVERHEAD + slots.sum::<usize>();
    let is_variable = |column: &&Column| column.ty.dimensions().is_none() && !column.ty.data_type().is_primitive();
    let variable: Vec<&Column> = columns.iter().filter(is_variable).collect();

    let mut matches = KeyOrder::new(&mut selector, after)?;
    let (mut keys, mut addresses, mut bytes) = (Vec::new(), Vec::new(), 0);
    let last = loop {
        let Some((address, key)) = matches.next()? else { break true };
        if bytes >= max_bytes.max(1) {
            break false;
        }
        let source = reader.source(address);
        let (block, place) = source.locate(address.row);
        bytes += fixed_bytes + key.len();
        for column in &variable {
            bytes += source.stored_column(block, column.id)?.map_or(0, |array| cell_bytes(array, column.ty, place));
        }
        keys.push(Key(key.to_vec()));
        addresses.push(address);
    };
    Ok(Chunk { keys, rows: reader.gather(&addresses, &columns)?, last })
}

fn resolve(reader: &Reader, columns: &[ColumnId]) -> Result<Vec<Column>, Error> {
    columns.iter().map(|&id| field::column_of(reader.table(), id).cloned()).collect()
}

fn each_key<T>(
    reader: &Reader,
    keys: &[Key],
    mut read: impl FnMut(&[u8]) -> Result<T, ReadError>,
) -> Result<Vec<T>, ReadError> {
    keys.iter().map(|key| reader.check_cancelled().and_then(|()| read(&key.0))).collect()
}
