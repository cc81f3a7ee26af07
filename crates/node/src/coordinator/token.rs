//! Snapshot tokens, places in the change feed, and cursors as opaque text.
//!
//! Invariant: a token is honoured only by the table, and the history of that table, that issued it.
//! It holds a `.`, so it is never a name, and a checksum, so a mangled one is refused instead of misread.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lockstep_model::{ColumnId, Error, FeedPlace, Position, Result, ShardId, TableId, codec};
use lockstep_shard::query::Hit;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A snapshot of some of a table's shards.
pub(super) type Positions = BTreeMap<ShardId, Position>;

/// Where a consumer of the change feed stands in each shard.
pub(super) type Places = BTreeMap<ShardId, FeedPlace>;

/// The table and history that a token belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Issuer(u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub positions: Positions,
    /// A hash of all that decides the rows and their order.
    pub query: u64,
    pub resume: Resume,
    /// For a scan, the columns that its filter's names stood for. They are not in `query`, since nodes of the first
    /// release must go on accepting the cursor, and give out cursors without them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<ColumnId>,
    /// What `now()` stood for on the first page, if the request uses it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub now: Option<i64>,
    /// For a query in `search` mode, the revision of the table's synonyms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub synonyms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Resume {
    /// Shards seek past this hit, so a deep page costs what the first does.
    After(Hit),
    /// This many rows were given. For rankings of at most `k` rows, collapsed ones, and a page that held none.
    Skip(usize),
}

struct Kind {
    prefix: &'static str,
    name: &'static str,
}

const SNAPSHOT: Kind = Kind { prefix: "s1.", name: "token" };
const BETWEEN_PAGES: Kind = Kind { prefix: "f1.", name: "token" };
const CURSOR: Kind = Kind { prefix: "c1.", name: "cursor" };

pub fn encode(table: TableId, salt: u64, positions: &[(ShardId, Position)]) -> String {
    Issuer::new(table, salt).token(&positions.iter().copied().collect())
}

pub(super) fn is_token(text: &str) -> bool {
    text.contains('.')
}

pub(super) fn places_at(snapshot: Positions) -> Places {
    snapshot.into_iter().map(|(shard, position)| (shard, FeedPlace::at(position))).collect()
}

impl Issuer {
    pub fn new(table: TableId, salt: u64) -> Self {
        Self(xxh3_64_with_seed(&table.0.to_le_bytes(), salt))
    }

    pub fn token(self, positions: &Positions) -> String {
        self.seal(&SNAPSHOT, positions)
    }

    pub fn read_token(self, text: &str) -> Result<Positions> {
        if text.starts_with(BETWEEN_PAGES.prefix) {
            return Err(Error::invalid_argument(
                "the token is from between two pages of changes, and names no snapshot; read on until \"more\" is false",
            ));
        }
        self.open(&SNAPSHOT, text)
    }

    /// A snapshot's token if the places are one.
    pub fn feed_token(self, places: &Places) -> String {
        let snapshot = places.iter().map(|(&shard, place)| Some((shard, place.snapshot()?))).collect();
        match snapshot {
            Some(positions) => self.token(&positions),
            None => self.seal(&BETWEEN_PAGES, places),
        }
    }

    pub fn read_feed_token(self, text: &str) -> Result<Places> {
        match text.starts_with(BETWEEN_PAGES.prefix) {
            true => self.open(&BETWEEN_PAGES, text),
            false => self.read_token(text).map(places_at),
        }
    }

    pub fn cursor(self, cursor: &Cursor) -> String {
        self.seal(&CURSOR, cursor)
    }

    /// `query` and `columns` are those of the request that the cursor came with.
    pub fn read_cursor(self, text: &str, query: u64, columns: &[ColumnId]) -> Result<Cursor> {
        let cursor: Cursor = self.open(&CURSOR, text)?;
        if cursor.query != query || !cursor.columns.is_empty() && cursor.columns != columns {
            return Err(Error::invalid_argument(
                "the cursor belongs to another query; repeat the request that gave it",
            ));
        }
        Ok(cursor)
    }

    /// The time that a cursor keeps. Whether it is the request's own shows only once the request is planned with it.
    pub fn time_of(self, cursor: &str) -> Option<i64> {
        self.open::<Cursor>(&CURSOR, cursor).ok()?.now
    }

