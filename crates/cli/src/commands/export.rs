//! `lockstep export`: one snapshot of a table, in key order, as a file that `load` reads back.
//!
//! Invariant: the file appears under its name only when it is complete. It replaces nothing but a regular file of that
//! name, whose permissions it takes.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::RecordBatch;
use arrow_ipc::writer::FileWriter;
use arrow_schema::SchemaRef;
use clap::Args;
use lockstep_client::Client;
use lockstep_model::{ColumnType, ScanRequest, VERSION_COLUMN};
use lockstep_proto::json::Rows;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tempfile::NamedTempFile;

use super::flags::{FilterFlags, ReadFlags};
use super::interrupted;
use crate::files::{DEFINITION_KEY, json};
use crate::load::is_instant;
use crate::output::{Format, Output, count, print, print_json, progress};

const ROW_GROUP_BYTES: usize = 64 << 20;

#[derive(Args)]
#[command(after_help = "\
Examples:
  lockstep export notes notes.parquet
  lockstep export notes recent.jsonl --filter 'year >= 2020' --snapshot monday")]
pub struct ExportArgs {
    table: String,
    /// Ends in .parquet, .arrow or .jsonl. "-" prints JSON Lines
    file: PathBuf,
    /// The columns to write [default: all]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    select: Option<Vec<String>>,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    read: ReadFlags,
}

#[derive(Clone, Copy)]
enum Kind {
    Parquet,
    Arrow,
    JsonLines,
}

pub async fn run(client: &Client, args: ExportArgs, output: Output) -> Result<()> {
    let path = args.file.clone();
    if path == Path::new("-") {
        return export(client, args, None).await.map(drop);
    }
    let kind = match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
        Some("parquet") => Kind::Parquet,
        Some("arrow" | "feather") => Kind::Arrow,
        Some("jsonl" | "ndjson") => Kind::JsonLines,
        _ => bail!("cannot tell the format of {}; end its name in .parquet, .arrow or .jsonl", path.display()),
    };
    let (cannot_write, interrupted) = (|| format!("cannot write {}", path.display()), interrupted()?);
    let (draft, target) = draft_for(&path).with_context(cannot_write)?;
    let rows = tokio::select! {
        rows = export(client, args, Some((kind, draft.as_file().try_clone()?))) => rows?,
        () = interrupted => bail!("interrupted; {} was not written", path.display()),
    };
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist(target).with_context(cannot_write)?;
    match output.format {
        Format::Table => print(&format!("{} exported\n", count(rows, "row"))),
        _ => output.object(&serde_json::json!({"rows": rows})),
    }
}

/// A temporary file, and the path to rename it to. A link is followed, since a rename would destroy it.
fn draft_for(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    let target = if path.is_symlink() { path.canonicalize()? } else { path.to_owned() };
    let existing = fs::metadata(&target).ok();
    ensure!(existing.as_ref().is_none_or(fs::Metadata::is_file), "it is not a regular file; \"-\" writes to a pipe");
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mode = if existing.is_some() { 0o600 } else { 0o666 };
    let draft =
        tempfile::Builder::new().prefix(".export-").permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    if let Some(existing) = existing {
        // Some file systems have no permissions to set.
        _ = draft.as_file().set_permissions(existing.permissions());
    }
    Ok((draft, target))
}

async fn export(client: &Client, args: ExportArgs, mut file: Option<(Kind, File)>) -> Result<u64> {
    let table = client.describe_table(&args.table).await?;
    let metadata = HashMap::from([(DEFINITION_KEY.to_owned(), serde_json::to_string(&table.definition)?)]);
    let bar = match file {
        Some(_) => progress("exporting", args.filter.filter.is_none().then_some(table.rows), "{human_pos} rows"),
        None => indicatif::ProgressBar::hidden(),
    };
    let (params, options) = (args.filter.params(), args.read.into());
    let request = ScanRequest { filter: args.filter.filter, params, select: args.select, cursor: None, options };
    let (mut scan, mut writer) = (client.scan(&args.table, request), Writer::Stdout);
    while let Some(mut chunk) = scan.next().await? {
        if let Ok(version) = chunk.rows.schema().index_of(VERSION_COLUMN) {
            chunk.rows.remove_column(version);
        }
        let schema = Arc::new(chunk.rows.schema().as_ref().clone().with_metadata(metadata.clone()));
        if let Some((kind, file)) = file.take() {
            writer = Writer::new(kind, file, &schema)?;
        }
        writer.write(&chunk.rows.clone().with_schema(schema)?)?;
        bar.inc(chunk.rows.num_rows() as u64);
    }
    writer.finish()?;
    Ok(bar.position())
}

enum Writer {
    Parquet(Box<ArrowWriter<File>>),
    Arrow(Box<FileWriter<BufWriter<File>>>),
    JsonLines(File),
    Stdout,
}

impl Writer {
    fn new(kind: Kind, file: File, schema: &SchemaRef) -> Result<Self> {
        Ok(match kind {
            Kind::Parquet => {
                let properties = WriterProperties::builder().set_compression(Compression::ZSTD(Default::default()));
                Self::Parquet(Box::new(ArrowWriter::try_new(file, Arc::clone(schema), Some(properties.build()))?))
            }
            Kind::Arrow => Self::Arrow(Box::new(FileWriter::try_new_buffered(file, schema)?)),
            Kind::JsonLines => Self::JsonLines(file),
        })
    }

    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        match self {
            Self::Parquet(writer) => {
                writer.write(rows)?;
                if writer.memory_size() > ROW_GROUP_BYTES {
                    writer.flush()?;
                }
            }
            Self::Arrow(writer) => writer.write(rows)?,
            Self::JsonLines(file) => file.write_all(json_lines(rows)?.as_bytes())?,
            Self::Stdout => print_json(&json_lines(rows)?)?,
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        match self {
            Self::Parquet(writer) => _ = writer.close()?,
            Self::Arrow(writer) => writer.into_inner()?.flush()?,
            Self::JsonLines(_) | Self::Stdout => {}
        }
        Ok(())
    }
}

fn json_lines(rows: &RecordBatch) -> Result<String> {
    let fields = rows.schema_ref().fields().iter();
    let columns: Vec<_> = fields.map(|field| (json::quote(field.name()), ColumnType::of_field(field))).collect();
    let mut lines = Vec::new();
    for row in Rows::new(rows)?.iter() {
        lines.push(b'{');
        for (index, ((name, ty), (_, cell))) in columns.iter().zip(row.cells()).enumerate() {
            write!(lines, "{}{name}:", if index == 0 { "" } else { "," })?;
            let start = lines.len();
            serde_json::to_writer(&mut lines, &cell)?;
            // Text that `load` would take for a timestamp gets an escape, which no JSON reader can tell apart.
            if let (false, [b'"', text @ .., b'"']) = (*ty == Some(ColumnType::Timestamp), &lines[start..])
                && str::from_utf8(text).is_ok_and(is_instant)
            {
                let escape = format!("\\u{:04x}", text[0]);
                lines.splice(start + 1..start + 2, escape.bytes());
            }
        }
        lines.extend(b"}\n");
    }
    Ok(String::from_utf8(lines)?)
}
