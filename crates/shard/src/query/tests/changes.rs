//! Consumers page through a shard while it changes, on two replicas with layouts of their own. Each page must be the
//! one that a plain map gives, which forgets no tombstone, and the last must leave the copy equal to the shard.

use std::collections::BTreeMap;

use lockstep_model::{
    Applied, Code, ColumnType, Command, FeedPlace, Key, Op, OpResult, Position, Result, SnapshotId, TableSpec, Value,
    codec,
};
use rand::prelude::*;

use crate::query::changes::VersionOrder;
use crate::query::{ChangePage, ChangesRead, ShardRead, ShardReply};
use crate::tests::Fixture;
use crate::{ReadError, Reader, Settings, SideIndex};

const COLUMNS: [(&str, ColumnType); 4] =
    [("id", ColumnType::Int64), ("part", ColumnType::String), ("seq", ColumnType::Int64), ("body", ColumnType::String)];

/// A change as a consumer sees it: whether it is a delete, then every column and the version.
type Change = (bool, Vec<Value>);

pub fn spec(history_seconds: u64) -> TableSpec {
    let key = vec!["part".into(), "id".into()];
    TableSpec { key, history_seconds: Some(history_seconds), ..Fixture::spec(&COLUMNS) }
}

pub fn row(id: i64, seq: i64, body: &str) -> Vec<Value> {
    vec![id.into(), ["", "a\0", "a"][id as usize % 3].into(), seq.into(), body.into()]
}

pub fn up_to(limit: usize, since: Option<&FeedPlace>) -> ChangesRead {
    ChangesRead { since: since.cloned(), limit, max_bytes: usize::MAX, at_least_one: true }
}

pub fn page(reader: &Reader, read: &ChangesRead) -> Result<ChangePage> {
    match reader.read(&codec::decode(&codec::encode(&ShardRead::Changes(read.clone()))).unwrap()) {
        Ok(ShardReply::Changes(page)) => Ok(codec::decode(&codec::encode(&page)).unwrap()),
        Err(ReadError::Refused(error)) => Err(error),
        other => panic!("{read:?} gave {other:?}"),
    }
}

fn changes_in(page: &ChangePage) -> Vec<Change> {
    let types = || COLUMNS.iter().map(|column| column.1).chain([ColumnType::Int64]);
    let cells =
        |row| page.rows.columns().iter().zip(types()).map(|(array, ty)| Value::of_cell(array, ty, row)).collect();
    page.deleted.iter().enumerate().map(|(row, &deleted)| (deleted, cells(row))).collect()
}

fn key_of(row: &[Value]) -> Key {
    Key::of_values([&row[1], &row[0]]).unwrap()
}

/// The last change of every key that was ever written.
#[derive(Clone, Default)]
struct Twin(BTreeMap<Key, (Position, Change)>);

#[derive(Clone, Default)]
struct Consumer {
    place: Option<FeedPlace>,
    read_at: Position,
    copy: BTreeMap<Key, Vec<Value>>,
}

impl Twin {
    /// Every change that a consumer at `place` lacks, in the order in which it is to get them.
    fn after(&self, place: &FeedPlace) -> Vec<Change> {
        let lacked = self.0.iter().filter(|(key, (version, (deleted, _)))| {
            let mark = place.deletes.as_ref().filter(|_| *deleted).unwrap_or(&place.given);
            mark.key.as_ref().map_or(*version > mark.version, |last| (*version, *key) > (mark.version, last))
        });
        let mut lacked: Vec<_> = lacked.map(|(_, change)| change.clone()).collect();
        lacked.sort_by_key(|&(version, (deleted, _))| (place.deletes.is_some() && !deleted, version));
        lacked.into_iter().map(|(_, change)| change).collect()
    }

    fn rows(&self) -> BTreeMap<Key, Vec<Value>> {
        let rows = self.0.iter().filter(|(_, (_, (deleted, _)))| !deleted);
        rows.map(|(key, (_, (_, row)))| (key.clone(), row.clone())).collect()
    }
}

struct World {
    rng: StdRng,
    /// The first writes the log. The second follows in batches.
    replicas: [Fixture; 2],
    /// By position.
    twins: Vec<Twin>,
    /// The first has a named feed, and `saved` is what it was when it last recorded its place.
    consumers: [Consumer; 3],
    saved: Option<Consumer>,
    expiries: usize,
    equal_copies: usize,
}

