//! The program in `bench/peers/lucene`, as a child that works only when it is its turn and times itself.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::engine::{BUCKETS, Kind, Timed};

pub struct Lucene {
    process: Child,
    replies: BufReader<ChildStdout>,
    _directory: TempDir,
}

/// How it gets an exact count along with the hits.
#[derive(Clone, Copy, Debug)]
pub enum Counting {
    None,
    /// A pruned search, and then `IndexSearcher.count`.
    Apart,
    /// One search that scores every match.
    Together,
}

impl Lucene {
    /// Starts `command`, and has it index `texts` into one segment.
    pub fn open(command: &[String], texts: &[String]) -> Result<Self> {
        let ((program, arguments), directory) = (command.split_first().context("no command")?, TempDir::new()?);
        let mut process = Command::new(program);
        process.args(arguments).arg(directory.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = process.spawn().with_context(|| format!("cannot run {program}"))?;
        let replies = BufReader::new(process.stdout.take().context("no pipe")?);
        let mut lucene = Self { process, replies, _directory: directory };
        lucene.call(&BUCKETS.to_string(), texts)?;
        Ok(lucene)
    }

    pub fn ask(&mut self, queries: &[String], kind: Kind, counting: Counting) -> Result<Timed> {
        self.call(&format!("{:?} {} {counting:?} {}", kind.operator, kind.k, kind.is_filtered), queries)
    }

    fn call(&mut self, request: &str, lines: &[String]) -> Result<Timed> {
        let mut pipe = BufWriter::new(self.process.stdin.as_ref().context("no pipe")?);
        writeln!(pipe, "{} {request}", lines.len())?;
        lines.iter().try_for_each(|line| writeln!(pipe, "{line}"))?;
        pipe.flush()?;
        let mut reply = String::new();
        self.replies.read_line(&mut reply)?;
        serde_json::from_str(&reply).context("Lucene failed")
    }
}

impl Drop for Lucene {
    /// Waiting closes its input, on which it exits.
    fn drop(&mut self) {
        self.process.wait().ok();
    }
}
