//! Upserts a matrix of little-endian f32 into the columns `id` and `emb` of a table, and prints the seconds it took.
//!
//!     cargo run --release -p lockstep-client --example load_vectors -- URL TABLE FILE DIMENSIONS

use std::error::Error;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Instant;

use lockstep_client::Client;
use lockstep_client::arrow::types::Float32Type;
use lockstep_client::arrow::{ArrayRef, FixedSizeListArray, Int64Array, RecordBatch};
use tokio::task::JoinSet;

const REQUEST_BYTES: usize = 4 << 20;
const IN_FLIGHT: usize = 4;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, url, table, file, dimensions] = &Vec::from_iter(std::env::args())[..] else {
        return Err("expected URL TABLE FILE DIMENSIONS".into());
    };
    let (client, dimensions) = (Client::new(url)?, dimensions.parse::<NonZeroU16>()?.get().into());
    let rows = read_matrix(file, dimensions)?;
    let batch_rows = REQUEST_BYTES / (4 * dimensions as usize);

    let (started, mut sent) = (Instant::now(), JoinSet::new());
    for first in (0..rows.num_rows()).step_by(batch_rows) {
        if sent.len() == IN_FLIGHT {
            sent.join_next().await.transpose()?.transpose()?;
        }
        let (client, table) = (client.clone(), table.clone());
        let batch = rows.slice(first, batch_rows.min(rows.num_rows() - first));
        sent.spawn(async move { client.upsert(&table, batch).await });
    }
    sent.join_all().await.into_iter().try_for_each(|reply| reply.map(drop))?;
    println!("{}", started.elapsed().as_secs_f64());
    Ok(())
}

fn read_matrix(file: &str, dimensions: u32) -> Result<RecordBatch, Box<dyn Error>> {
    let bytes = std::fs::read(file)?;
    let rows = bytes.as_chunks().0.chunks_exact(dimensions as usize);
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows.len() as i64));
    let vectors = rows.map(|row| Some(row.iter().map(|&number| Some(f32::from_le_bytes(number)))));
    let vectors = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(vectors, dimensions as i32);
    Ok(RecordBatch::try_from_iter([("id", ids), ("emb", Arc::new(vectors))])?)
}
