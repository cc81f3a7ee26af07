//! Asks each replica the same questions, prints the answers side by side, and fails if any bit differs.

use anyhow::{Result, ensure};
use arrow_array::RecordBatch;
use lockstep_client::Client;
use lockstep_model::{DISTANCE_COLUMN, QueryReply, QueryRequest, ReadOptions, SCORE_COLUMN};
use lockstep_proto::json::Rows;

use super::TABLE;
use crate::output::{Grid, print};

pub struct Question {
    pub label: String,
    pub request: QueryRequest,
}

pub async fn compare(client: &Client, replicas: &[&str], key: &[String], questions: &[Question]) -> Result<()> {
    let mut answers = Vec::new();
    for question in questions {
        let mut replies = Vec::new();
        for &replica in replicas {
            let options = ReadOptions { replica: Some(replica.to_owned()), ..ReadOptions::default() };
            let reply =
                client.query(TABLE, QueryRequest { options, explain: true, ..question.request.clone() }).await?;
            ensure!(
                reply.plan.iter().flatten().all(|shard| shard.node == replica),
                "another node answered for {replica}"
            );
            replies.push(reply);
        }
        answers.push(replies);
    }

    let layout = client.describe_table(TABLE).await?.layout;
    let layout: Vec<_> =
        replicas.iter().filter_map(|&name| layout.iter().find(|replica| replica.node == name)).collect();
    let mut grid = Grid::default();
    let mut add = |label: &str, cells: Vec<String>| {
        grid.add_row();
        grid.set_text("", label);
        replicas.iter().zip(cells).for_each(|(replica, cell)| grid.set_text(replica, &cell));
    };
    add("role", layout.iter().map(|replica| if replica.leader { "leader" } else { "follower" }.into()).collect());
    add("generations", layout.iter().map(|replica| replica.generations.to_string()).collect());
    add("hidden rows", layout.iter().map(|replica| replica.hidden_rows.to_string()).collect());
    for (question, replies) in questions.iter().zip(&answers) {
        let hits = replies.iter().map(|reply| hits(reply, key)).collect::<Result<Vec<_>>>()?;
        for rank in 0..hits.iter().map(Vec::len).max().unwrap_or(0).max(1) {
            let cells = hits.iter().map(|hits| hits.get(rank).cloned().unwrap_or_else(|| "no match".into()));
            add(if rank == 0 { &question.label } else { "" }, cells.collect());
        }
    }
    print(&format!("\n{}\n", grid.render()))?;

    for (question, replies) in questions.iter().zip(&answers) {
        ensure!(agree(replies.iter().map(|reply| &reply.rows)), "the replicas differ on {}", question.label);
    }
    print(&format!("{} gave the same rows, in the same order, with the same bits.\n", replicas.join(", ")))
}

/// Arrow compares floats by their bits.
fn agree<'a>(answers: impl IntoIterator<Item = &'a RecordBatch>) -> bool {
    Vec::from_iter(answers).windows(2).all(|pair| pair[0] == pair[1])
}

/// Each row as its key, then its score or distance in full.
fn hits(reply: &QueryReply, key: &[String]) -> Result<Vec<String>> {
    let mut hits = Vec::new();
    for row in Rows::new(&reply.rows)?.iter() {
        let shown = row
            .cells()
            .filter(|(name, _)| key.iter().any(|key| key == name) || [SCORE_COLUMN, DISTANCE_COLUMN].contains(name));
        let cells = shown.map(|(_, cell)| Ok(format!("{:<3}", serde_json::to_string(&cell)?)));
        hits.push(cells.collect::<Result<Vec<_>>>()?.join(" "));
    }
    Ok(hits)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Float64Array;

    use super::*;

    #[test]
    fn one_bit_on_any_replica_is_a_difference() {
        let answer = |score| {
            RecordBatch::try_from_iter([(SCORE_COLUMN, Arc::new(Float64Array::from(vec![score])) as _)]).unwrap()
        };
        assert!(agree(&[0.5, 0.5, 0.5].map(answer)));
        assert!(!agree(&[0.5, 0.5, 0.5_f64.next_up()].map(answer)) && !agree(&[-0.0, 0.0, 0.0].map(answer)));
    }
}
