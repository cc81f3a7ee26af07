//! A table as users state it, and the rules that turn that into a [`Table`] or change one.
//!
//! Everything here is deterministic, so the catalog runs it while applying its log. A change that is
//! refused leaves the table as it was; one that is made raises its version.

use serde::{Deserialize, Serialize};

use crate::shard_map::check_count;
use crate::{
    Analyzer, Column, ColumnId, ColumnType, Error, FeatureLevel, Index, IndexId, IndexKind, Metric, Result,
    SchemaVersion, ShardMap, Synonyms, Table, TableId, Target, ValueType, limits, nearest_hint, quoted,
};

const DEFAULT_SHARDS: u32 = 2;
const DEFAULT_REPLICAS: u32 = 3;
const DEFAULT_HISTORY_SECONDS: u64 = 600;
const MAX_HISTORY_SECONDS: u64 = 10 * 365 * 86_400;

/// `None` asks for the default, and is true of any existing table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableSpec {
    pub columns: Vec<ColumnSpec>,
    pub key: Vec<String>,
    pub shard_by: Option<Vec<String>>,
    pub sequence: Option<String>,
    pub shards: Option<u32>,
    pub replicas: Option<u32>,
    pub history_seconds: Option<u64>,
    pub auto_compact: Option<bool>,
    pub indexes: Vec<IndexSpec>,
    /// Groups of equivalent words and phrases, for `search` mode. None at all is true of any existing table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub synonyms: Vec<Vec<String>>,
    /// A `timestamp` column. A row is deleted once that time has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
    /// A shard whose visible rows take more than this is split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_shard_bytes: Option<u64>,
}

/// Settings to change together. `None` leaves one as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableSettings {
    pub replicas: Option<u32>,
    pub history_seconds: Option<u64>,
    pub auto_compact: Option<bool>,
    /// It can only grow. The shards are split in the background.
    pub shards: Option<u32>,
    /// 0 turns it off.
    pub max_shard_bytes: Option<u64>,
    /// `Some(None)` turns it off.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "stated")]
    pub expires: Option<Option<String>>,
}

/// Tells a field that is nil from one that is left out.
fn stated<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