    fn seal(self, kind: &Kind, content: &impl Serialize) -> String {
        let mut bytes = self.0.to_le_bytes().to_vec();
        codec::encode_into(&mut bytes, content);
        bytes.extend(checksum(&bytes));
        let mut text = kind.prefix.to_owned();
        URL_SAFE_NO_PAD.encode_string(bytes, &mut text);
        text
    }

    fn open<T: DeserializeOwned>(self, kind: &Kind, text: &str) -> Result<T> {
        let malformed = || Error::invalid_argument(format!("this is not a {} that Lockstep gave out", kind.name));
        let bytes = text.strip_prefix(kind.prefix).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        let bytes = bytes.ok_or_else(malformed)?;
        let (sealed, _) =
            bytes.split_last_chunk().filter(|(sealed, sum)| checksum(sealed) == **sum).ok_or_else(malformed)?;
        let (issuer, content) = sealed.split_first_chunk().ok_or_else(malformed)?;
        if u64::from_le_bytes(*issuer) != self.0 {
            let message = format!("the {} belongs to another table, or to an earlier one of this name", kind.name);
            return Err(Error::invalid_argument(message));
        }
        codec::decode(content).map_err(|_| malformed())
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (xxh3_64(bytes) as u32).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use lockstep_model::{Code, Key, Value, check_name};
    use rand::prelude::*;

    use super::*;

    fn cursor() -> Cursor {
        let hit = Hit { key: Key(vec![0, 255]), rank: vec![Value::Float(0.1), Value::Null], score: Some(0.1) };
        Cursor {
            positions: [(ShardId(3), Position(1 << 50))].into(),
            query: 9,
            resume: Resume::After(hit),
            columns: Vec::new(),
            now: Some(7),
            synonyms: None,
        }
    }

    #[test]
    fn only_the_issuer_and_the_same_query_accept_a_cursor() {
        let issuer = Issuer::new(TableId(1), 5);
        let text = issuer.cursor(&cursor());
        assert_eq!(issuer.read_cursor(&text, 9, &[]), Ok(cursor()));
        assert!(issuer.read_cursor(&text, 8, &[]).is_err());
        assert!(issuer.read_token(&text).is_err());
        assert!(Issuer::new(TableId(2), 5).read_cursor(&text, 9, &[]).is_err());
        assert!(Issuer::new(TableId(1), 6).read_cursor(&text, 9, &[]).is_err());
    }

    #[test]
    fn a_token_is_never_a_name() {
        let token = Issuer::new(TableId(1), 5).token(&cursor().positions);
        assert!(is_token(&token) && check_name("snapshot", &token).is_err());
    }

    #[test]
    fn a_feeds_token_names_a_snapshot_only_once_every_shard_has_reached_one() {
        let issuer = Issuer::new(TableId(1), 5);
        let mut places = places_at(cursor().positions);
        assert_eq!(issuer.read_token(&issuer.feed_token(&places)), Ok(cursor().positions));
        assert_eq!(issuer.read_feed_token(&issuer.feed_token(&places)).as_ref(), Ok(&places));

        places.insert(ShardId(4), FeedPlace::empty_at(Position(7)));
        let between = issuer.feed_token(&places);
        assert_eq!(issuer.read_feed_token(&between), Ok(places));
        assert!(issuer.read_token(&between).unwrap_err().message.contains("between two pages"));
        assert!(Issuer::new(TableId(1), 6).read_feed_token(&between).is_err());
    }

    #[test]
    fn a_mangled_cursor_is_refused() {
        let issuer = Issuer::new(TableId(1), 5);
        let whole = issuer.cursor(&cursor());
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..5000 {
            let mut text = whole.clone().into_bytes();
            let at = rng.random_range(0..text.len());
            match rng.random_range(0..3) {
                0 => text.truncate(at),
                1 => text.insert(at, b'A'),
                _ => text[at] ^= rng.random_range(1..64),
            }
            let refusal = issuer.read_cursor(&String::from_utf8(text).unwrap(), 9, &[]).unwrap_err();
            assert_eq!(refusal.code, Code::InvalidArgument);
        }
    }
}
