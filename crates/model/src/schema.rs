//! A table as the catalog and the shards record it: resolved, validated, and with ids that outlive names.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::{
    Analyzer, ColumnId, Error, FeatureLevel, IndexId, PathStep, Result, SchemaVersion, ShardId, ShardMap, Synonyms,
    TableId, json_path, nearest_hint, quoted,
};

pub const VERSION_COLUMN: &str = "_version";
pub const SCORE_COLUMN: &str = "_score";
pub const DISTANCE_COLUMN: &str = "_distance";
pub const TEXT_SCORE_COLUMN: &str = "_text_score";

const EXTENSION_KEY: &str = "ARROW:extension:name";
const JSON_EXTENSION: &str = "arrow.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: TableId,
    pub name: String,
    pub version: SchemaVersion,
    pub columns: Vec<Column>,
    pub key: Vec<ColumnId>,
    /// How many leading key columns pick the shard.
    pub shard_by: usize,
    pub sequence: Option<ColumnId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<ColumnId>,
    /// A split changes this and leaves `version`, since the shard that was split refuses requests by itself. So only
    /// the catalog's copy is current, and a shard's is not.
    pub shards: ShardMap,
    /// The last count that a user asked for. Shards are split until there are at least as many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wanted_shards: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_shard_bytes: Option<u64>,
    pub replicas: u32,
    /// Nobody has stated `replicas`, so it rises to the default as nodes join.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replicas_follow_cluster: bool,
    pub history_seconds: u64,
    pub auto_compact: bool,
    pub indexes: Vec<Index>,
    #[serde(default, skip_serializing_if = "Synonyms::were_never_set")]
    pub synonyms: Synonyms,
    /// The cluster's feature level. It reaches each shard with the schema, and a request is applied only under the
    /// schema version that it was planned for, so the planner and every replica agree on it.
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub level: FeatureLevel,
    pub(crate) next_column: ColumnId,
    pub(crate) next_index: IndexId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    pub ty: ColumnType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ColumnType {
    Bool,
    Int64,
    Float64,
    String,
    Binary,
    /// Microseconds since 1970, UTC.
    Timestamp,
    StringList,
    /// Valid JSON text, never the bare `null`.
    Json,
    Vector {
        dimensions: u32,
    },
    /// A vector whose `element` is `f16`. Values are rounded to half precision as they are written.
    HalfVector {
        dimensions: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub id: IndexId,
    pub name: String,
    pub target: Target,
    pub kind: IndexKind,
}

/// A column, or a place inside a JSON column.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Target {
    pub column: ColumnId,
    /// Object keys from the outside in; empty for the column itself.
    pub path: Vec<String>,
    /// What follows `path`, from the first step into an array on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<PathStep>,
}

impl Target {
    pub fn at_keys(column: ColumnId, path: Vec<String>) -> Self {
        Self { column, path, steps: Vec::new() }
    }

    pub fn is_column(&self) -> bool {
        self.path.is_empty() && self.steps.is_empty()
    }