impl TableSettings {
    /// In the form that the first release knows, if that can say it.
    #[doc(hidden)]
    pub fn into_change(self) -> TableChange {
        match self {
            Self { replicas, history_seconds, auto_compact, shards: None, max_shard_bytes: None, expires: None } => {
                TableChange::Settings { replicas, history_seconds, auto_compact }
            }
            settings => TableChange::Configure(settings),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnSpec {
    pub name: String,
    pub ty: ColumnType,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexSpec {
    pub name: String,
    pub column: String,
    /// Object keys in a `json` column, such as `a.b`. After a leading dot it is the API's `json_path`, which may pass
    /// through arrays: `.items[*].name`.
    pub path: Option<String>,
    pub kind: IndexKindSpec,
}

impl IndexSpec {
    /// What [`Self::path`] holds for the API's `path` and `json_path`.
    #[doc(hidden)]
    pub fn path_of(keys: Option<String>, json_path: Option<String>) -> Result<Option<String>> {
        match (keys, json_path) {
            (Some(_), Some(_)) => refuse("an index has a path or a json_path, not both"),
            (Some(keys), None) if keys.starts_with('.') => {
                refuse(format!("{} is not a path such as a.b", quoted(&keys)))
            }
            (keys, json_path) => Ok(keys.or(json_path.map(|path| format!(".{path}")))),
        }
    }

    /// The API's `path`.
    #[doc(hidden)]
    pub fn key_path(&self) -> Option<&str> {
        self.path.as_deref().filter(|_| self.json_path().is_none())
    }

    /// The API's `json_path`.
    #[doc(hidden)]
    pub fn json_path(&self) -> Option<&str> {
        self.path.as_deref()?.strip_prefix('.')
    }

    fn target_in(&self, column: &Column) -> Result<Target> {
        self.json_path().map_or_else(|| column.target(self.key_path()), |path| column.json_target(path))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum IndexKindSpec {
    Text { analyzer: Option<Analyzer> },
    Vector { metric: Option<Metric> },
    Value { value_type: Option<ValueType> },
}

/// A change to a live table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TableChange {
    AddColumn(ColumnSpec),
    /// Drops the column's indexes with it.
    DropColumn(String),
    AddIndex(IndexSpec),
    DropIndex(String),
    Settings {
        replicas: Option<u32>,
        history_seconds: Option<u64>,
        auto_compact: Option<bool>,
    },
    /// Replaces all the groups.
    SetSynonyms(Vec<Vec<String>>),
    /// As `Settings`, with all that can be set.
    Configure(TableSettings),
}

/// Checks the name of a table, alias, index, snapshot or node. Such a name is safe in a path and is never a token.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if name.is_empty() || name.len() > limits::NAME_BYTES || !name.bytes().all(allowed) {
        return refuse(format!("{what} name {} must be 1 to 128 letters, digits, '_' or '-'", quoted(name)));
    }
    Ok(())
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::invalid_argument(message))
}

impl Table {
    /// A new table in a cluster of `members` nodes.
    pub fn create(id: TableId, name: &str, spec: &TableSpec, members: u32) -> Result<Self> {
        check_name("table", name)?;
        let mut table = Self {
            id,
            name: name.to_owned(),
            version: SchemaVersion(1),
            columns: Vec::new(),
            key: Vec::new(),
            shard_by: 0,
            sequence: None,
            expires: None,
            shards: ShardMap::even(spec.shards.unwrap_or(DEFAULT_SHARDS))?,
            wanted_shards: None,
            max_shard_bytes: spec.max_shard_bytes.filter(|&bytes| bytes > 0),
            replicas: DEFAULT_REPLICAS.min(members),
            replicas_follow_cluster: true,
            history_seconds: DEFAULT_HISTORY_SECONDS,
            auto_compact: true,
            indexes: Vec::new(),
            synonyms: Synonyms::default(),
            level: FeatureLevel::FIRST,
            next_column: ColumnId(0),
            next_index: IndexId(0),
        };
        // A name that is stated twice is a fault of the request, not a clash with something stored.
        let stated_twice = |error: Error| Error::invalid_argument(error.message);
        spec.columns.iter().try_for_each(|column| table.add_column(column)).map_err(stated_twice)?;
        table.set_key(spec)?;
        table.set_expiry(spec.expires.as_deref())?;
        table.configure(spec.replicas, spec.history_seconds, spec.auto_compact, members)?;
        spec.indexes.iter().try_for_each(|index| table.add_index(index)).map_err(stated_twice)?;
        table.synonyms.replace(&spec.synonyms)?;
        Ok(table)
    }

    /// This table after `change`, one version later. Adding exactly what is already there succeeds.
    pub fn changed(&self, change: &TableChange, members: u32) -> Result<Self> {
        // An older build passes such a `path` on to the catalog's log, and refuses it there.
        if matches!(change, TableChange::AddIndex(index) if index.json_path().is_some()) {
            self.level.allow(FeatureLevel::SECOND, "a json_path")?;
        }
        let mut table = self.clone();
        match change {
            TableChange::AddColumn(column) if self.has_column(column) => {}
            TableChange::AddColumn(column) => table.add_column(column)?,
            TableChange::DropColumn(name) => table.drop_column(name)?,
            TableChange::AddIndex(index) if self.has_index(index) => {}
            TableChange::AddIndex(index) => table.add_index(index)?,
            TableChange::DropIndex(name) => table.drop_index(name)?,
            TableChange::SetSynonyms(groups) => table.synonyms.replace(groups)?,
            &TableChange::Settings { replicas, history_seconds, auto_compact } => {
                table.configure(replicas, history_seconds, auto_compact, members)?
            }
            TableChange::Configure(settings) => table.change_settings(settings, members)?,
        }
        table.version.0 += 1;
        Ok(table)
    }

    /// Brings a new table to its cluster's level and size.
    pub fn follow_cluster(&mut self, level: FeatureLevel, members: u32) {
        self.level = level;
        // An older build would not let it grow, and the two would disagree on the table.
        self.replicas_follow_cluster &= level >= FeatureLevel::SECOND;
        self.replicas = self.replicas_among(members);
    }

    /// This table after [`Self::follow_cluster`], one version later. `None` if that changes nothing.
    pub fn following_cluster(&self, level: FeatureLevel, members: u32) -> Option<Self> {
        (self.level != level || self.replicas != self.replicas_among(members)).then(|| {
            let mut table = self.clone();
            table.follow_cluster(level, members);
            table.version.0 += 1;
            table
        })
    }

    /// The definition, with every default filled in.
    pub fn spec(&self) -> TableSpec {
        let key: Vec<String> = self.key_columns().map(|column| column.name.clone()).collect();
        TableSpec {
            columns: self.columns.iter().map(|c| ColumnSpec { name: c.name.clone(), ty: c.ty }).collect(),
            shard_by: Some(key.iter().take(self.shard_by).cloned().collect()),
            key,
            sequence: self.sequence_column().map(|column| column.name.clone()),
            shards: Some(self.shards.count()),
            expires: self.expiry_column().map(|column| column.name.clone()),
            max_shard_bytes: self.max_shard_bytes,
            replicas: Some(self.replicas),
            history_seconds: Some(self.history_seconds),
            auto_compact: Some(self.auto_compact),
            indexes: self.indexes.iter().map(|index| self.index_spec(index)).collect(),
            synonyms: self.synonyms.groups().to_vec(),
        }
    }

    /// `already_exists`, naming the first difference, unless all that `spec` states is true of this table.
    pub fn check_satisfies(&self, spec: &TableSpec) -> Result<()> {
        let own = self.spec();
        let settings = [
            ("key", spec.key == own.key),
            ("shard_by", agrees(&spec.shard_by, &own.shard_by)),
            ("sequence", agrees(&spec.sequence, &own.sequence)),
            // A program that makes sure of its table at each start must go on working once the table has grown.
            (
                "shards",
                spec.shards.is_none_or(|count| (self.shards.first_count()..=self.shard_goal()).contains(&count)),
            ),
            ("expires", agrees(&spec.expires, &own.expires)),
            ("max_shard_bytes", agrees(&spec.max_shard_bytes, &Some(own.max_shard_bytes.unwrap_or(0)))),
            ("replicas", agrees(&spec.replicas, &own.replicas)),
            ("history_seconds", agrees(&spec.history_seconds, &own.history_seconds)),
            ("auto_compact", agrees(&spec.auto_compact, &own.auto_compact)),
            ("synonyms", spec.synonyms.is_empty() || spec.synonyms == own.synonyms),
        ];
        let columns =
            spec.columns.iter().filter(|c| !self.has_column(c)).map(|c| format!("column {}", quoted(&c.name)));
        let indexes = spec.indexes.iter().filter(|i| !self.has_index(i)).map(|i| format!("index {}", quoted(&i.name)));
        let settings = settings.into_iter().filter(|(_, same)| !same).map(|(name, _)| name.to_owned());
        match columns.chain(settings).chain(indexes).next() {
            Some(what) => {
                Err(Error::already_exists(format!("table {} exists, and differs in {what}", quoted(&self.name))))
            }
            None => Ok(()),
        }
    }

    fn replicas_among(&self, members: u32) -> u32 {
        if self.replicas_follow_cluster { self.replicas.max(DEFAULT_REPLICAS.min(members)) } else { self.replicas }
    }

    fn has_column(&self, spec: &ColumnSpec) -> bool {
        self.columns.iter().any(|column| column.name == spec.name && column.ty == spec.ty)
    }

    fn has_index(&self, spec: &IndexSpec) -> bool {
        use IndexKindSpec::{Text, Value, Vector};
        let target = self.column(&spec.column).and_then(|column| spec.target_in(column)).ok();
        self.indexes.iter().filter(|index| index.name == spec.name).any(|index| {
            let same_kind = match (&spec.kind, &self.index_spec(index).kind) {
                (Text { analyzer: stated }, Text { analyzer }) => agrees(stated, analyzer),
                (Vector { metric: stated }, Vector { metric }) => agrees(stated, metric),
                (Value { value_type: stated }, Value { value_type }) => agrees(stated, value_type),
                _ => false,
            };
            same_kind && target.as_ref() == Some(&index.target)
        })
    }

    fn index_spec(&self, index: &Index) -> IndexSpec {
        IndexSpec {
            name: index.name.clone(),
            column: self.column_by_id(index.target.column).map(|column| column.name.clone()).unwrap_or_default(),
            path: match index.target.json_path() {
                Some(path) => Some(format!(".{}", path.strip_prefix('.').unwrap_or(&path))),
                None => (!index.target.is_column()).then(|| index.target.path.join(".")),
            },
            kind: match index.kind {
                IndexKind::Text { analyzer } => IndexKindSpec::Text { analyzer: Some(analyzer) },
                IndexKind::Vector { metric, .. } => IndexKindSpec::Vector { metric: Some(metric) },
                IndexKind::Value { value_type } => IndexKindSpec::Value { value_type },
            },
        }
    }

    fn add_column(&mut self, spec: &ColumnSpec) -> Result<()> {
        let name = quoted(&spec.name);
        if spec.name.is_empty() || spec.name.len() > 2 * limits::NAME_BYTES || spec.name.contains(char::is_control) {
            return refuse(format!("column name {name} must be 1 to 256 bytes, without control characters"));
        }
        if spec.name.starts_with('_') && spec.name != "_id" {
            return refuse(format!("column name {name} is reserved: only \"_id\" may start with '_'"));
        }
        if spec.ty.dimensions().is_some_and(|dimensions| !(1..=limits::DIMENSIONS).contains(&dimensions)) {
            return refuse(format!("column {name}: a vector has 1 to {} dimensions", limits::DIMENSIONS));
        }
        if self.columns.iter().any(|column| column.name == spec.name) {
            return Err(Error::already_exists(format!("there is already a column {name}")));
        }
        if self.columns.len() == limits::COLUMNS {
            return refuse(format!("column {name}: a table has at most {} columns", limits::COLUMNS));
        }
        self.columns.push(Column { id: self.next_column, name: spec.name.clone(), ty: spec.ty });
        self.next_column.0 += 1;
        Ok(())
    }

    fn drop_column(&mut self, name: &str) -> Result<()> {
        let id = self.column(name).map_err(|error| Error::not_found(error.message))?.id;
        if self.key.contains(&id) || self.sequence == Some(id) {
            return refuse(format!("column {} is part of the key or is the sequence, so it must stay", quoted(name)));
        }
        if self.expires == Some(id) {
            return refuse(format!("rows expire by column {}; turn \"expires\" off first", quoted(name)));
        }
        self.columns.retain(|column| column.id != id);
        self.indexes.retain(|index| index.target.column != id);
        Ok(())
    }

    fn set_key(&mut self, spec: &TableSpec) -> Result<()> {
        use ColumnType::{Binary, Bool, Int64, String, Timestamp};
        if spec.key.is_empty() {
            return refuse("key must name at least one column");
        }
        for name in &spec.key {
            let &Column { id, ty, .. } = self.column(name).map_err(|error| error.at("key"))?;
            if !matches!(ty, Int64 | String | Binary | Timestamp | Bool) {
                let name = quoted(name);
                return refuse(format!("key: {name} is {ty}, not int64, string, binary, timestamp or bool"));
            }
            if self.key.contains(&id) {
                return refuse(format!("key: {} is named twice", quoted(name)));
            }
            self.key.push(id);
        }
        let shard_by = spec.shard_by.as_ref().unwrap_or(&spec.key);
        if shard_by.is_empty() || !spec.key.starts_with(shard_by) {
            return refuse("shard_by must be one or more leading columns of the key, in the key's order");
        }
        self.shard_by = shard_by.len();
        if let Some(name) = &spec.sequence {
            let &Column { id, ty, .. } = self.column(name).map_err(|error| error.at("sequence"))?;
            if !matches!(ty, Int64 | Timestamp) || self.key.contains(&id) {
                return refuse(format!("sequence: {} must be an int64 or timestamp outside the key", quoted(name)));
            }
            self.sequence = Some(id);
        }
        Ok(())
    }

    fn set_expiry(&mut self, name: Option<&str>) -> Result<()> {
        let column = name.map(|name| self.column(name)).transpose().map_err(|error| error.at("expires"))?;
        if let Some(Column { name, ty, .. }) = column.filter(|column| column.ty != ColumnType::Timestamp) {
            return refuse(format!("expires: {} is {ty}, not timestamp", quoted(name)));
        }
        self.expires = column.map(|column| column.id);
        Ok(())
    }

    fn change_settings(&mut self, settings: &TableSettings, members: u32) -> Result<()> {
        self.configure(settings.replicas, settings.history_seconds, settings.auto_compact, members)?;
        if let Some(count) = settings.shards {
            check_count(count)?;
            if count < self.shard_goal() {
                return refuse(format!("shards can only grow, and {count} is fewer than {}", self.shard_goal()));
            }
            self.wanted_shards = Some(count);
        }
        self.max_shard_bytes = settings.max_shard_bytes.or(self.max_shard_bytes).filter(|&bytes| bytes > 0);
        settings.expires.as_ref().map_or(Ok(()), |name| self.set_expiry(name.as_deref()))
    }

    fn configure(
        &mut self,
        replicas: Option<u32>,
        history: Option<u64>,
        compact: Option<bool>,
        members: u32,
    ) -> Result<()> {
        if let Some(replicas) = replicas.filter(|replicas| !(1..=members).contains(replicas)) {
            return refuse(format!("replicas must be 1 to {members}, the number of nodes, not {replicas}"));
        }
        if history.is_some_and(|seconds| seconds > MAX_HISTORY_SECONDS) {
            return refuse(format!("history_seconds must be at most {MAX_HISTORY_SECONDS}"));
        }
        self.replicas = replicas.unwrap_or(self.replicas);
        self.replicas_follow_cluster &= replicas.is_none();
        self.history_seconds = history.unwrap_or(self.history_seconds);
        self.auto_compact = compact.unwrap_or(self.auto_compact);
        Ok(())
    }

    fn add_index(&mut self, spec: &IndexSpec) -> Result<()> {
        check_name("index", &spec.name)?;
        let place = format!("index {}", quoted(&spec.name));
        let column = self.column(&spec.column).map_err(|error| error.at(&place))?;
        let target = spec.target_in(column).map_err(|error| error.at(&place))?;
        let kind = index_kind(spec, column).map_err(|error| error.at(&place))?;
        for other in &self.indexes {
            if other.name == spec.name {
                return Err(Error::already_exists(format!("there is already an {place}")));
            }
            if other.target == target && other.kind.name() == kind.name() {
                let (target, kind, other) = (quoted(&self.target_name(&target)), kind.name(), quoted(&other.name));
                return Err(Error::already_exists(format!("{place}: {target} already has a {kind} index, {other}")));
            }
        }
        if self.indexes.len() == limits::INDEXES {
            return refuse(format!("{place}: a table has at most {} indexes", limits::INDEXES));
        }
        self.indexes.push(Index { id: self.next_index, name: spec.name.clone(), target, kind });
        self.next_index.0 += 1;
        Ok(())
    }

    fn drop_index(&mut self, name: &str) -> Result<()> {
        let Some(found) = self.indexes.iter().position(|index| index.name == name) else {
            let hint = nearest_hint(name, self.indexes.iter().map(|index| index.name.as_str()));
            return Err(Error::not_found(format!("unknown index {}{hint}", quoted(name))));
        };
        self.indexes.remove(found);
        Ok(())
    }
}

fn agrees<T: PartialEq>(stated: &Option<T>, actual: &Option<T>) -> bool {
    stated.is_none() || stated == actual
}

fn index_kind(spec: &IndexSpec, column: &Column) -> Result<IndexKind> {
    use ColumnType::{HalfVector, Json, String, StringList, Vector};
    let needs = match (spec.kind, column.ty) {
        (IndexKindSpec::Text { .. } | IndexKindSpec::Value { .. }, Json) if spec.path.is_none() => {
            return refuse(format!(
                "an index on the json column {} needs a \"path\" or a \"json_path\"",
                quoted(&column.name)
            ));
        }
        (IndexKindSpec::Text { analyzer }, String | StringList | Json) => {
            return Ok(IndexKind::Text { analyzer: analyzer.unwrap_or_default() });
        }
        (IndexKindSpec::Text { .. }, _) => "a text index needs a string, a string_list or a json path",
        (IndexKindSpec::Vector { metric }, Vector { .. } | HalfVector { .. }) => {
            return Ok(IndexKind::Vector { metric: metric.unwrap_or_default(), codebook: None });
        }
        (IndexKindSpec::Vector { .. }, _) => "a vector index needs a vector",
        (IndexKindSpec::Value { .. }, Vector { .. } | HalfVector { .. }) => {
            "a value index needs a scalar, a string_list or a json path"
        }
        (IndexKindSpec::Value { value_type: Some(_) }, ty) if ty != Json => "value_type is for a json path",
        (IndexKindSpec::Value { value_type }, _) => return Ok(IndexKind::Value { value_type }),
    };
    refuse(format!("{needs}, and {} is {}", quoted(&column.name), column.ty))
}
