//! Nodes as child processes on loopback, each with its own data directory, log and wall clock.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use super::proxy::Proxy;
use super::{Action, free_address, panics_in};
use crate::flow::Passage;
use crate::members::eventually;

pub struct Processes {
    binary: PathBuf,
    dir: PathBuf,
    tuning: [&'static str; 4],
    libfaketime: Option<PathBuf>,
    pub proxy: Proxy,
    /// Node `n` is at `n - 1`.
    slots: Mutex<Vec<Slot>>,
    crashes: Mutex<Vec<String>>,
}

struct Slot {
    listen: SocketAddr,
    peer_listen: SocketAddr,
    advertised: SocketAddr,
    bootstrap: [String; 2],
    process: Option<Process>,
    /// It is being removed, so it may exit.
    retired: bool,
    /// It is never started again. Any other node is, since it may hold a majority until its removal ends.
    lost: bool,
}

struct Process {
    child: Child,
    /// The signal that it was sent to end it.
    doomed_by: Option<Signal>,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
        // libfaketime leaves these behind in a process that is killed.
        for name in ["faketime_shm", "sem.faketime_sem"] {
            fs::remove_file(format!("/dev/shm/{name}_{}", self.child.id())).ok();
        }
    }
}

impl Processes {
    /// Starts three founders, or five in one seed of five, and gives their addresses for clients.
    pub fn start(binary: &Path, seed: u64, dir: &Path, fake_clocks: bool) -> Result<(Self, Vec<SocketAddr>)> {
        // Short logs and small memtables bring purges, snapshot installs and flushes into a run of seconds.
        let slack = ["0", "16", "200"][(seed % 3) as usize];
        let memtables = ["256MiB", "2MiB"][(seed / 3 % 2) as usize];
        let processes = Self {
            binary: binary.into(),
            dir: dir.into(),
            tuning: ["--log-slack-entries", slack, "--memtable-bytes", memtables],
            libfaketime: fake_clocks.then(find_libfaketime).transpose()?,
            proxy: Proxy::new(),
            slots: Mutex::default(),
            crashes: Mutex::default(),
        };
        let founders = if seed % 5 == 2 { 5 } else { 3 };
        let mut slots = (1..=founders).map(|node| processes.new_slot(node)).collect::<Result<Vec<_>>>()?;
        let peers = slots.iter().map(|slot| slot.advertised.to_string()).collect::<Vec<_>>().join(",");
        for (node, slot) in (1..).zip(&mut slots) {
            slot.bootstrap = ["--peers".into(), peers.clone()];
            processes.spawn(node, slot)?;
        }
        let addresses = slots.iter().map(|slot| slot.listen).collect();
        *processes.slots.lock() = slots;
        Ok((processes, addresses))
    }

    /// Starts a new node, and gives its number and its address for clients.
    pub fn join(&self, through: usize) -> Result<(usize, SocketAddr)> {
        let mut slots = self.slots.lock();
        let node = slots.len() + 1;
        let bootstrap = ["--join".into(), slots[through - 1].advertised.to_string()];
        let mut slot = Slot { bootstrap, ..self.new_slot(node)? };
        self.spawn(node, &mut slot)?;
        let address = slot.listen;
        slots.push(slot);
        Ok((node, address))
    }

    pub fn retire(&self, node: usize, lost: bool) {
        let slot = &mut self.slots.lock()[node - 1];
        (slot.retired, slot.lost) = (true, lost);
    }

    /// Puts a node's wall clock this far from the machine's, which stays as it is.
    pub fn offset_clock(&self, node: usize, seconds: i64) -> Result<()> {
        let draft = self.file(node, "clock.new");
        fs::write(&draft, format!("{seconds:+}\n"))?;
        Ok(fs::rename(draft, self.file(node, "clock"))?)
    }

    pub async fn act(&self, action: Action, nodes: &[usize]) -> Result<()> {
        match action {
            Action::Start => {
                for &node in nodes {
                    let slot = &mut self.slots.lock()[node - 1];
                    if self.has_ended(node, slot)? && !slot.lost {
                        self.spawn(node, slot)?;
                    }
                }
            }
            Action::Kill => self.end(nodes, Signal::KILL).await?,
            Action::Terminate => self.end(nodes, Signal::TERM).await?,
            Action::Pause => self.signal(nodes, Signal::STOP)?,
            Action::Resume => self.signal(nodes, Signal::CONT)?,
            Action::Isolate => {
                let side = nodes.to_vec();
                self.proxy.impair(Passage::Cut, move |flow| side.contains(&flow.from) != side.contains(&flow.to));
            }
            Action::Reconnect => self.proxy.heal(),
        }
        Ok(())
    }

