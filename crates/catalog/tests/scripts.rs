//! Runs the golden scripts in `scripts/`: commands, and after each `---` the output that they must give.
//!
//! `UPDATE_GOLDENFILES=1 cargo test -p lockstep-catalog` rewrites the outputs. Read the diff before you commit it.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;

use lockstep_catalog::{
    Assignment, Catalog, Change, Goal, GroupState, Member, Membership, MembershipStep, NewTable, Phase, Placement,
    Planner, Proposal, TableRecord, VoterCandidate, throttle,
};
use lockstep_model::{
    ColumnSpec, ColumnType, FeatureLevel, GroupId, NodeId, ReplicaId, SchemaVersion, ShardId, Table, TableChange,
    TableId, TableSpec,
};

type Result<T = String> = std::result::Result<T, Box<dyn Error>>;

/// Node 3 is named `n3`. A replica is shown as `n3`, or as `n3.2` if its incarnation is 2.
#[derive(goldenscript::Command)]
enum Command {
    Found {
        nodes: Vec<u64>,
        #[arg(key)]
        level: Option<u32>,
    },
    Admit {
        node: u64,
        #[arg(key)]
        name: Option<String>,
        #[arg(key)]
        zone: Option<String>,
        #[arg(key, optional)]
        replace: bool,
    },
    Drain(u64),
    Dismiss(u64),
    /// Raises the level to 2, having seen these nodes run a build that has it.
    Raise(Vec<u64>),
    Create {
        table: String,
        #[arg(key)]
        shards: Option<u32>,
        #[arg(key)]
        replicas: Option<u32>,
        #[arg(key)]
        restored_by: Option<u64>,
    },
    FinishRestore(String),
    AbortRestore(String),
    SetReplicas(String, u32),
    /// Begins to split a shard in two.
    Split(String, u32),
    FinishSplit(String, u32),
    /// Records the MiB of each of a table's shards.
    Sizes(String, Vec<u64>),
    Rename(String, String),
    Drop(String),
    Forget(String),
    Alias(String, String),
    Unalias(String),
    /// Reports that no node can reach a table by the aliases that had left it by this version.
    ForgetAliases(String, u64),
    /// The tables that a name has left, and might still lead to.
    LeftBy(String),
    Resolve(String),
    /// Applies the last proposal again, under the same id.
    Retry,
    /// From now on exactly these nodes are down.
    Down(#[arg(optional)] Vec<u64>),
    /// Sets the goals that the planner and the throttle give.
    Rebalance,
    /// Sets the goal of a table's first shard.
    Goal {
        table: String,
        nodes: Vec<u64>,
        #[arg(key)]
        epoch: Option<u64>,
    },
    /// The leader of a table's first shard takes what steps it can. Only afterwards do the learners that are up catch up.
    Step(String),
    /// Reports that the move of a table's first shard has reached the goal of this epoch.
    Finish(String, u64),
    /// Rebalances and takes steps until nothing is left that can be done.
    Settle,
    /// Asks whether a node with a damaged log may be rebuilt.
    Rebuild(u64),
    /// Chooses the catalog's voters, given those that there are.
    Voters(Vec<u64>),
    Warnings,
    Members,
    Show(String),
}

#[derive(Default)]
struct Cluster {
    catalog: Catalog,
    last: Option<Proposal>,
    down: BTreeSet<NodeId>,
    groups: BTreeMap<GroupId, GroupState>,
}

impl goldenscript::Runner for Cluster {
    type Command = Command;

