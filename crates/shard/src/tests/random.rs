//! Two replicas take one random log, each with its own batches, flushes, compactions, crashes and installs.
//! At every readable position both must answer as a plain map does, bit for bit.

use std::collections::BTreeMap;
use std::path::Path;

use lockstep_model::{
    Applied, Code, ColumnSpec, ColumnType, Command, IndexKindSpec, IndexSpec, Metric, Op, Position, SnapshotId,
    TableChange, TableSpec, Value,
};
use rand::prelude::*;

use super::Fixture;
use super::fixture::{INCOMING, catch_up};
use super::model::{FILTERS, FORMULAS, Model, SEQUENCE, VECTOR, bm25};
use super::reads::{changed, digest, fetch, ids, near, search, text, vector};
use crate::{ReadError, Reader, Settings};

const KEYS: i64 = 40;
const WORDS: [&str; 6] = ["raft", "log", "row", "key", "vote", "page"];

/// `id`, `seq`, `n`, `body` and `emb`, with a text and a vector index.
pub fn searchable_spec() -> TableSpec {
    use ColumnType::{Int64, String, Vector};
    let columns = [("id", Int64), ("seq", Int64), ("n", Int64), ("body", String), ("emb", Vector { dimensions: 2 })];
    let text = index("body", IndexKindSpec::Text { analyzer: None });
    let vector = index("emb", IndexKindSpec::Vector { metric: Some(Metric::L2) });
    TableSpec { indexes: vec![text, vector], ..Fixture::spec(&columns) }
}

pub fn index(column: &str, kind: IndexKindSpec) -> IndexSpec {
    IndexSpec { name: column.into(), column: column.into(), path: None, kind }
}

struct World {
    rng: StdRng,
    /// The first writes the log and applies each entry by itself. The second follows in batches.
    replicas: [Fixture; 2],
    /// By position.
    models: Vec<Model>,
    outcomes: Vec<Option<Applied>>,
    /// By position, the stamp of the entry that followed it.
    superseded_at: Vec<u64>,
    pins: BTreeMap<SnapshotId, Position>,
    /// Each write with its time and first outcome.
    requests: Vec<(Command, u64, Applied)>,
}

