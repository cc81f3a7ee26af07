//! Seeded mutations for each check, and the inputs that once failed. `LOCKSTEP_TEST_SEEDS` multiplies the former.

use std::panic::catch_unwind;

use rand::prelude::*;

use crate::targets::{ARROW, CURSOR, Check, FILTER, QUERY_TEXT, STORED_FILE, TOKEN};

/// Runs `check` on inputs made from its seeds, of which a fair share must get past the first refusal.
fn run(check: &Check, rounds: usize, change: impl Fn(&mut StdRng, &mut Vec<u8>, &[u8])) {
    let rounds = rounds * std::env::var("LOCKSTEP_TEST_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    let (seeds, rng) = ((check.seeds)(), &mut StdRng::seed_from_u64(0));
    assert!(seeds.iter().all(|seed| (check.run)(seed)), "a seed was refused");
    let (mut accepted, mut faults) = (0, Vec::new());
    for _ in 0..rounds {
        let mut input = seeds.choose(rng).unwrap().clone();
        for _ in 0..rng.random_range(1..3) {
            let other = seeds.choose(rng).unwrap();
            change(rng, &mut input, other);
        }
        match catch_unwind(|| (check.run)(&input)) {
            Ok(was_accepted) => accepted += usize::from(was_accepted),
            Err(_) => faults.push(input.escape_ascii().to_string()),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(accepted > rounds / 50, "only {accepted} of {rounds} inputs were accepted");
}

/// Flips a bit, or puts a piece of `other` in the place of a piece of `input`.
fn splice(rng: &mut StdRng, input: &mut Vec<u8>, other: &[u8]) {
    let mut piece = |length: usize| {
        let start = rng.random_range(0..=length);
        start..length.min(start + rng.random_range(0..6))
    };
    let (out, into) = (piece(input.len()), piece(other.len()));
    match input.get_mut(out.start) {
        Some(byte) if rng.random() => *byte ^= 1 << rng.random_range(0..8),
        _ => drop(input.splice(out, other[into].iter().copied())),
    }
}

#[test]
fn a_mutated_filter_is_refused_or_agrees_with_each_row() {
    run(&FILTER, 5000, splice);
}

#[test]
fn mutated_query_text_is_ranked_and_highlighted() {
    run(&QUERY_TEXT, 200, splice);
}

#[test]
fn a_mutated_token_is_refused_or_can_be_given_out_again() {
    run(&TOKEN, 2000, splice);
}

#[test]
fn a_mutated_arrow_stream_is_refused_or_gives_sound_rows() {
    run(&ARROW, 2000, splice);
}

#[test]
fn a_mutated_cursor_harms_no_replica() {
    run(&CURSOR, 1000, splice);
}

#[test]
fn a_mutated_file_with_fitting_checksums_causes_no_panic() {
    run(&STORED_FILE, 100, |rng, input, _| input.extend([rng.random(), rng.random(), 1 << rng.random_range(0..8)]));
}

#[test]
fn a_hide_file_whose_positions_go_back_or_past_the_manifest_is_refused() {
    for input in [&b"\x07\r\x1c@G\xe5\x04"[..], b"\x07>V\x80", b"\x07\nh\x80"] {
        assert!(!(STORED_FILE.run)(input));
    }
}
