//! `lockstep serve` with the bug that `LOCKSTEP_PLANTED_BUG` names, to show that the checkers can fail.

use clap::Parser;
use lockstep_server::ServeOptions;

#[derive(Parser)]
enum Command {
    Serve(ServeOptions),
}

fn main() -> anyhow::Result<()> {
    let Command::Serve(options) = Command::parse();
    Ok(lockstep_server::serve(options)?)
}