#[test]
fn two_replicas_answer_as_a_plain_map_does() {
    let seeds = std::env::var("LOCKSTEP_TEST_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..150 {
            world.log_entry();
            world.disturb();
            if world.rng.random_ratio(1, 6) {
                world.check();
            }
        }
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let sequence = (seed % 2 == 1).then(|| "seq".into());
        let history_seconds = Some([0, 30, 600][seed as usize % 3]);
        let mut spec = TableSpec { sequence, history_seconds, expires: Some("until".into()), ..searchable_spec() };
        spec.columns.push(ColumnSpec { name: "until".into(), ty: ColumnType::Timestamp });
        let replicas = [(); 2].map(|()| {
            let (block_rows, generation_bytes) = (rng.random_range(1..20), 1 << rng.random_range(13..20));
            Fixture::with_settings(
                &spec,
                Settings { block_rows, generation_bytes, flush_bytes: 30_000, ..Settings::default() },
            )
        });
        let (models, outcomes) = (vec![Model::default(); 2], vec![Some(Applied::Done(Position(1)))]);
        Self { rng, replicas, models, outcomes, superseded_at: vec![0], pins: BTreeMap::new(), requests: Vec::new() }
    }

    fn log_entry(&mut self) {
        self.replicas[0].now.0 += [0, 300, 4000, 40_000].choose(&mut self.rng).unwrap();
        let (at, now) = (Position(self.models.len() as u64), self.replicas[0].now.0);
        let mut model = self.models.last().unwrap().clone();
        let snapshot = SnapshotId(self.rng.random_range(0..3));
        let remembered =
            self.requests.iter().filter(|(_, time, _)| time + 600_000 >= now).choose(&mut self.rng).cloned();
        let (command, expected) = match (self.rng.random_range(0..22), remembered) {
            (0, _) => (None, None),
            (1, _) => (Some(Command::Tick), Some(Applied::Done(at))),
            (2, _) => {
                let first = *self.pins.entry(snapshot).or_insert(at);
                (Some(Command::PinSnapshot(snapshot)), Some(Applied::Done(first)))
            }
            (3, _) => {
                self.pins.remove(&snapshot);
                (Some(Command::ReleaseSnapshot(snapshot)), Some(Applied::Done(at)))
            }
            (4, _) => (Some(self.schema_change()), Some(Applied::Done(at))),
            (5 | 6, Some((command, _, first))) => (Some(command), Some(first)),
            (7 | 8, _) => {
                let (table, before, most) =
                    (&self.replicas[0].table, self.rng.random_range(0..12), self.rng.random_range(1..6));
                model.expire(table, at, before, most as usize);
                (Some(Command::Expire { before, schema: table.version, most }), Some(Applied::Done(at)))
            }
            _ => {
                let ops: Vec<_> = (0..self.rng.random_range(1..9)).map(|_| self.op(&model)).collect();
                let mut write = self.replicas[0].request(ops.clone());
                write.all_or_nothing = self.rng.random_ratio(1, 5);
                let results = model.write(&self.replicas[0].table, at, &ops, write.all_or_nothing);
                let outcome =
                    results.map_or_else(Applied::Refused, |results| Applied::Written { position: at, results });
                let command = Command::Write(write);
                self.requests.push((command.clone(), now, outcome.clone()));
                (Some(command), Some(outcome))
            }
        };
        match &command {
            Some(command) => self.replicas[0].append(command),
            None => self.replicas[0].log.push(None),
        }
        self.models.push(model);
        self.outcomes.push(expected);
        self.superseded_at.push(now);
        self.follow(0, usize::MAX);
    }

    fn schema_change(&mut self) -> Command {
        use ColumnType::{Binary, Bool, Float64, StringList};
        let table = &mut self.replicas[0].table;
        let change = match self.rng.random() {
            true if table.column("extra").is_ok() => TableChange::DropColumn("extra".into()),
            true => {
                let ty = *[Binary, Bool, Float64, StringList].choose(&mut self.rng).unwrap();
                TableChange::AddColumn(ColumnSpec { name: "extra".into(), ty })
            }
            false if table.indexes.iter().any(|index| index.name == "n") => TableChange::DropIndex("n".into()),
            false => TableChange::AddIndex(index("n", IndexKindSpec::Value { value_type: None })),
        };
        *table = table.changed(&change, 1).unwrap();
        Command::SetSchema(Box::new(table.clone()))
    }

    fn op(&mut self, model: &Model) -> (Op, Vec<Value>) {
        let (rng, table) = (&mut self.rng, &self.replicas[0].table);
        let (id, sequence) = (rng.random_range(0..KEYS), self.models.len() as i64 / 8 + rng.random_range(0..8));
        let width = if rng.random_ratio(1, 5) { rng.random_range(2..5) } else { table.columns.len() };
        let mut row = vec![Value::Int(id), Value::Int(sequence)];
        row.extend(table.columns[2..width].iter().map(|column| cell(rng, column.ty)));
        let versions = [Position::ABSENT, model.0.get(&id).map_or(Position(1), |entry| entry.version)];
        let if_version = rng.random_ratio(1, 5).then(|| *versions.choose(rng).unwrap());
        let op = match rng.random_range(0..25) {
            0 => Op::DeleteWhere {
                filter: FILTERS.choose(rng).unwrap().0.into(),
                sequence: table.sequence.map(|_| sequence),
            },
            1..4 => Op::Delete { if_version },
            4..9 => {
                if if_version.is_some() && rng.random() {
                    row[SEQUENCE] = Value::Null;
                }
                let columns = table.columns[2..width].iter().filter(|_| rng.random()).map(|column| column.name.clone());
                Op::Patch { columns: columns.collect(), create: rng.random(), if_version }
            }
            9..12 => {
                if if_version.is_some() && rng.random() {
                    row[SEQUENCE] = Value::Null;
                }
                let sequence = table.sequence.filter(|_| !row[SEQUENCE].is_null()).map(|_| sequence);
                Op::Update { set: set(rng), if_version, sequence }
            }
            12 | 13 => Op::UpdateWhere {
                filter: FILTERS.choose(rng).unwrap().0.into(),
                set: set(rng),
                sequence: table.sequence.map(|_| sequence),
            },
            _ => Op::Upsert { if_version },
        };
        (op, row)
    }

    /// Applies up to `most` entries as one batch. A replay must give each its first outcome.
    fn follow(&self, replica: usize, most: usize) {
        let shard = &self.replicas[replica].shard;
        let first = shard.view().index() as usize;
        let outcomes = catch_up(shard, &self.replicas[0].log, most);
        assert_eq!(outcomes, self.outcomes[first..first + outcomes.len()], "replica {replica} after {first}");
    }

    fn disturb(&mut self) {
        let number = self.rng.random_range(0..2);
        let replica = &self.replicas[number];
        let choice = self.rng.random_range(0..20);
        if number == 1 && choice < 5 {
            // The rest of the log then applies in the middle of the flush or compaction.
            if self.rng.random() {
                replica.flush();
            }
            let (shard, log) = (replica.shard.clone(), self.replicas[0].log.clone());
            replica.files.on_create(move || drop(catch_up(&shard, &log, usize::MAX)));
        }
        match choice {
            0..3 => replica.flush(),
            3..5 => replica.shard.compact().unwrap(),
            5..8 => replica.maintain(),
            8 => {
                let files = replica.files.after_power_loss(&mut self.rng);
                self.replicas[number].reopen(files);
            }
            9 if number == 1 => {
                self.replicas[0].send_checkpoint(&replica.files, INCOMING);
                replica.shard.install(Path::new(INCOMING)).unwrap();
            }
            10..14 => self.follow(1, choice - 8),
            _ => {}
        }
        self.replicas[1].files.on_create(|| {});
        self.follow(0, usize::MAX);
    }

    fn check(&mut self) {
        self.follow(1, usize::MAX);
        let views = self.replicas.each_ref().map(|replica| replica.shard.view());
        let (horizon, latest) = (views[0].horizon(), views[0].position());
        assert_eq!(horizon, views[1].horizon());
        let next_expiry = self.models.last().unwrap().expiries(&self.replicas[0].table).first().map(|first| first.0);
        assert_eq!(views.each_ref().map(|view| view.next_expiry().unwrap()), [next_expiry; 2]);
        let kept_for = self.replicas[0].table.history_seconds * 1000;
        assert!(self.superseded_at[..horizon.0 as usize].iter().all(|time| time + kept_for <= self.replicas[0].now.0));

        let mut readable: Vec<_> = self.pins.values().copied().collect();
        readable.extend([horizon, latest, Position(self.rng.random_range(horizon.0..=latest.0))]);
        let unpinned = (0..horizon.0).map(Position).filter(|position| !readable.contains(position));
        if let Some(expired) = unpinned.choose(&mut self.rng) {
            assert!(
                matches!(views[1].at(expired), Err(ReadError::Refused(error)) if error.code == Code::SnapshotExpired)
            );
        }
        for position in [latest, *readable.choose(&mut self.rng).unwrap()] {
            let readers = views.each_ref().map(|view| view.at(position).unwrap());
            assert_eq!(digest(&readers[0]), digest(&readers[1]));
            let since = *readable.choose(&mut self.rng).unwrap();
            self.compare(&readers, since);
        }
    }

    fn compare(&mut self, readers: &[Reader], since: Position) {
        let (rng, table) = (&mut self.rng, &self.replicas[0].table);
        let model = &self.models[readers[0].position().0 as usize];
        let filter = rng.random_ratio(2, 3).then(|| FILTERS.choose(rng).unwrap().0);
        let (rows, matches) = (model.rows(table, None), model.rows(table, filter));
        let values: Vec<_> = rows.iter().map(|(_, row)| row.clone()).collect();
        let is_changed = |id| model.0.get(&id).is_some_and(|entry| entry.version > since);

        // The formula fixes a score but for rounding; a table that only ever had these rows fixes its bits.
        let query = words(rng);
        let mut fresh = Fixture::new(&searchable_spec(), 4096);
        fresh.upsert(&values.iter().map(|row| row[..=VECTOR].to_vec()).collect::<Vec<_>>());
        let mut ranked = search(&fresh.reader(), text(&query), filter, 100);
        let mut scores = bm25(&rows, &query);
        scores.retain(|id, _| matches.iter().any(|row| row.0 == *id));
        assert_eq!(ranked.len(), scores.len());
        assert!(ranked.iter().all(|(id, score)| (score.unwrap() / scores[id] - 1.0).abs() < 1e-5));
        ranked.truncate(7);

        let point = [rng.random_range(0.0..4.0), 1.0];
        let distances = matches.iter().filter_map(|(id, row)| {
            let Value::List(floats) = &row[VECTOR] else { return None };
            let floats: Vec<_> = floats.iter().map(|x| if let Value::Float(x) = x { *x as f32 } else { 0.0 }).collect();
            Some((*id, Some(f64::from(lockstep_vector::distance(Metric::L2, &point, &floats)))))
        });
        let mut nearest: Vec<_> = distances.collect();
        nearest.sort_by(|a, b| a.1.partial_cmp(&b.1).unwrap());
        nearest.truncate(5);

        for reader in readers {
            assert_eq!(fetch(reader, 0..KEYS), values);
            assert_eq!(reader.rows(), rows.len() as u64);
            assert_eq!(ids(reader, filter), matches.iter().map(|row| row.0).collect::<Vec<_>>());
            assert_eq!(changed(reader, 0..KEYS, since), (0..KEYS).map(is_changed).collect::<Vec<_>>());
            assert_eq!(search(reader, text(&query), filter, 7), ranked);
            assert_eq!(search(reader, near(reader, &point, None), filter, 5), nearest);
        }
    }
}

