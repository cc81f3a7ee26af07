//! Holds the crate to the table of layers in `lib.rs`.

use std::fs;
use std::path::{Path, PathBuf};

/// Each may use only those before it.
const LAYERS: [&str; 12] = [
    "budget",
    "config",
    "env",
    "peers",
    "metadata",
    "replica",
    "routing",
    "coordinator",
    "control",
    "startup",
    "recover",
    "node",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn a_layer_uses_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let rank = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    let mut uses = 0;
    for path in sources(&root).into_iter().filter(|path| !path.ends_with("lib.rs")) {
        let top = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let own = rank(top.trim_end_matches(".rs")).unwrap_or_else(|| panic!("{top} is in no layer"));
        for rest in fs::read_to_string(&path).unwrap().split("crate::").skip(1) {
            // What the crate's root exports, `Node` included, is in no layer, and so may not be used at all.
            let used = rest.split(|letter: char| !letter.is_alphanumeric()).next().unwrap();
            assert!(rank(used).is_some_and(|used| used < own), "{} uses crate::{used}", path.display());
            uses += 1;
        }
    }
    assert!(uses > LAYERS.len());
}
