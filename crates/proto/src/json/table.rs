//! The bodies that define, change and describe tables.

use lockstep_model::{
    self as model, ColumnSpec, ColumnType, Error, IndexKindSpec, IndexSpec, Result, TableChange, TableSpec, quoted,
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::Object;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableDefinition {
    columns: Vec<Object<Column>>,
    /// One or more `int64`, `string`, `binary`, `timestamp` or `bool` columns.
    key: Vec<String>,
    /// A prefix of the key that alone picks the shard. Default: the key.
    shard_by: Option<Vec<String>>,
    /// An `int64` or `timestamp` column that orders the writes to a key.
    sequence: Option<String>,
    /// A `timestamp` column. A row is deleted once that time has passed.
    expires: Option<String>,
    shards: Option<u32>,
    /// A shard that grows larger than this is split.
    max_shard_bytes: Option<u64>,
    /// Default: 3, or the number of nodes if that is lower.
    replicas: Option<u32>,
    /// How long a snapshot token or cursor stays readable, at least. Default: 600.
    history_seconds: Option<u64>,
    /// False leaves compaction to explicit requests. Default: true.
    auto_compact: Option<bool>,
    #[serde(default)]
    indexes: Vec<Object<Index>>,
    /// Groups of equivalent words and phrases.
    #[serde(default)]
    synonyms: Vec<Vec<String>>,
}

impl TryFrom<TableDefinition> for TableSpec {
    type Error = Error;

    fn try_from(table: TableDefinition) -> Result<Self> {
        Ok(Self {
            columns: table.columns.into_iter().map(|Object(column)| column.try_into()).collect::<Result<_>>()?,
            key: table.key,
            shard_by: table.shard_by,
            sequence: table.sequence,
            shards: table.shards,
            expires: table.expires,
            max_shard_bytes: table.max_shard_bytes,
            replicas: table.replicas,
            history_seconds: table.history_seconds,
            auto_compact: table.auto_compact,
            indexes: table.indexes.into_iter().map(|Object(index)| index.try_into()).collect::<Result<_>>()?,
            synonyms: table.synonyms,
        })
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Column {
    /// Case-sensitive. Names that start with `_` are reserved, except `_id`.
    name: String,
    #[serde(rename = "type")]
    #[schemars(extend("enum" = [
        "bool", "int64", "float64", "string", "binary", "timestamp", "string_list", "json", "vector",
    ]))]
    ty: String,
    /// For a vector only: 1 to 16,384.
    #[serde(skip_serializing_if = "Option::is_none")]
    dimensions: Option<u32>,
    /// For a vector only: `f32`, the default, or `f16`. Values are rounded to it as they are written.
    #[serde(skip_serializing_if = "Option::is_none")]
    element: Option<String>,
}

impl TryFrom<Column> for ColumnSpec {
    type Error = Error;

    fn try_from(Column { name, ty, dimensions, element }: Column) -> Result<Self> {
        let ty = ColumnType::from_name(&ty, dimensions).and_then(|ty| ty.with_element(element.as_deref()));
        let ty = ty.map_err(|error| error.at(format!("column {}", quoted(&name))))?;
        Ok(Self { name, ty })
    }
}

