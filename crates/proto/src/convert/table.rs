//! Table definitions, changes and descriptions.

use lockstep_model::{
    Analyzer, ColumnSpec, ColumnType, Error, IndexKindSpec, IndexSpec, IndexStatus, ReplicaLayout, Result, ShardId,
    TableChange, TableDescription, TableSettings, TableSpec, ValueType, analyzer_in, quoted,
};

use super::{all, enum_pair, known, missing, struct_pair, try_all};
use crate::v1::{self, alter_table_request::Change, index::Kind};

enum_pair!(Metric, L2, Cosine, Dot);
struct_pair!(CodebookInfo, Codebook, epoch, cells, trained_rows, rows_written);
struct_pair!(Recall, Recall, all, recent, measured_at);
struct_pair!(TableSummary, TableSummary, name, aliases);

impl From<ColumnSpec> for v1::Column {
    fn from(column: ColumnSpec) -> Self {
        let ty = match column.ty {
            ColumnType::Bool => v1::ColumnType::Bool,
            ColumnType::Int64 => v1::ColumnType::Int64,
            ColumnType::Float64 => v1::ColumnType::Float64,
            ColumnType::String => v1::ColumnType::String,
            ColumnType::Binary => v1::ColumnType::Binary,
            ColumnType::Timestamp => v1::ColumnType::Timestamp,
            ColumnType::StringList => v1::ColumnType::StringList,
            ColumnType::Json => v1::ColumnType::Json,
            ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => v1::ColumnType::Vector,
        };
        Self {
            name: column.name,
            r#type: ty.into(),
            dimensions: column.ty.dimensions(),
            element: column.ty.element().map(Into::into),
        }
    }
}

impl TryFrom<v1::Column> for ColumnSpec {
    type Error = Error;

    fn try_from(column: v1::Column) -> Result<Self> {
        let ty = known::<v1::ColumnType>("type", column.r#type).and_then(|ty| {
            let name = ty.as_str_name().trim_start_matches("COLUMN_TYPE_").to_ascii_lowercase();
            ColumnType::from_name(&name, column.dimensions)?.with_element(column.element.as_deref())
        });
        Ok(Self { ty: ty.map_err(|error| error.at(format!("column {}", quoted(&column.name))))?, name: column.name })
    }
}

fn wire_text_index(analyzer: Option<Analyzer>) -> v1::TextIndex {
    let language = analyzer.and_then(Analyzer::language).map(|language| language.name().to_owned());
    let analyzer = match analyzer {
        None => v1::Analyzer::Unspecified,
        Some(Analyzer::Standard) => v1::Analyzer::Standard,
        Some(Analyzer::English) => v1::Analyzer::English,
        Some(Analyzer::Keyword) => v1::Analyzer::Keyword,
        Some(Analyzer::KeywordLowercase) => v1::Analyzer::KeywordLowercase,
        Some(Analyzer::Natural { .. }) => v1::Analyzer::Natural,
    };
    v1::TextIndex { analyzer: analyzer.into(), language }
}

fn model_analyzer(index: v1::TextIndex) -> Result<Option<Analyzer>> {
    let analyzer = match known("analyzer", index.analyzer)? {
        v1::Analyzer::Unspecified => None,
        v1::Analyzer::Standard => Some(Analyzer::Standard),
        v1::Analyzer::English => Some(Analyzer::English),
        v1::Analyzer::Keyword => Some(Analyzer::Keyword),
        v1::Analyzer::KeywordLowercase => Some(Analyzer::KeywordLowercase),
        v1::Analyzer::Natural => Some(Analyzer::Natural { language: None }),
    };
    analyzer_in(analyzer, index.language.as_deref().map(str::parse).transpose()?)
}

