//! Table definitions as they are typed in flags, and as they are printed.

use std::mem::discriminant;

use anyhow::Result;
use lockstep_model::{ColumnSpec, ColumnType, IndexKindSpec, IndexSpec, TableSpec, limits};
use lockstep_proto::json;
use serde::Serialize;

use crate::output::{Format, Grid, Output, print};

/// `name=type` or `name:type`, where a vector is `vector(384)` or `vector(384, f16)`.
pub fn parse_column(text: &str) -> Result<ColumnSpec, String> {
    let (name, ty) = text.rsplit_once(['=', ':']).ok_or("expected NAME=TYPE, such as price=float64")?;
    let (ty, dimensions, element) = match ty.strip_suffix(')').and_then(|ty| ty.split_once('(')) {
        Some((ty, details)) => {
            let (dimensions, element) =
                details.split_once(',').map_or((details, None), |(count, it)| (count, Some(it.trim())));
            (ty, Some(dimensions.parse().map_err(|_| "expected a number, as in vector(384)")?), element)
        }
        None if ty == "vector" => return Err("a vector needs its length, as in vector(384)".into()),
        None => (ty, None, None),
    };
    let ty = ColumnType::from_name(ty, dimensions).and_then(|ty| ty.with_element(element));
    Ok(ColumnSpec { name: name.to_owned(), ty: ty.map_err(|error| error.message)? })
}

/// Whether `index` is of this kind and on this target, whatever its setting.
pub fn is_alike(index: &IndexSpec, column: &str, path: Option<&str>, kind: IndexKindSpec) -> bool {
    index.column == column && index.path.as_deref() == path && discriminant(&index.kind) == discriminant(&kind)
}

/// The target's name, made legal for an index and distinct from those `taken`.
pub fn default_index_name(column: &str, path: Option<&str>, taken: &[&IndexSpec]) -> String {
    let target = path.map_or(column.to_owned(), |path| format!("{column}_{}", path.trim_start_matches('.')));
    let legal = target.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    let base: String = legal.take(limits::NAME_BYTES - 4).collect();
    let mut names =
        (1..=taken.len() + 1).map(|number| if number == 1 { base.clone() } else { format!("{base}_{number}") });
    names.find(|name| taken.iter().all(|index| index.name != *name)).unwrap_or_default()
}

/// In JSON, this is a body for `PUT /v1/tables/{table}` and for `lockstep table create --file`.
pub fn print_definition(spec: &TableSpec, output: Output) -> Result<()> {
    if output.format != Format::Table {
        return output.object(&Definition::of(spec));
    }
    let mut grid = Grid::default();
    for column in &spec.columns {
        let place = spec.key.iter().position(|key| *key == column.name);
        let key = place.map(|place| if spec.key.len() > 1 { format!("key {}", place + 1) } else { "key".into() });
        let sequence = (spec.sequence.as_ref() == Some(&column.name)).then(|| "sequence".to_owned());
        let expires = (spec.expires.as_ref() == Some(&column.name)).then(|| "expires".to_owned());
        let indexes = spec.indexes.iter().filter(|index| index.column == column.name).map(|index| {
            format!(
                "{} index{}",
                Index::of(index).kind,
                index.key_path().or(index.json_path()).map_or(String::new(), |path| format!(" on {path}"))
            )
        });
        grid.add_row();
        grid.set_text("column", &column.name);
        grid.set_text("type", &column.ty.to_string());
        grid.set_text(
            "role",
            &key.into_iter().chain(sequence).chain(expires).chain(indexes).collect::<Vec<_>>().join(", "),
        );
    }
    print(&grid.render())
}

#[derive(Serialize)]
struct Definition<'a> {
    columns: Vec<json::Column>,
    key: &'a [String],
    shard_by: &'a Option<Vec<String>>,
    sequence: &'a Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<&'a str>,
    shards: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_shard_bytes: Option<u64>,
    replicas: Option<u32>,
    indexes: Vec<Index<'a>>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    synonyms: &'a [Vec<String>],
}

#[derive(Default, Serialize)]
struct Index<'a> {
    name: &'a str,
    kind: &'static str,
    column: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    json_path: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    analyzer: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    language: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metric: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_type: Option<&'static str>,
}

impl<'a> Definition<'a> {
    fn of(spec: &'a TableSpec) -> Self {
        let TableSpec { key, shard_by, sequence, shards, replicas, .. } = spec;
        let columns = spec.columns.iter().cloned().map(Into::into).collect();
        let indexes = spec.indexes.iter().map(Index::of).collect();
        Self {
            columns,
            key,
            shard_by,
            sequence,
            expires: spec.expires.as_deref(),
            shards: *shards,
            max_shard_bytes: spec.max_shard_bytes,
            replicas: *replicas,
            indexes,
            synonyms: &spec.synonyms,
        }
    }
}

impl<'a> Index<'a> {
    fn of(spec: &'a IndexSpec) -> Self {
        let (path, json_path) = (spec.key_path(), spec.json_path());
        let index = Self { name: &spec.name, column: &spec.column, path, json_path, ..Self::default() };
        match spec.kind {
            IndexKindSpec::Text { analyzer } => {
                let language = analyzer.and_then(|it| it.language()).map(|it| it.name());
                Self { kind: "text", analyzer: analyzer.map(|it| it.name()), language, ..index }
            }
            IndexKindSpec::Vector { metric } => Self { kind: "vector", metric: metric.map(|it| it.name()), ..index },
            IndexKindSpec::Value { value_type } => {
                Self { kind: "value", value_type: value_type.map(|it| it.name()), ..index }
            }
        }
    }
}
