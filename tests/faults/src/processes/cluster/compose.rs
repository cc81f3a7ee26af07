//! Nodes as the containers of a Compose project of the harness's own, which is removed when the run ends.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Action, free_address, panics_in};

const FOUNDERS: [usize; 3] = [1, 2, 3];

pub struct Compose {
    file: PathBuf,
    project: String,
    addresses: Vec<SocketAddr>,
    /// Node `n` is at `n - 1`.
    containers: Vec<String>,
    dir: PathBuf,
}

impl Compose {
    /// Builds the image and starts the containers, and gives their addresses for clients.
    pub async fn start(file: &Path, binary: &Path, dir: &Path) -> Result<(Self, Vec<SocketAddr>)> {
        let file = file.canonicalize().with_context(|| format!("--compose {}", file.display()))?;
        output(Command::new(file.with_file_name("cluster/pack.sh")).arg(binary)).await?;
        let addresses = FOUNDERS.iter().map(|_| free_address()).collect::<Result<Vec<_>>>()?;
        let project = format!("lockstep-faults-{}", std::process::id());
        let mut compose = Self { file, project, addresses: addresses.clone(), containers: Vec::new(), dir: dir.into() };
        output(compose.command().args(["up", "--detach", "--build"])).await?;
        for node in FOUNDERS {
            let container = output(compose.command().args(["ps", "--quiet", &format!("n{node}")])).await?;
            // Otherwise Docker would hide a crash by restarting the node.
            docker(&["update", "--restart=no", &container]).await?;
            compose.containers.push(container);
        }
        Ok((compose, addresses))
    }

    pub async fn act(&self, action: Action, nodes: &[usize]) -> Result<()> {
        let containers: Vec<&str> = nodes.iter().map(|node| self.containers[node - 1].as_str()).collect();
        let network = format!("{}_default", self.project);
        let verb = match action {
            Action::Start => "start",
            Action::Kill => "kill",
            Action::Terminate => "stop",
            Action::Pause => "pause",
            Action::Resume => "unpause",
            Action::Isolate => {
                for container in containers {
                    docker(&["network", "disconnect", &network, container]).await?;
                }
                return Ok(());
            }
            Action::Reconnect => {
                for (node, container) in nodes.iter().zip(containers) {
                    docker(&["network", "connect", "--alias", &format!("n{node}"), &network, container]).await?;
                }
                return Ok(());
            }
        };
        docker(&[&[verb], &containers[..]].concat()).await.map(drop)
    }

    pub async fn stop(&self) -> Result<Vec<String>> {
        let mut crashes = Vec::new();
        for (node, container) in FOUNDERS.into_iter().zip(&self.containers) {
            let state = docker(&["inspect", "--format", "{{.State.Status}}", container]).await?;
            if state != "running" {
                crashes.push(format!("n{node} is {state}; see n{node}.log"));
            }
            let log = self.dir.join(format!("n{node}.log"));
            std::fs::write(&log, output(self.command().args(["logs", "--no-color", &format!("n{node}")])).await?)?;
            crashes.extend(panics_in(&log)?);
        }
        Ok(crashes)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("docker-compose");
        command.arg("--file").arg(&self.file).args(["--project-name", &self.project]);
        command.envs([("LOCKSTEP_IMAGE", self.project.as_str()), ("LOCKSTEP_IMAGE_TARGET", "local")]);
        for (node, address) in FOUNDERS.into_iter().zip(&self.addresses) {
            command.env(format!("LOCKSTEP_PORT_{node}"), address.port().to_string());
        }
        command
    }
}

impl Drop for Compose {
    fn drop(&mut self) {
        let down = self.command().args(["down", "--volumes", "--rmi", "all", "--timeout", "0"]).output();
        if !down.is_ok_and(|down| down.status.success()) {
            eprintln!("cannot remove the Compose project {}", self.project);
        }
    }
}

async fn docker(arguments: &[&str]) -> Result<String> {
    output(Command::new("docker").args(arguments)).await
}

async fn output(command: &mut Command) -> Result<String> {
    let shown = format!("{command:?}");
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.with_context(|| format!("cannot run {shown}"))?;
    let output = tokio::task::spawn_blocking(|| child.wait_with_output()).await??;
    ensure!(output.status.success(), "{shown} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
