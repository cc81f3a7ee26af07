//! Small writes that share an entry do what they would as entries of their own, with their rows in Arrow.

use lockstep_model::{
    Applied, ColumnSpec, ColumnType, Command, FeatureLevel, Op, Position, RequestId, ShardWrite, TableChange,
    TableSpec, Value,
};
use rand::prelude::*;

use super::Fixture;
use super::reads::{digest, fetch, vector};

const KEYS: i64 = 12;

fn every_type(sequence: bool) -> TableSpec {
    use ColumnType::*;
    let (wide, half) = (Vector { dimensions: 2 }, HalfVector { dimensions: 2 });
    let types = [Int64, Int64, Bool, Float64, String, Json, Binary, Timestamp, StringList, wide, half];
    let names = ["id", "seq", "a", "b", "c", "d", "e", "f", "g", "h", "i"];
    let spec = Fixture::spec(&Vec::from_iter(names.into_iter().zip(types)));
    TableSpec { sequence: sequence.then(|| "seq".into()), ..spec }
}

fn cell(rng: &mut StdRng, ty: ColumnType) -> Value {
    let number = rng.random_range(-3..4_i64);
    let text = "é".repeat(number.unsigned_abs() as usize);
    match ty {
        _ if rng.random_ratio(1, 4) => Value::Null,
        ColumnType::Bool => Value::Bool(number > 0),
        ColumnType::Int64 => Value::Int(number),
        ColumnType::Float64 => Value::Float(number as f64 / 3.0),
        ColumnType::Timestamp => Value::Timestamp(number),
        ColumnType::String => text.into(),
        ColumnType::Json => Value::Json(format!("[{number}]")),
        ColumnType::Binary => Value::Binary(text.into_bytes()),
        ColumnType::StringList => Value::List(vec![text.into(); rng.random_range(0..3)]),
        ColumnType::Vector { .. } | ColumnType::HalfVector { .. } => vector(&[number as f32, 0.1]),
    }
}

fn request(rng: &mut StdRng, fixture: &Fixture) -> ShardWrite {
    let (latest, columns) = (fixture.shard.view().position().0, &fixture.table.columns);
    let ops = (0..rng.random_range(1..4)).map(|_| {
        let mut row = vec![Value::Int(rng.random_range(0..KEYS)), Value::Int(latest as i64 + rng.random_range(0..9))];
        row.extend(columns[2..rng.random_range(2..=columns.len())].iter().map(|column| cell(rng, column.ty)));
        let if_version =
            rng.random_ratio(1, 4).then(|| Position(rng.random_range(0..=latest) * rng.random_range(0..2)));
        let op = match rng.random_range(0..6) {
            0 => Op::Delete { if_version },
            1 => Op::Patch { columns: vec!["c".into(), "h".into()], create: rng.random(), if_version },
            2 => Op::Update { set: [("b".into(), "b + 1".into())].into(), if_version, sequence: None },
            _ => Op::Upsert { if_version },
        };
        (op, row)
    });
    let write = fixture.request(ops.collect());
    ShardWrite { id: RequestId(rng.random()), all_or_nothing: rng.random_ratio(1, 4), ..write }
}

#[test]
fn a_shared_entry_equals_an_entry_for_each_write() {
    for seed in 0..6 {
        let (rng, spec) = (&mut StdRng::seed_from_u64(seed), every_type(seed % 2 == 0));
        let [mut apart, mut shared] = [(); 2].map(|()| Fixture::new(&spec, 5));
        // Each with its own entry, so that it can come again, even under a later schema.
        let mut sent = Vec::<(ShardWrite, Vec<u8>)>::new();
        for round in 0..40 {
            let first_new = sent.len();
            for _ in 0..rng.random_range(1..8) {
                let write = request(rng, &apart);
                sent.push((write.clone(), Command::encode_write(&apart.table, write).unwrap()));
                sent.extend(sent.choose(rng).filter(|_| rng.random_ratio(1, 5)).cloned());
            }
            if round % 13 == 12 {
                let column = ColumnSpec { name: format!("x{round}"), ty: ColumnType::String };
                [&mut apart, &mut shared].into_iter().for_each(|it| it.alter(&TableChange::AddColumn(column.clone())));
                let write = request(rng, &apart);
                sent.push((write.clone(), Command::encode_write(&apart.table, write).unwrap()));
            }
            if round == 38 {
                [&mut apart, &mut shared].into_iter().for_each(|it| drop(it.apply(&Command::Split)));
            }
            let batch = &sent[first_new..];
            assert!(batch.iter().all(|(_, entry)| Command::is_small(entry)));
            let outcomes = batch.iter().map(|(write, _)| apart.apply(&Command::Write(write.clone()))).collect();
            shared.log.push(Some(Command::join_small(batch.iter().map(|(_, entry)| &entry[..])).into()));
            let last = shared.catch_up(usize::MAX).pop().flatten();
            assert_eq!(last, Some(Applied::Each(outcomes)), "seed {seed}, round {round}");
            match rng.random_range(0..6) {
                0 => shared.flush(),
                1 => {
                    shared.reopen(shared.files.clone());
                    shared.catch_up(usize::MAX);
                }
                _ => {}
            }
            let views = [&apart, &shared].map(|it| it.shard.view());
            assert_eq!(views[0].position(), views[1].position());
            for position in [views[0].position(), Position(rng.random_range(1..=views[0].position().0))] {
                let [obvious, fast] = views.each_ref().map(|view| view.at(position).unwrap());
                assert_eq!((fetch(&fast, 0..KEYS), digest(&fast)), (fetch(&obvious, 0..KEYS), digest(&obvious)));
            }
        }
        assert!(shared.shard.view().index() < 50 && apart.shard.view().index() > 100);
    }
}

#[test]
fn only_a_few_short_rows_at_the_second_level_take_the_compact_form() {
    let mut fixture = Fixture::new(&Fixture::spec(&[("id", ColumnType::Int64), ("body", ColumnType::String)]), 5);
    let is_small = |fixture: &Fixture, op: Op, rows: usize, bytes: usize| {
        let write = fixture.request(vec![(op, vec![Value::Int(1), "x".repeat(bytes).into()]); rows]);
        Command::is_small(&Command::encode_write(&fixture.table, write).unwrap())
    };
    let upsert = || Op::Upsert { if_version: None };
    assert!(is_small(&fixture, upsert(), 16, 1000));
    assert!(!is_small(&fixture, upsert(), 17, 1) && !is_small(&fixture, upsert(), 2, 20_000));
    assert!(!is_small(&fixture, Op::DeleteWhere { filter: "true".into(), sequence: None }, 1, 1));
    fixture.table.level = FeatureLevel::FIRST;
    assert!(!is_small(&fixture, upsert(), 1, 1));
}
