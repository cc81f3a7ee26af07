//! A few seeds of the simulation, as its command runs them.

use std::process::Command;

/// One line for each seed, which ends with the hash of its history.
fn simulate(seeds: &str) -> Vec<String> {
    let output = Command::new(env!("CARGO_BIN_EXE_lockstep-simulate")).args(["--verbose", "--seeds", seeds]).output();
    let output = output.unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text.lines().filter(|line| line.starts_with("seed ")).map(String::from).collect()
}

#[test]
fn seeds_pass() {
    assert_eq!(simulate("4-9").len(), 6);
}

#[test]
fn a_seed_has_one_history_whatever_ran_before_it() {
    let together = simulate("1-3");
    assert_eq!(together, ["1", "2", "3"].map(simulate).concat());
    let hashes: std::collections::BTreeSet<_> = together.iter().map(|line| line.rsplit(' ').next()).collect();
    assert_eq!(hashes.len(), 3);
}
