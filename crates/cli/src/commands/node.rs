//! The commands that work on a data directory: `serve` and `recover`.

use std::io;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use lockstep_server::ServeOptions;

use crate::output::print;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lockstep serve
  lockstep serve --name n1 --data-dir n1 --peers 127.0.0.1:7401,127.0.0.1:7411,127.0.0.1:7421")]
pub struct ServeArgs {
    #[command(flatten)]
    options: ServeOptions,
    /// Exit when standard input closes, so that a node cannot outlive a parent that was killed
    #[arg(long, hide = true)]
    exit_with_stdin: bool,
}

pub fn serve(args: ServeArgs) -> Result<()> {
    if args.exit_with_stdin {
        std::thread::spawn(|| {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(1)
        });
    }
    Ok(lockstep_server::serve(args.options)?)
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  lockstep recover --data-dir n1\n  lockstep recover --data-dir n1 --also n2 --yes")]
pub struct RecoverArgs {
    /// The surviving node's data directory. The node must be stopped
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Another stopped survivor's data directory, or a copy of it, to take replicas from; repeatable
    #[arg(long, value_name = "DIR")]
    also: Vec<PathBuf>,
    /// Accept the losses that are listed, and act
    #[arg(long)]
    yes: bool,
}

pub fn recover(args: &RecoverArgs) -> Result<()> {
    let recovery = lockstep_server::recover(&args.data_dir, &args.also)?;
    // An unread warning must not end in success, as a closed pipe otherwise does.
    let warned = print(&format!("{}\n", recovery.plan()?.to_string().trim_end())).is_ok();
    ensure!(warned && args.yes, "nothing was changed; to accept this and go on, run the command again with --yes");
    recovery.apply()?;
    print("Recovered. Start this node with `lockstep serve`, then add new nodes with --join.\n")
}
