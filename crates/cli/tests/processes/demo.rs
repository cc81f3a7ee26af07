//! `lockstep demo`, as the README runs it.

use std::process::{Command, Output};

/// Runs the demo, and checks that it left no files and removed no others.
fn demo(arguments: &[&str]) -> Output {
    let scratch = tempfile::tempdir().unwrap();
    let theirs = scratch.path().join("lockstep-demo-notes");
    std::fs::write(&theirs, "kept").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_lockstep"));
    let output = command.arg("demo").args(arguments).env("TMPDIR", scratch.path()).output().unwrap();
    assert_eq!(scratch.path().read_dir().unwrap().count(), 1);
    assert!(theirs.exists());
    output
}

#[test]
fn replicas_with_different_files_agree() {
    let output = demo(&[]);
    let shown = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{shown}{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(shown.matches("with the same bits").count(), 3, "{shown}");
    let cells = |label| shown.lines().find_map(|line| line.strip_prefix(label)).unwrap().split_whitespace();
    let layouts: Vec<_> = cells("generations").zip(cells("hidden rows")).collect();
    assert!(layouts[0] != layouts[1] && layouts[1] != layouts[2] && layouts[0] != layouts[2], "{shown}");
    assert!(!shown.contains("no match"), "{shown}");
}

#[test]
fn a_file_that_cannot_be_read_is_a_failure() {
    let output = demo(&["absent.csv"]);
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("absent.csv"));
}