impl From<ColumnSpec> for Column {
    fn from(ColumnSpec { name, ty }: ColumnSpec) -> Self {
        Self { name, ty: ty.name().to_owned(), dimensions: ty.dimensions(), element: ty.element().map(Into::into) }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum IndexKind {
    Text,
    Vector,
    Value,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Index {
    name: String,
    kind: IndexKind,
    column: String,
    /// A place inside a `json` column, such as `a.b`.
    path: Option<String>,
    /// In place of `path`, one that may pass through arrays, such as `items[0].name` or `items[*].name`.
    json_path: Option<String>,
    /// For a text index. Default: `standard`.
    #[schemars(extend("enum" = ["standard", "english", "keyword", "keyword_lowercase", "natural", null]))]
    analyzer: Option<String>,
    /// For the `natural` analyzer: adds the stems of this language.
    #[schemars(extend("enum" = language_names()))]
    language: Option<String>,
    /// For a vector index. Default: `cosine`.
    #[schemars(extend("enum" = ["l2", "cosine", "dot", null]))]
    metric: Option<String>,
    /// For a value index on a path. Default: chosen once from the data, and then recorded.
    #[schemars(extend("enum" = ["bool", "int64", "float64", "string", null]))]
    value_type: Option<String>,
}

fn language_names() -> Vec<Option<&'static str>> {
    model::Language::ALL.iter().map(|language| Some(language.name())).chain([None]).collect()
}

impl Index {
    fn kind(&self) -> Result<IndexKindSpec> {
        let analyzer = self.analyzer.as_deref().map(str::parse).transpose()?;
        let analyzer = model::analyzer_in(analyzer, self.language.as_deref().map(str::parse).transpose()?)?;
        match (self.kind, analyzer, self.metric.as_deref(), self.value_type.as_deref()) {
            (IndexKind::Text, analyzer, None, None) => Ok(IndexKindSpec::Text { analyzer }),
            (IndexKind::Vector, None, name, None) => {
                Ok(IndexKindSpec::Vector { metric: name.map(str::parse).transpose()? })
            }
            (IndexKind::Value, None, None, name) => {
                Ok(IndexKindSpec::Value { value_type: name.map(str::parse).transpose()? })
            }
            _ => Err(Error::invalid_argument(
                "\"analyzer\" is for a text index, \"metric\" for a vector index and \"value_type\" for a value index",
            )),
        }
    }
}

impl TryFrom<Index> for IndexSpec {
    type Error = Error;

    fn try_from(index: Index) -> Result<Self> {
        let place = format!("index {}", quoted(&index.name));
        let kind = index.kind().map_err(|error| error.at(&place))?;
        let path = Self::path_of(index.path, index.json_path).map_err(|error| error.at(&place))?;
        Ok(Self { name: index.name, column: index.column, path, kind })
    }
}

/// A field that is left out stays as it is.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableSettings {
    replicas: Option<u32>,
    history_seconds: Option<u64>,
    auto_compact: Option<bool>,
    /// It can only grow. The call returns at once, and the description has the new number when the split is done.
    shards: Option<u32>,
    /// A shard that grows larger than this is split. Null turns that off.
    #[serde(default, deserialize_with = "stated")]
    #[schemars(with = "Option<u64>", transform = without_default)]
    max_shard_bytes: Option<Option<u64>>,
    /// A `timestamp` column by which rows expire. Null turns that off.
    #[serde(default, deserialize_with = "stated")]
    #[schemars(with = "Option<String>", transform = without_default)]
    expires: Option<Option<String>>,
}

/// Tells a field that is null from one that is left out.
fn stated<'de, T: Deserialize<'de>, D: Deserializer<'de>>(field: D) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// A generated client would send the default, null, which is not the same as leaving the field out.
fn without_default(schema: &mut schemars::Schema) {
    schema.remove("default");
}

impl From<TableSettings> for TableChange {
    fn from(settings: TableSettings) -> Self {
        let TableSettings { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires } = settings;
        let max_shard_bytes = max_shard_bytes.map(Option::unwrap_or_default);
        model::TableSettings { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires }.into_change()
    }
}

/// A text query in `search` mode finds each phrase of a group by any other.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Synonyms {
    /// Groups of 2 to 100 words or phrases.
    pub synonyms: Vec<Vec<String>>,
}

impl From<model::TableDescription> for Synonyms {
    fn from(table: model::TableDescription) -> Self {
        Self { synonyms: table.definition.synonyms }
    }
}

/// The table that an alias points at, or the name that a restore, a clone or a rename gives.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableName {
    pub table: String,
}

/// The definition with every default filled in, and the table's state.
#[derive(Debug, Serialize, JsonSchema)]
pub struct TableDescription {
    /// The table's own name, also when it was asked for by an alias.
    name: String,
    columns: Vec<Column>,
    key: Vec<String>,
    shard_by: Option<Vec<String>>,
    sequence: Option<String>,
    expires: Option<String>,
    shards: Option<u32>,
    max_shard_bytes: Option<u64>,
    replicas: Option<u32>,
    history_seconds: Option<u64>,
    auto_compact: Option<bool>,
    indexes: Vec<IndexDescription>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    synonyms: Vec<Vec<String>>,
    /// The visible rows.
    rows: u64,
    /// One for each replica.
    layout: Vec<ReplicaLayout>,
}

#[derive(Debug, Serialize, JsonSchema)]
struct IndexDescription {
    name: String,
    column: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    json_path: Option<String>,
    #[serde(flatten)]
    details: IndexDetails,
    /// `ready` once no build or training is pending on any replica.
    #[schemars(extend("enum" = ["building", "ready"]))]
    state: &'static str,
}

