//! The obvious twin of a shard: a plain map, copied whole for each position.

use std::collections::BTreeMap;

use lockstep_model::{Column, ColumnId, Error, Op, OpResult, Position, Result, Table, Value};

/// The places of the columns that every random table starts with.
pub const SEQUENCE: usize = 1;
pub const NUMBER: usize = 2;
pub const BODY: usize = 3;
pub const VECTOR: usize = 4;
pub const EXPIRY: usize = 5;

type Test = fn(i64, Option<i64>) -> bool;

/// Filters on the key and on `n`, each with its meaning.
pub const FILTERS: [(&str, Test); 5] = [
    ("n = 3", |_, n| n == Some(3)),
    ("n IS NULL", |_, n| n.is_none()),
    ("id >= 10 AND id < 16", |id, _| (10..16).contains(&id)),
    ("NOT n < 7 OR id = 2", |id, n| n.is_some_and(|n| n >= 7) || id == 2),
    ("n IN (1, 5) AND id > 20", |id, n| matches!(n, Some(1 | 5)) && id > 20),
];

/// A column's new value, given the old row; `None` for a division by zero.
type Formula = fn(&[Value]) -> Option<Value>;

/// What an update may set a column to, each with its meaning.
pub const FORMULAS: [(&str, &str, Formula); 8] = [
    ("n", "(n + 1) % 10", |row| Some(int(&row[NUMBER]).map_or(Value::Null, |n| ((n + 1) % 10).into()))),
    ("n", "coalesce(n, id % 10)", |row| Some(int(&row[NUMBER]).or(int(&row[0]).map(|id| id % 10))?.into())),
    ("n", "9 / n", |row| int(&row[NUMBER]).map_or(Some(Value::Null), |n| Some(9_i64.checked_div(n)?.into()))),
    ("body", "CASE WHEN n > 4 THEN 'raft log' ELSE body END", |row| {
        Some(if int(&row[NUMBER]) > Some(4) { "raft log".into() } else { row[BODY].clone() })
    }),
    ("emb", "coalesce(emb, [coalesce(n, 2), 1])", |row| {
        let made = Value::List(vec![(int(&row[NUMBER]).unwrap_or(2) as f64).into(), 1.0.into()]);
        Some(if row[VECTOR].is_null() { made } else { row[VECTOR].clone() })
    }),
    ("emb", "NULL", |_| Some(Value::Null)),
    ("until", "until + interval '7 microseconds'", |row| {
        Some(time(&row[EXPIRY]).map_or(Value::Null, |until| Value::Timestamp(until + 7)))
    }),
    ("until", "NULL", |_| Some(Value::Null)),
];

#[derive(Clone, Default)]
pub struct Model(pub BTreeMap<i64, Entry>);

#[derive(Clone, Default)]
pub struct Entry {
    pub version: Position,
    sequence: Option<i64>,
    /// `None` once deleted.
    cells: Option<BTreeMap<ColumnId, Value>>,
}

fn int(value: &Value) -> Option<i64> {
    if let Value::Int(number) = value { Some(*number) } else { None }
}

fn time(value: &Value) -> Option<i64> {
    if let Value::Timestamp(micros) = value { Some(*micros) } else { None }
}

impl Model {
    pub fn write(
        &mut self,
        table: &Table,
        at: Position,
        ops: &[(Op, Vec<Value>)],
        all_or_nothing: bool,
    ) -> Result<Vec<OpResult>> {
        let before = self.clone();
        let results: Result<Vec<_>> = ops.iter().map(|(op, row)| self.op(table, at, op, row)).collect();
        let results = results.inspect_err(|_| *self = before.clone())?;
        if !all_or_nothing || results.iter().all(|result| result.status() == "applied") {
            return Ok(results);
        }
        *self = before;
        let aborted = |result: OpResult| if result.status() == "applied" { OpResult::Aborted } else { result };
        Ok(results.into_iter().map(aborted).collect())
    }

    pub fn expire(&mut self, table: &Table, version: Position, before: i64, most: usize) {
        for (_, id) in self.expiries(table).into_iter().filter(|&(until, _)| until <= before).take(most) {
            self.0.insert(id, Entry { version, sequence: self.0[&id].sequence, cells: None });
        }
    }

    /// The time and key of each row that will expire, in that order.
    pub fn expiries(&self, table: &Table) -> Vec<(i64, i64)> {
        let rows = self.rows(table, None).into_iter();
        let mut expiries = Vec::from_iter(rows.filter_map(|(id, row)| Some((time(&row[EXPIRY])?, id))));
        expiries.sort_unstable();
        expiries
    }

    /// The visible rows that pass `filter`, by key: every column, then the version.
    pub fn rows(&self, table: &Table, filter: Option<&str>) -> Vec<(i64, Vec<Value>)> {
        let test = filter.map(|sql| FILTERS.iter().find(|filter| filter.0 == sql).unwrap().1);
        let rows = self.0.iter().filter_map(|(&id, entry)| {
            let cells = entry.cells.as_ref()?;
            let cell = |column: &Column| cells.get(&column.id).cloned().unwrap_or(Value::Null);
            Some((id, table.columns.iter().map(cell).chain([Value::Int(entry.version.0 as i64)]).collect::<Vec<_>>()))
        });
        rows.filter(|(id, row)| test.is_none_or(|test| test(*id, int(&row[NUMBER])))).collect()
    }

