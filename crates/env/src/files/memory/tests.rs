use std::collections::BTreeSet;

use super::*;
use crate::files::RealFiles;

/// The lists of files that a power loss may leave.
fn survivors(files: &MemoryFiles) -> Vec<String> {
    let survivor = |seed| {
        let paths = files.after_power_loss(&mut StdRng::seed_from_u64(seed)).contents().into_keys();
        paths.map(|path| path.display().to_string()).collect::<Vec<_>>().join(" ")
    };
    (0..200).map(survivor).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn a_directory_is_renamed_and_removed_for_good_only_once_its_parent_is_synced() {
    let (files, path) = (MemoryFiles::default(), Path::new);
    files.put(path("/old/a"), b"a");
    files.put(path("/old/b"), b"b");
    files.rename(path("/old"), path("/new")).unwrap();
    assert_eq!(survivors(&files), ["", "/new/a /new/b", "/new/a /new/b /old/a /old/b", "/old/a /old/b"]);
    files.sync_dir(path("/")).unwrap();
    assert_eq!(survivors(&files), ["/new/a /new/b"]);
    files.remove_dir(path("/new")).unwrap();
    assert_eq!(survivors(&files), ["", "/new/a", "/new/a /new/b", "/new/b"]);
    files.sync_dir(path("/")).unwrap();
    assert_eq!(survivors(&files), [""]);
}

#[test]
fn only_unsynced_bytes_are_cut_or_zeroed() {
    let (files, path) = (MemoryFiles::default(), Path::new("/file"));
    let mut file = files.create(path).unwrap();
    file.write_all(b"a").and_then(|()| file.sync()).and_then(|()| file.write_all(b"b")).unwrap();
    files.sync_dir(Path::new("/")).unwrap();
    let survivor = |seed| files.after_power_loss(&mut StdRng::seed_from_u64(seed)).read(path).unwrap();
    assert_eq!(Vec::from_iter((0..100).map(survivor).collect::<BTreeSet<_>>()), [&b"a"[..], b"a\0", b"ab"]);
    assert_eq!(files.map(path).unwrap().as_ptr().addr() % MAP_ALIGNMENT, 0);
}

#[test]
fn random_operations_end_as_they_do_on_a_real_disk() {
    let (root, memory, mut rng) = (tempfile::tempdir().unwrap(), MemoryFiles::default(), StdRng::seed_from_u64(1));
    memory.create_dir(root.path()).unwrap();
    for step in 0..2000 {
        let names = ["a", "b", "a/a", "a/b", "b/a"];
        let [path, other] = [(); 2].map(|()| root.path().join(names.choose(&mut rng).unwrap()));
        let choice = rng.random_range(0..8);
        let run = |files: &dyn FileSystem| match choice {
            0 => files.create_dir(&path).map(|()| Vec::new()),
            1 => files.create(&path)?.write_all(step.to_string().as_bytes()).map(|()| Vec::new()),
            2 => files.rename(&path, &other).map(|()| Vec::new()),
            3 => files.remove(&path).map(|()| Vec::new()),
            4 => files.remove_dir(&path).map(|()| Vec::new()),
            5 => files.list(&path).map(|names| BTreeSet::from_iter(names).into_iter().collect::<String>().into()),
            6 => files.lock_dir(root.path()).and_then(|_held| files.lock_dir(root.path())).map(|_| Vec::new()),
            _ => files.read(&path),
        };
        assert_eq!(run(&memory).ok(), run(&RealFiles).ok(), "step {step}: {choice} on {path:?} and {other:?}");
    }
}
