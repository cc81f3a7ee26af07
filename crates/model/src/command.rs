//! What a shard's log holds, and what applying it gives back. Both are part of the stored format.
//!
//! An entry is the leader's [`Stamp`], the feature level that it needs, a header in the [`codec`], and for a write
//! its rows as Arrow IPC. The stamp comes first so that a leader can set it without decoding the rest. An entry of
//! [`small_writes`] has a header of no bytes, and then their records.

use arrow_array::RecordBatch;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Error, FeatureLevel, FeedPlace, IndexId, Op, OpResult, Params, Position, Result, SchemaVersion, ShardId, ShardTime,
    SmallWrite, SnapshotId, Table, codec, ipc, small_writes,
};

const STAMP_BYTES: usize = 3 * 8;
const PREFIX_BYTES: usize = STAMP_BYTES + 1 + 4;

/// What a leader's clock said as it proposed an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub now: ShardTime,
    /// The last entry that it had applied, and when. History counts from there, since an entry that still waits for
    /// a majority has replaced nothing.
    pub applied: Moment,
}

/// The leader had applied the log up to `position` at `time`. Older snapshots count their `history_seconds` from then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub time: ShardTime,
    pub position: Position,
}

/// Every command may be applied twice without harm, so a proposer can always retry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Write(ShardWrite),
    /// A shard's first entry, and each change after it. Ignored unless it is newer than the shard's.
    SetSchema(Box<Table>),
    /// The shard refuses everything from here on.
    Drop,
    /// Only moves the clock, and with it the history horizon and the memory of requests.
    Tick,
    /// Keeps this entry's position readable. A repeat gives the first position.
    PinSnapshot(SnapshotId),
    ReleaseSnapshot(SnapshotId),
    /// Hands replicas a codebook, so that they can encode rows before it is used.
    StageCodebook {
        index: IndexId,
        epoch: u64,
        codebook: Bytes,
    },
    /// A part of a codebook, which may be too large for one entry. The last of them to arrive stages it.
    StageCodebookPiece {
        index: IndexId,
        epoch: u64,
        /// From 0.
        number: u32,
        pieces: u32,
        bytes: Bytes,
    },
    /// Reads from this position on use the staged codebook.
    ActivateCodebook {
        index: IndexId,
        epoch: u64,
    },
    /// The shard's last change. Its children go on from the state that it has here.
    Split,
    /// Deletes at most `most` rows whose time is at or before `before`, in microseconds since 1970. Ignored under
    /// another schema version.
    Expire {
        before: i64,
        schema: SchemaVersion,
        most: u32,
    },
    /// Records where a named consumer stands, and keeps history from there on. Without a place, it lets go.
    SetFeed {
        name: String,
        place: Option<FeedPlace>,
    },
    /// At least one. Each has a position of its own, as if it were an entry. [`Command::encode_write`] makes them.
    #[serde(skip)]
    SmallWrites(Vec<SmallWrite>),
}

/// What the ops of an entry must read in order to apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// This many keys.
    Keys(usize),
    /// The stored rows of their keys.
    Rows,
    /// Any row, by a filter.
    Table,
}

/// The ops of one request that fall in one shard, already validated against `schema`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardWrite {
    pub id: RequestId,
    /// Tells a repeat of the request from another use of its id.
    pub digest: u64,
    pub schema: SchemaVersion,
    pub ops: Vec<Op>,
    /// One row for each op that takes one, in the table's own Arrow types. An absent column is all NULL.
    #[serde(skip, default = "ipc::no_rows")]
    pub rows: RecordBatch,
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub params: Params,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_or_nothing: bool,
    /// Lowers the limits on the bytes of patched rows and of updated rows. It follows from the coordinator's memory, and
    /// travels in the entry so that every replica refuses the same writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_limit: Option<usize>,
}

/// The hash of a client's `request_id`, or a random one of the coordinator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RequestId(pub u128);

/// The same on every replica. A remembered request is looked up first, whatever its schema version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Applied {
    /// A write's results, one for each op; for a repeat, the first position and results.
    Written {
        position: Position,
        results: Vec<OpResult>,
    },
    /// Any other command, with the position from which it holds.
    Done(Position),
    /// The write was made for another version than the shard's, which is 0 before its first schema.
    OtherSchema(SchemaVersion),
    /// The id was used before with other ops.
    IdReused,
    Dropped,
    /// The command can never apply; nothing changed.
    Refused(Error),
    /// The shard has been split, and the command is for its children. Nothing changed.
    Split,
    /// A shard from which this one was split remembered the id, with `digest` and `first` for its own share of the ops.
    Inherited {
        ancestor: ShardId,
        digest: u64,
        first: Box<Applied>,
    },
    /// One for each of an entry's small writes.
    Each(Vec<Applied>),
}

impl Command {
    /// The entries that stage a codebook in a table of this level.
    pub fn staging(index: IndexId, epoch: u64, codebook: Bytes, level: FeatureLevel) -> Vec<Self> {
        const PIECE_BYTES: usize = 2 << 20;
        if level.is_first() {
            return vec![Self::StageCodebook { index, epoch, codebook }];
        }
        let pieces = codebook.len().div_ceil(PIECE_BYTES) as u32;
        let piece = |(number, bytes)| Self::StageCodebookPiece {
            index,
            epoch,
            number,
            pieces,
            bytes: codebook.slice_ref(bytes),
        };
        (0..).zip(codebook.chunks(PIECE_BYTES)).map(piece).collect()
    }

