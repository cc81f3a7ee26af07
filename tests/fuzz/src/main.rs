//! libFuzzer's entry. `FUZZ_CHECK` names the check, and `FUZZ_CORPUS` is the directory that gets its seeds.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use lockstep_fuzz::{CHECKS, Check};

static CHECK: LazyLock<&Check> = LazyLock::new(|| {
    let name = env::var("FUZZ_CHECK").unwrap_or_default();
    let named = CHECKS.iter().find(|check| check.name == name);
    named.unwrap_or_else(|| panic!("the check must be one of {:?}", CHECKS.map(|check| check.name)))
});

fn begin() {
    // libFuzzer's hook aborts at every panic, even one of Arrow's that the decoder turns into an error.
    drop(std::panic::take_hook());
    let Some(corpus) = env::var_os("FUZZ_CORPUS") else { return };
    for (number, seed) in (CHECK.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).expect("the corpus takes files");
    }
}

libfuzzer_sys::fuzz_target!(init: begin(), |input: &[u8]| {
    (CHECK.run)(input);
});