    /// As it follows the column's name, unless keys with dots between them can say it.
    pub(crate) fn json_path(&self) -> Option<String> {
        let is_plain = self.steps.is_empty() && self.path.iter().all(|key| !key.is_empty() && !key.contains('.'));
        let keys = self.path.iter().cloned().map(PathStep::Key);
        (!is_plain).then(|| json_path::spell(keys.chain(self.steps.iter().cloned())))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum IndexKind {
    Text {
        analyzer: Analyzer,
    },
    Vector {
        metric: Metric,
        codebook: Option<CodebookInfo>,
    },
    /// `value_type` applies to JSON only, and is `None` until it is stated or inferred.
    Value {
        value_type: Option<ValueType>,
    },
}

/// What the catalog records about a vector index's newest codebook.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodebookInfo {
    pub epoch: u64,
    pub cells: u32,
    /// The vectors in the table when it was trained.
    pub trained_rows: u64,
    /// The rows that had ever been written to the table by then.
    pub rows_written: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Metric {
    L2,
    #[default]
    Cosine,
    Dot,
}

/// The type of a JSON value index. A raw number, so that one from a newer build survives every rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ValueType(pub u32);

impl ValueType {
    pub const BOOL: Self = Self(1);
    pub const INT64: Self = Self(2);
    pub const FLOAT64: Self = Self(3);
    pub const STRING: Self = Self(4);
}

/// Gives a type the names that the API uses for its values, in both directions.
macro_rules! named {
    ($ty:ident, $what:literal, $($value:ident $name:literal),*) => {
        impl $ty {
            /// The name that the API uses.
            pub fn name(self) -> &'static str {
                [$((Self::$value, $name)),*].iter().find(|(value, _)| *value == self).map_or("unknown", |found| found.1)
            }
        }

        impl std::str::FromStr for $ty {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                match name {
                    $($name => Ok(Self::$value),)*
                    _ => Err(Error::invalid_argument(format!(
                        "unknown {} {}; expected one of {}", $what, quoted(name), [$($name),*].join(", ")
                    ))),
                }
            }
        }
    };
}

named!(Metric, "metric", L2 "l2", Cosine "cosine", Dot "dot");
named!(ValueType, "value type", BOOL "bool", INT64 "int64", FLOAT64 "float64", STRING "string");

impl ColumnType {
    const PLAIN: [Self; 8] = [
        Self::Bool,
        Self::Int64,
        Self::Float64,
        Self::String,
        Self::Binary,
        Self::Timestamp,
        Self::StringList,
        Self::Json,
    ];

    /// The name that the API uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Int64 => "int64",
            Self::Float64 => "float64",
            Self::String => "string",
            Self::Binary => "binary",
            Self::Timestamp => "timestamp",
            Self::StringList => "string_list",
            Self::Json => "json",
            Self::Vector { .. } | Self::HalfVector { .. } => "vector",
        }
    }

    pub fn from_name(name: &str, dimensions: Option<u32>) -> Result<Self> {
        let message = match (Self::PLAIN.into_iter().find(|ty| ty.name() == name), dimensions) {
            (Some(ty), None) => return Ok(ty),
            (None, Some(dimensions)) if name == "vector" => return Ok(Self::Vector { dimensions }),
            (None, None) if name == "vector" => "a vector needs \"dimensions\"".into(),
            (Some(_), Some(_)) => format!("only a vector has \"dimensions\", and this is {name}"),
            (None, _) => {
                let known = Self::PLAIN.map(Self::name).join(", ");
                format!("unknown type {}; expected one of {known}, vector", quoted(name))
            }
        };
        Err(Error::invalid_argument(message))
    }

    /// This vector type with the API's `element`, if one is stated.
    #[doc(hidden)]
    pub fn with_element(self, element: Option<&str>) -> Result<Self> {
        let message = match (self.dimensions(), element) {
            (_, None) => return Ok(self),
            (Some(dimensions), Some("f32")) => return Ok(Self::Vector { dimensions }),
            (Some(dimensions), Some("f16")) => return Ok(Self::HalfVector { dimensions }),
            (Some(_), Some(other)) => format!("unknown element {}; expected one of f32, f16", quoted(other)),
            (None, Some(_)) => format!("only a vector has \"element\", and this is {self}"),
        };
        Err(Error::invalid_argument(message))
    }

    /// The API's `element`, unless it is the default.
    #[doc(hidden)]
    pub fn element(self) -> Option<&'static str> {
        matches!(self, Self::HalfVector { .. }).then_some("f16")
    }

    pub fn dimensions(self) -> Option<u32> {
        match self {
            Self::Vector { dimensions } | Self::HalfVector { dimensions } => Some(dimensions),
            _ => None,
        }
    }

    /// The size of one vector, if this is a vector type.
    #[doc(hidden)]
    pub fn vector_bytes(self) -> Option<usize> {
        Some(self.dimensions()? as usize * if self.element().is_some() { 2 } else { 4 })
    }

    /// The Arrow type in which such a column is returned.
    pub fn data_type(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int64 => DataType::Int64,
            Self::Float64 => DataType::Float64,
            Self::String | Self::Json => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::StringList => DataType::List(item(DataType::Utf8)),
            Self::Vector { dimensions } => DataType::FixedSizeList(item(DataType::Float32), dimensions as i32),
            Self::HalfVector { dimensions } => DataType::FixedSizeList(item(DataType::Float16), dimensions as i32),
        }
    }

    /// A nullable Arrow field of this type. JSON is marked by Arrow's canonical extension.
    pub fn field(self, name: &str) -> Field {
        let field = Field::new(name, self.data_type(), true);
        match self {
            Self::Json => field.with_metadata(HashMap::from([(EXTENSION_KEY.to_owned(), JSON_EXTENSION.to_owned())])),
            _ => field,
        }
    }

    /// The inverse of [`ColumnType::field`].
    pub fn of_field(field: &Field) -> Option<Self> {
        let is_json = field.metadata().get(EXTENSION_KEY).is_some_and(|name| name == JSON_EXTENSION);
        match field.data_type() {
            DataType::Utf8 if is_json => Some(Self::Json),
            DataType::FixedSizeList(item, length) if item.data_type() == &DataType::Float32 => {
                Some(Self::Vector { dimensions: u32::try_from(*length).ok()? })
            }
            DataType::FixedSizeList(item, length) if item.data_type() == &DataType::Float16 => {
                Some(Self::HalfVector { dimensions: u32::try_from(*length).ok()? })
            }
            other => Self::PLAIN.into_iter().find(|ty| ty.data_type().equals_datatype(other)),
        }
    }
}