    fn run(&mut self, command: &Command, _: &goldenscript::Context) -> Result {
        Ok(self.execute(command).unwrap_or_else(|error| format!("refused: {error}")))
    }
}

impl Cluster {
    fn execute(&mut self, command: &Command) -> Result {
        let change = match command {
            Command::Found { nodes, level } => {
                let members = nodes.iter().map(|&node| (NodeId(node), member(node))).collect();
                *self = Self::default();
                self.catalog = Catalog::founded_by(members, level.map_or(FeatureLevel::NEWEST, FeatureLevel));
                return Ok(String::new());
            }
            Command::Admit { node, name, zone, replace } => {
                let usual = member(*node);
                let member = Member { name: name.clone().unwrap_or(usual.name), zone: zone.clone(), ..usual };
                Change::Admit { node: NodeId(*node), member, replace: *replace }
            }
            Command::Drain(node) => Change::Drain(NodeId(*node)),
            Command::Dismiss(node) => Change::Dismiss(NodeId(*node)),
            Command::Raise(nodes) => Change::RaiseLevel { level: FeatureLevel::SECOND, members: ids(nodes) },
            &Command::Create { ref table, shards, replicas, restored_by } => {
                let columns = vec![ColumnSpec { name: "id".into(), ty: ColumnType::Int64 }];
                let (key, shards) = (vec!["id".into()], shards.or(Some(1)));
                let spec = TableSpec { columns, key, shards, replicas, ..TableSpec::default() };
                let table = Table::create(TableId(0), table, &spec, self.catalog.staying().count() as u32)?;
                let assignments = self.planner().place(&table).ok_or("no node stays")?;
                let restored_by = restored_by.map(NodeId);
                Change::CreateTable(Box::new(NewTable { table, token_salt: 0, era: 0, assignments, restored_by }))
            }
            Command::FinishRestore(table) => Change::FinishRestore(self.record(table)?.table.id),
            Command::AbortRestore(table) => Change::AbortRestore(self.record(table)?.table.id),
            Command::SetReplicas(table, replicas) => {
                let change =
                    TableChange::Settings { replicas: Some(*replicas), history_seconds: None, auto_compact: None };
                Change::AlterTable { table: self.record(table)?.table.id, change }
            }
            &Command::Split(ref table, shard) => {
                let (record, shard) = (self.record(table)?, ShardId(shard));
                let (range, leader) = (record.table.shards.range(shard), record.shards[0].leader);
                Change::BeginSplit {
                    table: record.table.id,
                    shard,
                    cuts: vec![range.start().midpoint(*range.end())],
                    leader,
                }
            }
            Command::FinishSplit(table, shard) => {
                Change::FinishSplit { table: self.record(table)?.table.id, shard: ShardId(*shard) }
            }
            Command::Sizes(table, sizes) => {
                let table = &self.record(table)?.table;
                Change::RecordSizes(
                    table.shard_ids().zip(sizes).map(|(shard, size)| (table.id, shard, size << 20)).collect(),
                )
            }
            Command::Rename(from, to) => {
                Change::RenameTable { table: self.record(from)?.table.id, from: from.clone(), to: to.clone() }
            }
            Command::Drop(table) => Change::DropTable(self.record(table)?.table.id),
            Command::Forget(table) => Change::ForgetTable(self.record(table)?.table.id),
            Command::Alias(alias, table) => {
                Change::SetAlias { alias: alias.clone(), table: self.record(table)?.table.id }
            }
            Command::Unalias(alias) => Change::DropAlias(alias.clone()),
            Command::ForgetAliases(table, version) => {
                Change::ForgetAliases { table: self.record(table)?.table.id, version: SchemaVersion(*version) }
            }
            Command::LeftBy(name) => return Ok(lines(self.catalog.left_by(name).map(|it| it.table.name.clone()))),
            Command::Goal { table, nodes, epoch } => {
                let (record, nodes) = (self.record(table)?, ids(nodes));
                let (epoch, assignment) =
                    (epoch.unwrap_or(record.shards[0].epoch), Assignment { leader: nodes[0], nodes });
                Change::SetGoals(vec![Goal { table: record.table.id, shard: ShardId(0), epoch, assignment }])
            }
            Command::Finish(table, epoch) => {
                Change::FinishMove { table: self.record(table)?.table.id, shard: ShardId(0), epoch: *epoch }
            }
            Command::Rebalance => Change::SetGoals(throttle(&self.catalog, self.planner().plan())),
            Command::Retry => {
                self.catalog.apply(self.last.clone().ok_or("nothing was proposed")?)?;
                return Ok(String::new());
            }
            Command::Down(nodes) => {
                self.down = ids(nodes).into_iter().collect();
                return Ok(String::new());
            }
            Command::Step(table) => return Ok(self.step(&self.record(table)?.clone(), ShardId(0))?.join("\n")),
            Command::Settle => return self.settle(),
            Command::Resolve(name) => return Ok(self.catalog.resolve(name)?.table.name.clone()),
            Command::Rebuild(node) => {
                self.catalog.check_rebuild(&member(*node), |node| !self.down.contains(&node))?;
                return Ok(format!("n{node} may be rebuilt"));
            }
            Command::Voters(voters) => {
                let voters = self.catalog.choose_voters(|node| VoterCandidate {
                    is_absent: self.down.contains(&node),
                    is_voter: voters.contains(&node.0),
                    is_leader: voters[0] == node.0,
                });
                return Ok(self.catalog.node_names(&voters));
            }
            Command::Warnings => return Ok(lines(self.catalog.warnings().into_iter().map(|warning| warning.message))),
            Command::Members => {
                let members = self.catalog.members.iter().map(|(node, member)| {
                    format!("{node}: {}{}", member.name, if member.draining { ", draining" } else { "" })
                });
                return Ok(lines([format!("level {}", self.catalog.level)].into_iter().chain(members)));
            }
            Command::Show(table) => return Ok(show(self.record(table)?)),
        };
        self.commit(change).map(|()| String::new())
    }

    fn commit(&mut self, change: Change) -> Result<()> {
        let proposal = Proposal { id: self.last.as_ref().map_or(0, |last| last.id + 1), change };
        Ok(self.catalog.apply(self.last.insert(proposal).clone())?)
    }

