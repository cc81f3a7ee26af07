//! Keys typed on the command line, as Arrow rows.

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow_array::RecordBatch;
use lockstep_model::{TableSpec, quoted};

use super::batch::Batcher;
use super::change::Action;
use super::convert::convert;
use crate::files::{Cell, json};
use crate::spelling::Style;

/// Each key is a value, values separated by commas, or a JSON object. `sequence` is added to each.
pub fn key_rows(table: &TableSpec, keys: &[String], sequence: Option<&str>) -> Result<RecordBatch> {
    let names = table.key.iter().chain(table.sequence.as_ref().filter(|_| sequence.is_some()));
    let columns = names.filter_map(|name| table.columns.iter().find(|column| column.name == *name)).cloned().collect();
    let spec = TableSpec { columns, ..table.clone() };
    let mut batcher = Batcher::new(&spec);
    for key in keys {
        let mut cells = cells_of(key, &spec.key).with_context(|| format!("key {}", quoted(key)))?;
        cells.extend(sequence.map(|text| Cell::Text(text.into())));
        let row = cells.iter().zip(&spec.columns).map(|(cell, column)| {
            convert(cell, column.ty, Style::default())
                .map(Some)
                .map_err(|why| format!("column {}: {why}", quoted(&column.name)))
        });
        let pushed = row.collect::<Result<Vec<_>, _>>().and_then(|row| batcher.push(Action::Delete, &row));
        pushed.map_err(|why| anyhow!("key {}: {why}", quoted(key)))?;
    }
    Ok(batcher.take()?.context("name at least one key")?.request.rows)
}

fn cells_of<'a>(key: &'a str, columns: &[String]) -> Result<Vec<Cell<'a>>> {
    if let Ok(fields) = json::fields(key) {
        if let Some((name, _)) = fields.iter().find(|(name, _)| !columns.iter().any(|column| column == name)) {
            bail!("{} is not one of the key's columns, {}", quoted(name), columns.join(","));
        }
        let cell = |column| fields.iter().find(|(name, _)| name == column).map_or(Cell::Null, |(_, cell)| cell.clone());
        return Ok(columns.iter().map(cell).collect());
    }
    let cells: Vec<_> = key.splitn(columns.len(), ',').map(|text| Cell::Text(text.into())).collect();
    ensure!(cells.len() == columns.len(), "expected a value for each of {}", columns.join(","));
    Ok(cells)
}
