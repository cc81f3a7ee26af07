//! Runs simulated clusters under faults. See `docs/testing.md`.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<std::process::ExitCode> {
    lockstep_faults::simulation::main()
}