#[derive(Debug, Serialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum IndexDetails {
    Text {
        analyzer: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        language: Option<&'static str>,
    },
    Vector {
        metric: Option<&'static str>,
        codebook: Option<Codebook>,
        recall: Option<Recall>,
    },
    Value {
        value_type: Option<&'static str>,
    },
}

/// Without one, an index's searches are exact.
#[derive(Debug, Serialize, JsonSchema)]
struct Codebook {
    epoch: u64,
    cells: u32,
    /// The vectors in the table when it was trained.
    trained_rows: u64,
}

/// The share of the ten nearest rows that searches at the default effort found, with rows of the table as the queries.
#[derive(Debug, Serialize, JsonSchema)]
struct Recall {
    /// For queries drawn from all rows.
    all: f64,
    /// For queries drawn from the rows that were written last.
    recent: f64,
    /// In RFC 3339.
    measured_at: String,
}

#[derive(Debug, Serialize, JsonSchema)]
struct ReplicaLayout {
    shard: u32,
    node: String,
    leader: bool,
    /// False if the replica did not answer; its figures are then zero.
    reachable: bool,
    generations: u64,
    /// Stored rows that are no longer visible.
    hidden_rows: u64,
    rows: u64,
    bytes: u64,
    /// Log entries that it has applied fewer than the furthest replica.
    lag: u64,
}

fn describe_index((index, status): (IndexSpec, model::IndexStatus)) -> IndexDescription {
    let codebook = |model::CodebookInfo { epoch, cells, trained_rows, .. }| Codebook { epoch, cells, trained_rows };
    let recall = |model::Recall { all, recent, measured_at }| Recall {
        all,
        recent,
        measured_at: model::timestamp::format(measured_at),
    };
    let details = match index.kind {
        IndexKindSpec::Text { analyzer } => IndexDetails::Text {
            analyzer: analyzer.map(model::Analyzer::name),
            language: analyzer.and_then(model::Analyzer::language).map(model::Language::name),
        },
        IndexKindSpec::Vector { metric } => IndexDetails::Vector {
            metric: metric.map(model::Metric::name),
            codebook: status.codebook.map(codebook),
            recall: status.recall.map(recall),
        },
        IndexKindSpec::Value { value_type } => {
            IndexDetails::Value { value_type: value_type.map(model::ValueType::name) }
        }
    };
    let state = if status.ready { "ready" } else { "building" };
    let [path, json_path] = [index.key_path(), index.json_path()].map(|path| path.map(str::to_owned));
    IndexDescription { name: index.name, column: index.column, path, json_path, details, state }
}

fn describe_replica(replica: model::ReplicaLayout) -> ReplicaLayout {
    let model::ReplicaLayout { shard, node, leader, reachable, generations, hidden_rows, rows, bytes, lag } = replica;
    ReplicaLayout { shard: shard.0, node, leader, reachable, generations, hidden_rows, rows, bytes, lag }
}

impl From<model::TableDescription> for TableDescription {
    fn from(model::TableDescription { name, definition, indexes, rows, layout }: model::TableDescription) -> Self {
        Self {
            name,
            columns: definition.columns.into_iter().map(Into::into).collect(),
            key: definition.key,
            shard_by: definition.shard_by,
            sequence: definition.sequence,
            expires: definition.expires,
            shards: definition.shards,
            max_shard_bytes: definition.max_shard_bytes,
            replicas: definition.replicas,
            history_seconds: definition.history_seconds,
            auto_compact: definition.auto_compact,
            indexes: definition.indexes.into_iter().zip(indexes).map(describe_index).collect(),
            synonyms: definition.synonyms,
            rows,
            layout: layout.into_iter().map(describe_replica).collect(),
        }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct TableList {
    tables: Vec<TableSummary>,
}

#[derive(Debug, Serialize, JsonSchema)]
struct TableSummary {
    name: String,
    aliases: Vec<String>,
}

impl From<Vec<model::TableSummary>> for TableList {
    fn from(tables: Vec<model::TableSummary>) -> Self {
        let summary = |model::TableSummary { name, aliases }| TableSummary { name, aliases };
        Self { tables: tables.into_iter().map(summary).collect() }
    }
}