#[test]
fn pages_are_those_of_a_plain_map_in_every_layout() {
    let seeds = std::env::var("LOCKSTEP_TEST_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    let (mut expiries, mut equal_copies) = (0, 0);
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..150 {
            world.log_entry();
            world.disturb();
            world.consume();
        }
        (expiries, equal_copies) = (expiries + world.expiries, equal_copies + world.equal_copies);
    }
    assert!(expiries > 0 && equal_copies > 0);
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let sequence = (seed % 4 == 3).then(|| "seq".into());
        let spec = TableSpec { sequence, ..spec([0, 30, 600][seed as usize % 3]) };
        let replicas = [(); 2].map(|()| {
            let block_rows = rng.random_range(1..20);
            Fixture::with_settings(&spec, Settings { block_rows, flush_bytes: 10_000, ..Settings::default() })
        });
        let (twins, consumers) = (vec![Twin::default(); 2], Default::default());
        Self { rng, replicas, twins, consumers, saved: None, expiries: 0, equal_copies: 0 }
    }

    fn log_entry(&mut self) {
        self.replicas[0].now.0 += [0, 300, 4000, 20_000].choose(&mut self.rng).unwrap();
        match self.rng.random_range(0..20) {
            0 | 1 => drop(self.apply(&Command::Tick)),
            2 => drop(self.apply(&Command::PinSnapshot(SnapshotId(1)))),
            3..6 => drop(self.apply(&Command::ReleaseSnapshot(SnapshotId(1)))),
            6 | 7 if self.consumers[0].place.is_some() => {
                match self.apply(&Command::SetFeed { name: "mirror".into(), place: self.consumers[0].place.clone() }) {
                    Applied::Done(_) => self.saved = Some(self.consumers[0].clone()),
                    refusal => assert!(self.saved.is_none(), "a feed could not move on: {refusal:?}"),
                }
            }
            8 => self.consumers[0] = self.saved.clone().unwrap_or_default(),
            9 => self.consumers[1] = Consumer::default(),
            _ => self.write(),
        }
    }

    fn apply(&mut self, command: &Command) -> Applied {
        self.twins.push(self.twins.last().unwrap().clone());
        self.replicas[0].apply(command)
    }

    fn write(&mut self) {
        let (rng, version) = (&mut self.rng, self.twins.len() as i64);
        let ops = (0..rng.random_range(1..9)).map(|_| {
            let op =
                if rng.random_ratio(1, 3) { Op::Delete { if_version: None } } else { Op::Upsert { if_version: None } };
            (op, row(rng.random_range(0..40), version, &"x".repeat(rng.random_range(0..200))))
        });
        let ops: Vec<_> = ops.collect();
        let write = Command::Write(self.replicas[0].request(ops.clone()));
        let Applied::Written { position, results } = self.apply(&write) else { panic!("a write was refused") };
        for ((op, mut row), result) in ops.into_iter().zip(results) {
            // With a sequence, even the delete of a missing row leaves a tombstone.
            if matches!(result, OpResult::Applied(_)) || self.replicas[0].table.sequence.is_some() {
                let deleted = matches!(op, Op::Delete { .. });
                row.iter_mut().skip(2).filter(|_| deleted).for_each(|cell| *cell = Value::Null);
                row.push(version.into());
                self.twins.last_mut().unwrap().0.insert(key_of(&row), (position, (deleted, row)));
            }
        }
    }

    fn disturb(&mut self) {
        let replica = self.replicas.choose_mut(&mut self.rng).unwrap();
        match self.rng.random_range(0..12) {
            0 | 1 => replica.flush(),
            2 | 3 => replica.shard.compact().unwrap(),
            4 => replica.maintain(),
            5 => replica.reopen(replica.files.after_power_loss(&mut self.rng)),
            _ => {}
        }
        self.replicas[0].catch_up(usize::MAX);
    }

    fn consume(&mut self) {
        // The last consumer reads seldom, and so falls behind the history.
        let Some(&number) = [0, 0, 0, 0, 1, 1, 1, 1, 2].get(self.rng.random_range(0..14)) else { return };
        self.replicas[1].log = self.replicas[0].log.clone();
        self.replicas[1].catch_up(usize::MAX);
        let (rng, consumer) = (&mut self.rng, &mut self.consumers[number]);
        let views = self.replicas.each_ref().map(|replica| replica.shard.view());

        // The later rounds of a page read at a position that the shard has left.
        let earliest = consumer.read_at.max(Position(1)).max(views[0].horizon());
        let position = Position(views[0].position().0.saturating_sub(rng.random_range(0..3))).max(earliest);
        let mut read = up_to(*[0, 1, 3, 10, 100].choose(rng).unwrap(), consumer.place.as_ref());
        if rng.random_ratio(1, 4) {
            (read.max_bytes, read.at_least_one) = (rng.random_range(0..600), rng.random());
        }
        let [given, other] = views.each_ref().map(|view| page(&view.at(position).unwrap(), &read));
        assert_eq!(given, other);
        let place = consumer.place.clone().unwrap_or(FeedPlace::empty_at(position));
        let Ok(given) = given.inspect_err(|error| assert_eq!(error.code, Code::SnapshotExpired)) else {
            assert!(place.needs_deletes_after() < views[0].horizon() && (number != 0 || self.saved.is_none()));
            (*consumer, self.expiries) = (Consumer::default(), self.expiries + 1);
            return;
        };

        let (twin, changes) = (&self.twins[position.0 as usize], changes_in(&given));
        let lacked = twin.after(&place);
        assert_eq!((&changes[..], given.more), (&lacked[..changes.len()], changes.len() < lacked.len()));
        let most = read.limit.min(lacked.len());
        let least = if read.max_bytes == usize::MAX { most } else { most.min(read.at_least_one.into()) };
        assert!((least..=most).contains(&changes.len()));
        let texts = changes.iter().map(|(_, row)| if let Value::String(body) = &row[3] { body.len() } else { 0 });
        assert!(texts.sum::<usize>() <= read.max_bytes || read.at_least_one && changes.len() == 1);

        for (deleted, row) in changes {
            match deleted {
                true => consumer.copy.remove(&key_of(&row)),
                false => consumer.copy.insert(key_of(&row), row),
            };
        }
        if let Some(reached) = given.next.snapshot() {
            assert!(given.more || reached == position);
            assert_eq!(consumer.copy, self.twins[reached.0 as usize].rows());
            self.equal_copies += 1;
        }
        assert!(given.more || given.next.snapshot().is_some());
        (consumer.place, consumer.read_at) = (Some(given.next), position);
    }
}

