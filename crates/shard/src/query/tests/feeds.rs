//! What a named feed keeps, what it costs an idle shard, and how far behind it is said to be.

use std::time::Duration;

use lockstep_model::{Applied, Code, Command, FeedPlace, Position, SnapshotId, codec, limits};

use super::changes::{page, row, spec, up_to};
use crate::query::FeedLag;
use crate::tests::Fixture;

fn here(fixture: &Fixture) -> FeedPlace {
    FeedPlace::at(fixture.shard.view().position())
}

fn set(fixture: &mut Fixture, name: &str, place: Option<&FeedPlace>) -> Result<(), Code> {
    match fixture.apply(&Command::SetFeed { name: name.into(), place: place.cloned() }) {
        Applied::Refused(error) => Err(error.code),
        _ => Ok(()),
    }
}

/// For each change after `place`, whether it is a delete.
fn follow(fixture: &Fixture, place: &FeedPlace) -> Result<Vec<bool>, Code> {
    page(&fixture.reader(), &up_to(100, Some(place))).map(|page| page.deleted).map_err(|error| error.code)
}

fn rows_at(fixture: &Fixture, place: &FeedPlace) -> Option<u64> {
    fixture.shard.view().at(place.snapshot().unwrap()).ok().map(|reader| reader.rows())
}

fn lag(fixture: &Fixture) -> FeedLag {
    fixture.shard.view().feed_lags(fixture.now).next().unwrap().1
}

/// Lets time pass as a leader does, and counts its ticks.
fn idle(fixture: &mut Fixture, seconds: u64) -> usize {
    let mut ticks = 0;
    for _ in 0..seconds {
        fixture.now.0 += 1000;
        if fixture.shard.view().wants_tick(fixture.stamp()) {
            fixture.apply(&Command::Tick);
            ticks += 1;
        }
    }
    ticks
}

#[test]
fn a_feed_takes_over_from_a_snapshot_and_revives_no_other_position() {
    let mut fixture = Fixture::new(&spec(0), 4);
    fixture.upsert(&[row(1, 0, ""), row(2, 0, ""), row(3, 0, "")]);
    fixture.apply(&Command::PinSnapshot(SnapshotId(1)));
    let start = here(&fixture);
    fixture.delete(&[row(1, 0, "")]);
    let between = here(&fixture);
    fixture.delete(&[row(2, 0, "")]);
    fixture.compact();
    set(&mut fixture, "mirror", Some(&start)).unwrap();
    fixture.apply(&Command::ReleaseSnapshot(SnapshotId(1)));
    let later = here(&fixture);
    fixture.delete(&[row(3, 0, "")]);
    fixture.compact();
    fixture.reopen(fixture.files.clone());
    assert_eq!([&start, &between, &later].map(|place| rows_at(&fixture, place)), [Some(3), None, Some(1)]);
    assert_eq!(follow(&fixture, &start), Ok(vec![true; 3]));

    set(&mut fixture, "mirror", Some(&between)).unwrap();
    fixture.compact();
    assert_eq!([&start, &between].map(|place| rows_at(&fixture, place)), [None, None]);
    assert_eq!((follow(&fixture, &start), follow(&fixture, &between)), (Err(Code::SnapshotExpired), Ok(vec![true; 2])));
    assert_eq!(set(&mut fixture, "mirror", Some(&start)), Err(Code::SnapshotExpired));
}

#[test]
fn a_forgotten_feed_adds_no_ticks_and_no_state_and_its_history_goes_with_it() {
    let mut fixture = Fixture::new(&spec(10), 4);
    fixture.upsert(&[row(0, 0, ""), row(1, 0, "")]);
    let start = here(&fixture);
    set(&mut fixture, "mirror", Some(&start)).unwrap();
    fixture.delete(&[row(0, 0, "")]);
    for _ in 0..300 {
        fixture.now.0 += 1000;
        fixture.upsert(&[row(1, 0, "")]);
    }
    let state_bytes = |fixture: &Fixture| codec::encode(&fixture.shard.view().state).len();
    assert!(state_bytes(&fixture) < state_bytes(&Fixture::new(&spec(10), 4)) + 600);
    assert_eq!(idle(&mut fixture, 2000), 2);
    fixture.shard.compact().unwrap();
    assert_eq!((follow(&fixture, &start), fixture.shard.stats().hidden_rows), (Ok(vec![true, false]), 301));

    set(&mut fixture, "mirror", None).unwrap();
    assert_eq!(follow(&fixture, &start), Err(Code::SnapshotExpired));
    fixture.flush();
    fixture.maintain();
    assert_eq!((fixture.shard.view().sources.len(), fixture.shard.stats().hidden_rows), (1, 0));
    assert_eq!(idle(&mut fixture, 2000), 0);
}

#[test]
fn a_place_that_no_write_has_followed_never_expires() {
    let mut fixture = Fixture::new(&spec(0), 4);
    fixture.upsert(&[row(1, 0, "")]);
    let start = here(&fixture);
    idle(&mut fixture, 2000);
    fixture.compact();
    assert_eq!((rows_at(&fixture, &start), follow(&fixture, &start)), (None, Ok(Vec::new())));
    set(&mut fixture, "mirror", Some(&start)).unwrap();
    fixture.delete(&[row(1, 0, "")]);
    fixture.compact();
    assert_eq!(follow(&fixture, &start), Ok(vec![true]));
}

#[test]
fn lag_counts_from_the_first_change_that_a_feed_lacks() {
    let mut fixture = Fixture::new(&spec(10), 4);
    fixture.upsert(&[row(1, 0, "")]);
    let start = here(&fixture);
    set(&mut fixture, "mirror", Some(&start)).unwrap();
    idle(&mut fixture, 5000);
    assert_eq!(lag(&fixture), FeedLag::default());

    let mut places = Vec::new();
    for _ in 0..200 {
        places.push(here(&fixture));
        fixture.upsert(&[row(1, 0, "")]);
        fixture.now.0 += 1000;
    }
    assert_eq!(lag(&fixture).time, Duration::from_secs(200));
    // The first two are older than the timeline.
    for behind in [150, 60, 5] {
        set(&mut fixture, "mirror", Some(&places[200 - behind as usize])).unwrap();
        let FeedLag { entries, time } = lag(&fixture);
        assert!(entries == behind && time.as_secs().abs_diff(behind) <= 3, "{entries} and {time:?} for {behind}");
    }
    let end = here(&fixture);
    set(&mut fixture, "mirror", Some(&end)).unwrap();
    idle(&mut fixture, 5000);
    assert_eq!(lag(&fixture), FeedLag::default());
}

#[test]
fn feeds_are_limited_and_a_new_log_has_none() {
    let mut fixture = Fixture::new(&spec(600), 4);
    fixture.upsert(&[row(1, 0, "")]);
    let start = here(&fixture);
    (0..limits::FEEDS).for_each(|number| set(&mut fixture, &number.to_string(), Some(&start)).unwrap());
    assert_eq!(set(&mut fixture, "another", Some(&start)), Err(Code::InvalidArgument));
    assert_eq!(set(&mut fixture, "0", Some(&start)), Ok(()));

    let mut state = fixture.shard.view().state.clone();
    state.rebase(100, 1);
    assert!(state.retention.feeds.is_empty() && state.check_followable(&start).is_err());
    assert!(state.retention.oldest() > Position(100));
}