    /// The latest table of this name, in any phase.
    fn record(&self, name: &str) -> Result<&TableRecord> {
        let record = self.catalog.tables.values().rfind(|record| record.table.name == name);
        Ok(record.ok_or_else(|| format!("there is no record of {name}"))?)
    }

    fn planner(&self) -> Planner<'_> {
        Planner::new(&self.catalog, |node| !self.down.contains(&node))
    }

    /// Does what a shard's leader does, to a model of its Raft group.
    fn step(&mut self, record: &TableRecord, shard: ShardId) -> Result<Vec<String>> {
        let placement = record.placement(shard);
        let goal = Membership { voters: replicas(placement, &placement.goal), learners: Vec::new() };
        let group = self.groups.entry(placement.group).or_insert_with(|| {
            let voters = replicas(placement, &placement.first_voters);
            let members = Membership { voters: voters.clone(), learners: Vec::new() };
            GroupState { leader: voters[0], members, is_changing: false, caught_up: voters }
        });
        group.caught_up.retain(|replica| !self.down.contains(&replica.node));
        let mut steps = Vec::new();
        loop {
            let (leader, step) = (names(&[group.leader]), group.next_step(&goal, placement.leader));
            let Membership { voters, learners } = &mut group.members;
            steps.push(match &step {
                MembershipStep::AddLearner(learner) => {
                    learners.push(*learner);
                    format!("{leader} adds the learner {}", names(&[*learner]))
                }
                MembershipStep::RemoveLearner(learner) => {
                    learners.retain(|other| other != learner);
                    format!("{leader} removes the learner {}", names(&[*learner]))
                }
                MembershipStep::SetVoters(new) => {
                    learners.retain(|learner| !new.contains(learner));
                    voters.clone_from(new);
                    format!("{leader} makes the voters {}", names(new))
                }
                MembershipStep::TransferLeader(node) => {
                    group.leader = placement.replica_on(*node);
                    format!("{leader} hands over to n{node}")
                }
                MembershipStep::Wait => {
                    let members = voters.iter().chain(&*learners).copied();
                    group.caught_up = members.filter(|replica| !self.down.contains(&replica.node)).collect();
                    format!("{leader} waits")
                }
                MembershipStep::Done => format!("{leader} finishes the move"),
            });
            match step {
                MembershipStep::Wait => return Ok(steps),
                MembershipStep::Done => {
                    let finish = Change::FinishMove { table: record.table.id, shard, epoch: placement.epoch };
                    return self.commit(finish).map(|()| steps);
                }
                _ => {}
            }
        }
    }

    fn settle(&mut self) -> Result {
        // Far more rounds than the scripts' few shards need.
        for _ in 0..32 {
            self.execute(&Command::Rebalance)?;
            for record in self.catalog.clone().live_tables() {
                for (shard, _) in record.placements().filter(|(_, placement)| placement.is_moving()) {
                    self.step(record, shard)?;
                }
            }
        }
        Ok(String::new())
    }
}

fn member(node: u64) -> Member {
    Member { name: format!("n{node}"), address: format!("host{node}:7401"), zone: None, draining: false }
}

fn ids(nodes: &[u64]) -> Vec<NodeId> {
    nodes.iter().copied().map(NodeId).collect()
}

fn replicas(placement: &Placement, nodes: &[NodeId]) -> Vec<ReplicaId> {
    nodes.iter().map(|&node| placement.replica_on(node)).collect()
}

fn names(replicas: &[ReplicaId]) -> String {
    let name = |replica: &ReplicaId| match replica.incarnation.0 {
        0 => format!("n{}", replica.node),
        _ => format!("n{replica}"),
    };
    replicas.iter().map(name).collect::<Vec<_>>().join(" ")
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

fn show(record: &TableRecord) -> String {
    let Table { id, name, version, replicas: count, level, replicas_follow_cluster, .. } = &*record.table;
    let stated = if *replicas_follow_cluster { "following" } else { "stated" };
    let phase = if record.phase == Phase::Live { String::new() } else { format!(", {:?}", record.phase) };
    let shards = record.groups().map(|(shard, placement)| {
        let [nodes, goal, incoming] =
            [&placement.nodes, &placement.goal, &placement.incoming].map(|nodes| names(&replicas(placement, nodes)));
        let moving = if placement.is_moving() { format!(" -> {goal}, incoming [{incoming}]") } else { String::new() };
        let splitting = if record.splitting.contains_key(&shard) { ", being split" } else { "" };
        format!("  shard {shard}, epoch {}: {nodes}{moving}{splitting}", placement.epoch)
    });
    let heading = format!("{name}: id {id}, version {version}, level {level}, replicas {count} ({stated}){phase}");
    lines([heading].into_iter().chain(shards))
}

#[test]
fn each_script_gives_its_recorded_output() {
    let scripts = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts")).unwrap();
    let ran = scripts.map(|script| goldenscript::run(&mut Cluster::default(), script.unwrap().path()).unwrap());
    assert!(ran.count() > 0);
}
