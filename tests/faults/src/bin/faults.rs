//! Runs real servers under faults. See `docs/testing.md`.

fn main() -> anyhow::Result<std::process::ExitCode> {
    lockstep_faults::processes::main()
}