    pub async fn stop(&self) -> Result<Vec<String>> {
        let nodes: Vec<usize> = (1..=self.slots.lock().len()).collect();
        self.end(&nodes, Signal::KILL).await?;
        let mut crashes = std::mem::take(&mut *self.crashes.lock());
        for node in nodes {
            crashes.extend(panics_in(&self.file(node, "log"))?);
        }
        Ok(crashes)
    }

    fn file(&self, node: usize, extension: &str) -> PathBuf {
        self.dir.join(format!("n{node}.{extension}"))
    }

    fn new_slot(&self, node: usize) -> Result<Slot> {
        let (listen, peer_listen) = (free_address()?, free_address()?);
        let advertised = self.proxy.open(node, peer_listen)?;
        Ok(Slot {
            listen,
            peer_listen,
            advertised,
            bootstrap: Default::default(),
            process: None,
            retired: false,
            lost: false,
        })
    }

    fn spawn(&self, node: usize, slot: &mut Slot) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.file(node, "log"))?;
        let mut command = Command::new(&self.binary);
        command
            .args(["serve", "--name", &format!("n{node}"), "--data-dir"])
            .arg(self.dir.join(format!("data/n{node}")));
        for (flag, address) in
            [("--listen", slot.listen), ("--peer-listen", slot.peer_listen), ("--peer-advertise", slot.advertised)]
        {
            command.args([flag, &address.to_string()]);
        }
        command.args(&slot.bootstrap).args(self.tuning).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        if let Some(library) = &self.libfaketime {
            if !self.file(node, "clock").exists() {
                self.offset_clock(node, 0)?;
            }
            command.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", self.file(node, "clock"));
            command.envs([
                ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
                ("FAKETIME_CACHE_DURATION", "1"),
                ("NO_FAKE_STAT", "1"),
            ]);
        }
        let child = command.spawn().with_context(|| format!("cannot run {}", self.binary.display()))?;
        self.proxy.recognise(node, child.id());
        slot.process = Some(Process { child, doomed_by: None });
        Ok(())
    }

    fn signal(&self, nodes: &[usize], signal: Signal) -> Result<()> {
        for &node in nodes {
            let slot = &mut self.slots.lock()[node - 1];
            self.has_ended(node, slot)?;
            if let Some(process) = &mut slot.process {
                kill_process(Pid::from_child(&process.child), signal)?;
                if [Signal::KILL, Signal::TERM].contains(&signal) {
                    process.doomed_by = Some(signal);
                }
            }
        }
        Ok(())
    }

    async fn end(&self, nodes: &[usize], signal: Signal) -> Result<()> {
        self.signal(nodes, signal)?;
        for &node in nodes {
            tokio::time::sleep(Duration::from_millis(5)).await;
            let ended = || async {
                anyhow::ensure!(self.has_ended(node, &mut self.slots.lock()[node - 1])?, "it is still running");
                Ok(())
            };
            eventually(&format!("n{node} exits"), ended).await?;
        }
        Ok(())
    }

    /// Reaps the node's process if it has exited, and notes an exit that nobody asked for.
    fn has_ended(&self, node: usize, slot: &mut Slot) -> Result<bool> {
        let Some(process) = &mut slot.process else { return Ok(true) };
        let Some(status) = process.child.try_wait()? else { return Ok(false) };
        if !is_expected(status, process.doomed_by, slot.retired) {
            self.crashes.lock().push(format!("n{node} ended with {status}; see n{node}.log"));
        }
        slot.process = None;
        Ok(true)
    }
}

fn is_expected(status: ExitStatus, doomed_by: Option<Signal>, retired: bool) -> bool {
    match std::os::unix::process::ExitStatusExt::signal(&status) {
        Some(signal) => doomed_by.map(Signal::as_raw) == Some(signal),
        None => retired || (status.success() && doomed_by.is_some()),
    }
}

fn find_libfaketime() -> Result<PathBuf> {
    let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let places = [&debian, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
    let library =
        places.iter().map(|place| Path::new(place).join("faketime/libfaketimeMT.so.1")).find(|it| it.exists());
    library.context("clock jumps need libfaketime: install it, or leave clock-jump out of --faults")
}