impl From<IndexSpec> for v1::Index {
    fn from(index: IndexSpec) -> Self {
        let kind = match index.kind {
            IndexKindSpec::Text { analyzer } => Kind::Text(wire_text_index(analyzer)),
            IndexKindSpec::Vector { metric } => {
                Kind::Vector(v1::VectorIndex { metric: metric.map(v1::Metric::from).unwrap_or_default().into() })
            }
            IndexKindSpec::Value { value_type } => {
                Kind::Value(v1::ValueIndex { value_type: value_type.map_or(0, |ty| ty.0.cast_signed()) })
            }
        };
        let [path, json_path] = [index.key_path(), index.json_path()].map(|path| path.map(str::to_owned));
        Self { name: index.name, column: index.column, path, json_path, kind: Some(kind) }
    }
}

impl TryFrom<v1::Index> for IndexSpec {
    type Error = Error;

    /// A value type passes through as a number, so that one recorded by a newer build can still be described.
    fn try_from(index: v1::Index) -> Result<Self> {
        let kind = match index.kind.ok_or_else(|| missing("an index's kind"))? {
            Kind::Text(text) => IndexKindSpec::Text { analyzer: model_analyzer(text)? },
            Kind::Vector(vector) => IndexKindSpec::Vector { metric: v1::Metric::stated("metric", vector.metric)? },
            Kind::Value(v1::ValueIndex { value_type }) => {
                IndexKindSpec::Value { value_type: (value_type != 0).then(|| ValueType(value_type.cast_unsigned())) }
            }
        };
        let path = Self::path_of(index.path, index.json_path);
        let path = path.map_err(|error| error.at(format_args!("index {}", lockstep_model::quoted(&index.name))))?;
        Ok(Self { name: index.name, column: index.column, path, kind })
    }
}

/// A request may state only the value types that this build knows.
fn check_value_type(index: &v1::Index) -> Result<()> {
    match &index.kind {
        Some(Kind::Value(value)) => known::<v1::ValueType>("value_type", value.value_type).map(drop),
        _ => Ok(()),
    }
}

fn wire_synonyms(groups: Vec<Vec<String>>) -> v1::Synonyms {
    v1::Synonyms { groups: groups.into_iter().map(|phrases| v1::SynonymGroup { phrases }).collect() }
}

fn model_synonyms(synonyms: v1::Synonyms) -> Vec<Vec<String>> {
    synonyms.groups.into_iter().map(|group| group.phrases).collect()
}

impl From<TableSpec> for v1::TableDefinition {
    fn from(spec: TableSpec) -> Self {
        Self {
            columns: all(spec.columns),
            key: spec.key,
            shard_by: spec.shard_by.unwrap_or_default(),
            sequence: spec.sequence,
            shards: spec.shards,
            expires: spec.expires,
            max_shard_bytes: spec.max_shard_bytes,
            replicas: spec.replicas,
            history_seconds: spec.history_seconds,
            auto_compact: spec.auto_compact,
            indexes: all(spec.indexes),
            synonyms: Some(spec.synonyms).filter(|groups| !groups.is_empty()).map(wire_synonyms),
        }
    }
}

impl TryFrom<v1::TableDefinition> for TableSpec {
    type Error = Error;

    fn try_from(definition: v1::TableDefinition) -> Result<Self> {
        Ok(Self {
            columns: try_all(definition.columns)?,
            key: definition.key,
            shard_by: Some(definition.shard_by).filter(|columns| !columns.is_empty()),
            sequence: definition.sequence,
            shards: definition.shards,
            expires: definition.expires,
            max_shard_bytes: definition.max_shard_bytes,
            replicas: definition.replicas,
            history_seconds: definition.history_seconds,
            auto_compact: definition.auto_compact,
            indexes: try_all(definition.indexes)?,
            synonyms: definition.synonyms.map(model_synonyms).unwrap_or_default(),
        })
    }
}

impl v1::CreateTableRequest {
    pub fn new(table: &str, spec: TableSpec) -> Self {
        Self { table: table.to_owned(), definition: Some(spec.into()) }
    }
}

impl TryFrom<v1::CreateTableRequest> for TableSpec {
    type Error = Error;

    fn try_from(request: v1::CreateTableRequest) -> Result<Self> {
        let definition = request.definition.ok_or_else(|| missing("definition"))?;
        definition.indexes.iter().try_for_each(check_value_type)?;
        definition.try_into()
    }
}