#[test]
fn a_first_copy_may_take_longer_than_the_history_lasts() {
    let mut fixture = Fixture::new(&spec(30), 16);
    fixture.upsert(&Vec::from_iter((0..100).map(|id| row(id, 0, ""))));
    let (mut place, mut ids) = (None, Vec::new());
    for step in 0.. {
        let given = page(&fixture.reader(), &up_to(5, place.as_ref())).unwrap();
        for (deleted, row) in changes_in(&given) {
            if deleted { ids.retain(|id| *id != row[0]) } else { ids.push(row[0].clone()) }
        }
        if !given.more {
            break;
        }
        place = Some(given.next);
        fixture.delete(&[row(step, 0, "")]);
        fixture.now.0 += 20_000;
        fixture.compact();
    }
    assert!(fixture.now.0 > 300_000);
    assert_eq!(ids.len() as u64, fixture.reader().rows());
}

#[test]
fn a_compacted_generation_comes_with_its_order_by_version() {
    let mut fixture = Fixture::new(&spec(600), 64);
    fixture.upsert(&Vec::from_iter((0..1000).map(|id| row(id, 0, "old"))));
    let since = FeedPlace::at(fixture.shard.view().position());
    fixture.flush();
    fixture.upsert(&[row(700, 0, "new"), row(3000, 0, "new")]);
    fixture.compact();
    fixture.reopen(fixture.files.clone());
    assert!(fixture.shard.view().sources.iter().all(|source| source.sides.has(VersionOrder.key())));
    let ids = changes_in(&page(&fixture.reader(), &up_to(9, Some(&since))).unwrap())
        .into_iter()
        .map(|(_, row)| row[0].clone());
    assert_eq!(ids.collect::<Vec<_>>(), [Value::Int(3000), Value::Int(700)]);
}