/// The element field of a list or vector, as Arrow's builders make it.
pub(crate) fn item(data_type: DataType) -> FieldRef {
    Arc::new(Field::new_list_field(data_type, true))
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vector { dimensions } => write!(f, "vector({dimensions})"),
            Self::HalfVector { dimensions } => write!(f, "vector({dimensions}, f16)"),
            _ => f.write_str(self.name()),
        }
    }
}

impl Column {
    pub fn field(&self) -> Field {
        self.ty.field(&self.name)
    }
}

impl IndexKind {
    /// The name that the API uses.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Text { .. } => "text",
            Self::Vector { .. } => "vector",
            Self::Value { .. } => "value",
        }
    }
}

impl Table {
    pub fn has_lost_a_column(&self) -> bool {
        self.columns.len() < self.next_column.0 as usize
    }

    /// The column that a user named, or an error with the nearest name as a hint.
    pub fn column(&self, name: &str) -> Result<&Column> {
        self.columns.iter().find(|column| column.name == name).ok_or_else(|| self.unknown_column(name))
    }

    #[doc(hidden)]
    pub fn unknown_column(&self, name: &str) -> Error {
        let hint = nearest_hint(name, self.columns.iter().map(|column| column.name.as_str()));
        Error::invalid_argument(format!("unknown column {}{hint}", quoted(name)))
    }