impl From<TableSettings> for v1::TableSettings {
    fn from(settings: TableSettings) -> Self {
        let TableSettings { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires } = settings;
        let expires = expires.map(Option::unwrap_or_default);
        Self { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires }
    }
}

impl From<v1::TableSettings> for TableSettings {
    fn from(settings: v1::TableSettings) -> Self {
        let v1::TableSettings { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires } = settings;
        let expires = expires.map(|column| Some(column).filter(|column| !column.is_empty()));
        Self { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires }
    }
}

impl v1::AlterTableRequest {
    pub fn new(table: &str, change: TableChange) -> Self {
        let change = match change {
            TableChange::AddColumn(column) => Change::AddColumn(column.into()),
            TableChange::DropColumn(name) => Change::DropColumn(name),
            TableChange::AddIndex(index) => Change::AddIndex(index.into()),
            TableChange::DropIndex(name) => Change::DropIndex(name),
            TableChange::SetSynonyms(groups) => Change::SetSynonyms(wire_synonyms(groups)),
            TableChange::Configure(settings) => Change::Configure(settings.into()),
            TableChange::Settings { replicas, history_seconds, auto_compact } => {
                Change::Settings(v1::TableSettings { replicas, history_seconds, auto_compact, ..Default::default() })
            }
        };
        Self { table: table.to_owned(), change: Some(change) }
    }
}

impl TryFrom<v1::AlterTableRequest> for TableChange {
    type Error = Error;

    fn try_from(request: v1::AlterTableRequest) -> Result<Self> {
        Ok(match request.change.ok_or_else(|| missing("change"))? {
            Change::AddColumn(column) => Self::AddColumn(column.try_into()?),
            Change::DropColumn(name) => Self::DropColumn(name),
            Change::AddIndex(index) => {
                check_value_type(&index)?;
                Self::AddIndex(index.try_into()?)
            }
            Change::DropIndex(name) => Self::DropIndex(name),
            Change::SetSynonyms(synonyms) => Self::SetSynonyms(model_synonyms(synonyms)),
            Change::Settings(settings) | Change::Configure(settings) => TableSettings::from(settings).into_change(),
        })
    }
}

impl From<TableDescription> for v1::DescribeTableResponse {
    fn from(table: TableDescription) -> Self {
        let status = |index: IndexStatus| v1::IndexStatus {
            ready: index.ready,
            codebook: index.codebook.map(Into::into),
            recall: index.recall.map(Into::into),
        };
        Self {
            name: table.name,
            definition: Some(table.definition.into()),
            indexes: table.indexes.into_iter().map(status).collect(),
            rows: table.rows,
            layout: all(table.layout),
        }
    }
}

impl TryFrom<v1::DescribeTableResponse> for TableDescription {
    type Error = Error;

    fn try_from(table: v1::DescribeTableResponse) -> Result<Self> {
        let status = |index: v1::IndexStatus| IndexStatus {
            ready: index.ready,
            codebook: index.codebook.map(Into::into),
            recall: index.recall.map(Into::into),
        };
        Ok(Self {
            name: table.name,
            definition: table.definition.ok_or_else(|| missing("definition"))?.try_into()?,
            indexes: table.indexes.into_iter().map(status).collect(),
            rows: table.rows,
            layout: all(table.layout),
        })
    }
}

impl From<ReplicaLayout> for v1::ReplicaLayout {
    fn from(replica: ReplicaLayout) -> Self {
        let ReplicaLayout { shard, node, leader, reachable, generations, hidden_rows, rows, bytes, lag } = replica;
        Self { shard: shard.0, node, leader, reachable, generations, hidden_rows, rows, bytes, lag }
    }
}

impl From<v1::ReplicaLayout> for ReplicaLayout {
    fn from(replica: v1::ReplicaLayout) -> Self {
        let v1::ReplicaLayout { shard, node, leader, reachable, generations, hidden_rows, rows, bytes, lag } = replica;
        Self { shard: ShardId(shard), node, leader, reachable, generations, hidden_rows, rows, bytes, lag }
    }
}