fn set(rng: &mut StdRng) -> BTreeMap<String, String> {
    let formulas = (0..rng.random_range(1..4)).map(|_| FORMULAS.choose(rng).unwrap());
    formulas.map(|&(column, sql, _)| (column.into(), sql.into())).collect()
}

fn words(rng: &mut StdRng) -> String {
    (0..rng.random_range(1..5)).map(|_| *WORDS.choose(rng).unwrap()).collect::<Vec<_>>().join(" ")
}

fn cell(rng: &mut StdRng, ty: ColumnType) -> Value {
    match ty {
        _ if rng.random_ratio(1, 6) => Value::Null,
        ColumnType::Int64 => Value::Int(rng.random_range(0..10)),
        ColumnType::Timestamp => Value::Timestamp(rng.random_range(0..16)),
        ColumnType::Bool => Value::Bool(rng.random()),
        ColumnType::Float64 => Value::Float(rng.random()),
        ColumnType::Binary => Value::Binary(words(rng).into_bytes()),
        ColumnType::StringList => Value::List((0..rng.random_range(0..3)).map(|_| words(rng).into()).collect()),
        ColumnType::Vector { .. } => vector(&[rng.random_range(0..4) as f32, rng.random_range(0..4) as f32]),
        _ => words(rng).into(),
    }
}