    fn update(
        &mut self,
        table: &Table,
        version: Position,
        id: i64,
        set: &BTreeMap<String, String>,
        sequence: Option<i64>,
    ) -> Result<()> {
        let old = self.rows(table, None).into_iter().find(|row| row.0 == id).unwrap().1;
        let entry = self.0.get_mut(&id).unwrap();
        let cells = entry.cells.as_mut().unwrap();
        for (name, sql) in set {
            let formula = FORMULAS.iter().find(|formula| formula.0 == name && formula.1 == sql).unwrap().2;
            let refusal = format!("updating the row with id = {id}: column {name:?}: division by zero");
            cells.insert(table.column(name)?.id, formula(&old).ok_or(Error::invalid_argument(refusal))?);
        }
        cells.extend(table.sequence.zip(sequence.map(Value::Int)));
        (entry.version, entry.sequence) = (version, sequence.or(entry.sequence));
        Ok(())
    }

    fn op(&mut self, table: &Table, version: Position, op: &Op, row: &[Value]) -> Result<OpResult> {
        let if_version = match op {
            Op::DeleteWhere { filter, sequence } => {
                let matches = self.rows(table, Some(filter)).into_iter().map(|(id, _)| id);
                let doomed: Vec<_> = matches.filter(|id| self.0[id].sequence <= *sequence).collect();
                self.0.extend(doomed.iter().map(|&id| (id, Entry { version, sequence: *sequence, cells: None })));
                return Ok(OpResult::Deleted(doomed.len() as u64));
            }
            Op::UpdateWhere { filter, set, sequence } => {
                let matches = self.rows(table, Some(filter)).into_iter().map(|(id, _)| id);
                let chosen: Vec<_> = matches.filter(|id| self.0[id].sequence <= *sequence).collect();
                chosen.iter().try_for_each(|&id| self.update(table, version, id, set, *sequence))?;
                return Ok(OpResult::Updated(chosen.len() as u64));
            }
            Op::Update { if_version, .. } => *if_version,
            Op::Upsert { if_version } | Op::Patch { if_version, .. } | Op::Delete { if_version } => *if_version,
        };
        let id = int(&row[0]).unwrap();
        let old = self.0.get(&id).cloned().unwrap_or_default();
        if if_version.is_some_and(|wanted| wanted != if old.cells.is_some() { old.version } else { Position::ABSENT }) {
            return Ok(OpResult::Conflict);
        }
        let sequence = table.sequence.and_then(|_| int(&row[SEQUENCE])).or(old.sequence);
        if sequence < old.sequence {
            return Ok(OpResult::Stale);
        }
        let given = table.columns.iter().zip(row);
        let cells = match (op, old.cells) {
            (Op::Upsert { .. }, _) => Some(given.map(|(column, value)| (column.id, value.clone())).collect()),
            (Op::Patch { create: false, .. } | Op::Update { .. }, None) => return Ok(OpResult::NotFound),
            (Op::Update { set, .. }, _) => {
                return self.update(table, version, id, set, sequence).map(|()| OpResult::Applied(version));
            }
            (Op::Patch { columns, .. }, cells) => {
                let mut cells = cells.unwrap_or_default();
                let named = given.filter(|(column, _)| column.name == "id" || columns.contains(&column.name));
                cells.extend(named.map(|(column, value)| (column.id, value.clone())));
                cells.extend(table.sequence.zip(sequence.map(Value::Int)));
                Some(cells)
            }
            (_, Some(_)) => None,
            (_, None) => {
                if sequence > old.sequence {
                    self.0.insert(id, Entry { version, sequence, cells: None });
                }
                return Ok(OpResult::NotFound);
            }
        };
        self.0.insert(id, Entry { version, sequence, cells });
        Ok(OpResult::Applied(version))
    }
}

/// BM25 by the contract's formula, for texts of plain words.
pub fn bm25(rows: &[(i64, Vec<Value>)], query: &str) -> BTreeMap<i64, f64> {
    let words = |row: &[Value]| match &row[BODY] {
        Value::String(text) => text.split(' ').map(str::to_owned).collect(),
        _ => Vec::new(),
    };
    let texts: Vec<(i64, Vec<String>)> = rows.iter().map(|(id, row)| (*id, words(row))).collect();
    let count = texts.len() as f64;
    let average = texts.iter().map(|(_, text)| text.len()).sum::<usize>() as f64 / count;
    let mut scores = BTreeMap::new();
    for term in query.split(' ') {
        let holders: Vec<_> = texts.iter().filter(|(_, text)| text.iter().any(|word| word == term)).collect();
        let idf = (1.0 + (count - holders.len() as f64 + 0.5) / (holders.len() as f64 + 0.5)).ln();
        for (id, text) in holders {
            let tf = text.iter().filter(|word| *word == term).count() as f64;
            *scores.entry(*id).or_default() +=
                idf * 2.2 * tf / (tf + 1.2 * (0.25 + 0.75 * text.len() as f64 / average));
        }
    }
    scores
}