    #[doc(hidden)]
    pub fn column_names(&self) -> crate::NameIndex<'_> {
        crate::NameIndex::new(self.columns.iter().map(|column| &column.name))
    }

    /// Columns are only ever added at the end, so their ids ascend.
    pub fn column_by_id(&self, id: ColumnId) -> Option<&Column> {
        self.columns.binary_search_by_key(&id, |column| column.id).ok().map(|place| &self.columns[place])
    }

    /// The key's columns, in key order.
    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.key.iter().filter_map(|&id| self.column_by_id(id))
    }

    pub fn sequence_column(&self) -> Option<&Column> {
        self.column_by_id(self.sequence?)
    }

    pub fn index_by_id(&self, id: IndexId) -> Option<&Index> {
        self.indexes.iter().find(|index| index.id == id)
    }

    pub fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        let shards = self.shards.clone();
        (0..shards.ids().len()).map(move |place| shards.ids()[place])
    }

    /// How many shards it will have once the splits that were asked for are done.
    pub fn shard_goal(&self) -> u32 {
        self.shards.count().max(self.wanted_shards.unwrap_or(0))
    }

    /// The definition that a shard holds, with this one's shards.
    pub fn as_defined_by(&self, other: &Self) -> Self {
        Self { shards: self.shards.clone(), ..other.clone() }
    }

    pub fn expiry_column(&self) -> Option<&Column> {
        self.column_by_id(self.expires?)
    }

    /// Resolves `price` or `meta.a.b`. A column whose whole name matches wins over a path.
    pub fn target(&self, name: &str) -> Result<Target> {
        if let Some(column) = self.columns.iter().find(|column| column.name == name) {
            return Ok(Target::at_keys(column.id, Vec::new()));
        }
        let inside = self.columns.iter().filter_map(|column| {
            let path = name.strip_prefix(column.name.as_str())?.strip_prefix('.')?;
            Some((column, path))
        });
        match inside.min_by_key(|(column, path)| (column.ty != ColumnType::Json, path.len())) {
            Some((column, path)) => column.target(Some(path)),
            None => self.column(name)?.target(None),
        }
    }

    /// The text index on the column or path that has this [name](Table::target_name).
    pub fn text_index(&self, name: &str) -> Result<&Index> {
        let all = || self.indexes.iter().filter(|index| matches!(index.kind, IndexKind::Text { .. }));
        let target = self.target(name);
        let on_target = all().find(|index| target.as_ref().is_ok_and(|target| index.target == *target));
        let bare = name.strip_prefix('(').and_then(|name| name.strip_suffix(')')).unwrap_or(name);
        let is_named = |index: &&Index| {
            let column = self.column_by_id(index.target.column);
            let path = column.and_then(|column| Some((column, bare.strip_prefix(&column.name)?)));
            let path = path.filter(|(_, path)| path.starts_with(['.', '[']));
            path.is_some_and(|(column, path)| {
                column.json_target(path.strip_prefix('.').unwrap_or(path)).is_ok_and(|target| target == index.target)
            })
        };
        match on_target.or_else(|| all().find(is_named)) {
            Some(index) => Ok(index),
            None => target.and(Err(Error::invalid_argument(format!("{} has no text index", quoted(name))))),
        }
    }

    /// The inverse of [`Table::target`], and for a path through an array the name that expressions have for it.
    pub fn target_name(&self, target: &Target) -> String {
        let column = self.column_by_id(target.column).map_or("", |column| &column.name);
        match target.json_path() {
            Some(path) => column.to_owned() + &path,
            None => target.path.iter().fold(column.to_owned(), |name, step| name + "." + step),
        }
    }
}

impl Column {
    pub(crate) fn target(&self, path: Option<&str>) -> Result<Target> {
        let Some(path) = path else { return Ok(Target::at_keys(self.id, Vec::new())) };
        self.check_is_json()?;
        let steps: Vec<String> = path.split('.').take(crate::limits::JSON_DEPTH + 1).map(str::to_owned).collect();
        if steps.len() > crate::limits::JSON_DEPTH || steps.iter().any(String::is_empty) {
            return Err(Error::invalid_argument(format!("{} is not a path such as a.b", quoted(path))));
        }
        Ok(Target::at_keys(self.id, steps))
    }

    pub(crate) fn json_target(&self, json_path: &str) -> Result<Target> {
        self.check_is_json()?;
        let mut steps = json_path::parse(json_path)?;
        let key = |step: &PathStep| if let PathStep::Key(key) = step { Some(key.clone()) } else { None };
        let path: Vec<String> = steps.iter().map_while(key).collect();
        Ok(Target { column: self.id, steps: steps.split_off(path.len()), path })
    }

    fn check_is_json(&self) -> Result<()> {
        if self.ty != ColumnType::Json {
            let (name, ty) = (quoted(&self.name), self.ty);
            return Err(Error::invalid_argument(format!("a path needs a json column, and {name} is {ty}")));
        }
        Ok(())
    }
}