    /// The bytes of a log entry, with a stamp of zero.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut entry = Vec::with_capacity(1024);
        entry.resize(PREFIX_BYTES, 0);
        entry[STAMP_BYTES] = self.level().0 as u8;
        codec::encode_into(&mut entry, self);
        let header_bytes = (entry.len() - PREFIX_BYTES) as u32;
        entry[STAMP_BYTES + 1..PREFIX_BYTES].copy_from_slice(&header_bytes.to_le_bytes());
        if let Self::Write(write) = self
            && write.rows.num_rows() > 0
        {
            entry.resize(entry.len().next_multiple_of(8), 0);
            ipc::encode_into(&mut entry, &write.rows)?;
        }
        Ok(entry)
    }

    /// The entry of a write that was validated against `table`, in the compact form if it is small.
    pub fn encode_write(table: &Table, write: ShardWrite) -> Result<Vec<u8>> {
        let mut entry = Self::small_prefix(512);
        let is_small = !table.level.is_first() && small_writes::put(table, &write, &mut entry).is_some();
        if is_small { Ok(entry) } else { Self::Write(write).encode() }
    }

    /// Whether an entry holds small writes.
    pub fn is_small(entry: &[u8]) -> bool {
        entry.get(STAMP_BYTES + 1..PREFIX_BYTES) == Some(&[0; 4])
    }

    /// One entry for the small writes of all `entries`, with room for a few more bytes.
    pub fn join_small<'a>(entries: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) -> Vec<u8> {
        let entries = entries.into_iter();
        let mut joined = Self::small_prefix(entries.clone().map(<[u8]>::len).sum::<usize>() + PREFIX_BYTES);
        entries.for_each(|entry| joined.extend_from_slice(&entry[PREFIX_BYTES..]));
        joined
    }

    fn small_prefix(capacity: usize) -> Vec<u8> {
        let mut entry = Vec::with_capacity(capacity);
        entry.resize(PREFIX_BYTES, 0);
        entry[STAMP_BYTES] = FeatureLevel::SECOND.0 as u8;
        entry
    }

    /// A build below this level halts at the entry, instead of skipping the fields that it does not know.
    fn level(&self) -> FeatureLevel {
        match self {
            Self::SetSchema(table) => table.level,
            Self::StageCodebookPiece { .. } | Self::Split | Self::Expire { .. } | Self::SetFeed { .. } => {
                FeatureLevel::SECOND
            }
            _ => FeatureLevel::FIRST,
        }
    }

    /// Sets the stamp of an encoded entry.
    pub fn stamp(entry: &mut [u8], Stamp { now, applied }: Stamp) {
        if let Some(stamp) = entry.first_chunk_mut::<STAMP_BYTES>() {
            stamp.copy_from_slice([now.0, applied.time.0, applied.position.0].map(u64::to_le_bytes).as_flattened());
        }
    }

    pub fn decode(entry: &Bytes) -> Result<(Stamp, Self)> {
        let (stamp, header) = Self::split(entry)?;
        if Self::is_small(entry) {
            return Ok((stamp, Self::SmallWrites(SmallWrite::decode_all(&entry.slice(PREFIX_BYTES..))?)));
        }
        let (mut command, rows_start) = (codec::decode(header)?, (PREFIX_BYTES + header.len()).next_multiple_of(8));
        if let Self::Write(write) = &mut command
            && rows_start < entry.len()
        {
            write.rows = ipc::decode(entry.slice(rows_start..))?;
        }
        Ok((stamp, command))
    }

    /// Spares the cost of decoding its rows. `None` unless it holds writes.
    pub fn reach(entry: &[u8]) -> Option<Reach> {
        if Self::is_small(entry) {
            let keys = small_writes::records(&entry[PREFIX_BYTES..]).flatten().map(|(keys, ..)| usize::from(keys));
            return Some(
                keys.map(|keys| (keys > 0).then_some(keys)).sum::<Option<_>>().map_or(Reach::Rows, Reach::Keys),
            );
        }
        let Self::Write(ShardWrite { ops, .. }) = codec::decode(Self::split(entry).ok()?.1).ok()? else { return None };
        Some(match (ops.iter().all(Op::takes_row), ops.iter().any(Op::copies_rows)) {
            (false, _) => Reach::Table,
            (true, true) => Reach::Rows,
            (true, false) => Reach::Keys(ops.len()),
        })
    }

    /// The stamp and the header.
    fn split(entry: &[u8]) -> Result<(Stamp, &[u8])> {
        let short = || Error::internal("a log entry is cut short");
        let (stamp, rest) = entry.split_first_chunk::<STAMP_BYTES>().ok_or_else(short)?;
        let (&format, rest) = rest.split_first().ok_or_else(short)?;
        let newest = FeatureLevel::NEWEST.0;
        if !(1..=newest).contains(&format.into()) {
            return Err(Error::internal(format!(
                "a log entry has format {format}, and this build reads up to {newest}"
            )));
        }
        let (length, rest) = rest.split_first_chunk().ok_or_else(short)?;
        let header = rest.get(..u32::from_le_bytes(*length) as usize).ok_or_else(short)?;
        let [now, time, position] = std::array::from_fn(|word| u64::from_le_bytes(stamp.as_chunks().0[word]));
        let applied = Moment { time: ShardTime(time), position: Position(position) };
        Ok((Stamp { now: ShardTime(now), applied }, header))
    }
}
