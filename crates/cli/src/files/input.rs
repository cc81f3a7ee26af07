//! A file or a pipe to load: its compression, its format, and a way to read it more than once.

use std::fs::File;
use std::io::{self, Cursor, IsTerminal, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;

use super::encoding::Utf8Reader;
use super::{Event, ReadOptions, Sink, columnar, csv, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum InputFormat {
    /// Delimited text, TSV included
    #[value(alias = "tsv")]
    Csv,
    /// JSON Lines, or an array of objects
    #[value(alias = "jsonl")]
    Json,
    /// Parquet, or an Arrow file or stream
    #[value(name = "parquet", alias = "arrow")]
    Columnar,
}

/// What reading a file showed about how it was written.
#[derive(Default)]
pub struct Traits {
    pub semicolons: bool,
    /// The lines above a CSV header.
    pub skipped: u64,
    pub guessed_windows_1252: bool,
}

pub struct Input {
    pub name: String,
    pub format: InputFormat,
    body: Body,
}

type Bytes = Box<dyn Read + Send>;

enum Body {
    Path(PathBuf),
    /// An unnamed temporary copy, which goes away with the process.
    Copy(File),
    /// Can be read once.
    Stream(Bytes),
}

impl Input {
    /// `-` is standard input.
    pub fn open(path: &Path, options: &ReadOptions) -> Result<Self> {
        ensure!(path != "-" || !io::stdin().is_terminal(), "name a file to load, or pipe one in");
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        Self::examine(name.clone(), path, options).context(name)
    }

    fn examine(name: String, path: &Path, options: &ReadOptions) -> Result<Self> {
        let source: Bytes = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let (bytes, compressed) = decompress(source)?;
        let (head, bytes) = peek(bytes)?;
        let format = format_of(&head, path, options)?;
        // Columnar readers seek, which a pipe or a decompressor cannot.
        let reopens = path != "-" && path.is_file() && !(compressed && format == InputFormat::Columnar);
        let mut input =
            Self { name, format, body: if reopens { Body::Path(path.into()) } else { Body::Stream(bytes) } };
        if format == InputFormat::Columnar {
            input.keep()?;
        }
        Ok(input)
    }

    /// Makes a pipe readable more than once, by copying it to disk.
    pub fn keep(&mut self) -> Result<()> {
        if let Body::Stream(bytes) = &mut self.body {
            let mut copy = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
            io::copy(bytes, &mut copy).context("cannot copy the input to a temporary file in TMPDIR")?;
            self.body = Body::Copy(copy);
        }
        Ok(())
    }

    pub fn is_stream(&self) -> bool {
        matches!(self.body, Body::Stream(_))
    }

    /// The bytes that a read adds to its progress bar, if they are known.
    pub fn size(&self) -> Option<u64> {
        Some(self.file().ok()??.metadata().ok()?.len())
    }

    /// The table definition that `export` left in the file.
    pub fn definition(&self) -> Result<Option<String>> {
        match self.file()? {
            Some(file) if self.format == InputFormat::Columnar => columnar::definition(file).context(self.name.clone()),
            _ => Ok(None),
        }
    }

    fn file(&self) -> io::Result<Option<File>> {
        match &self.body {
            Body::Path(path) => File::open(path).map(Some),
            Body::Copy(file) => file.try_clone().and_then(|mut file| file.rewind().map(|()| Some(file))),
            Body::Stream(_) => Ok(None),
        }
    }

    /// An error of `sink` comes back as it is; one of the file gets the file's name.
    pub fn read(&mut self, options: &ReadOptions, progress: &ProgressBar, sink: Sink) -> Result<Traits> {
        let (mut sink_failed, is_stream) = (false, self.is_stream());
        let result = self.read_body(options, progress, &mut |event| match event {
            Event::Waiting if !is_stream => Ok(()),
            event => sink(event).inspect_err(|_| sink_failed = true),
        });
        if sink_failed { result } else { result.context(self.name.clone()) }
    }

    fn read_body(&mut self, options: &ReadOptions, progress: &ProgressBar, sink: Sink) -> Result<Traits> {
        let bytes: Bytes = match (self.file()?, &mut self.body) {
            (Some(file), _) if self.format == InputFormat::Columnar => {
                return columnar::read(file, progress, sink).map(|()| Traits::default());
            }
            (Some(file), _) => decompress(Box::new(progress.wrap_read(file)))?.0,
            (None, Body::Stream(bytes)) => {
                Box::new(progress.wrap_read(std::mem::replace(bytes, Box::new(io::empty()))))
            }
            (None, _) => Box::new(io::empty()),
        };
        let mut text = Utf8Reader::new(bytes, options.encoding)?;
        let mut traits = Traits::default();
        if self.format == InputFormat::Csv {
            let layout = csv::read(&mut text, &options.csv, sink)?;
            (traits.semicolons, traits.skipped) = (layout.delimiter == b';', layout.skipped);
        } else {
            json::read(&mut text, sink)?;
        }
        traits.guessed_windows_1252 = options.encoding.is_none() && text.is_guess();
        Ok(traits)
    }
}

/// The first bytes, without waiting for more than a few, and the whole stream again.
fn peek(mut bytes: Bytes) -> io::Result<(Vec<u8>, Bytes)> {
    let (mut head, mut filled) = (vec![0; 256 << 10], 0);
    while filled < 8 {
        match bytes.read(&mut head[filled..])? {
            0 => break,
            read => filled += read,
        }
    }
    head.truncate(filled);
    Ok((head.clone(), Box::new(Cursor::new(head).chain(bytes))))
}

fn decompress(bytes: Bytes) -> io::Result<(Bytes, bool)> {
    let (head, bytes) = peek(bytes)?;
    Ok(match head[..] {
        [0x1F, 0x8B, ..] => (Box::new(flate2::read::MultiGzDecoder::new(bytes)), true),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            (Box::new(zstd::Decoder::new(bytes)?), true)
        }
        _ => (bytes, false),
    })
}

fn format_of(head: &[u8], path: &Path, options: &ReadOptions) -> Result<InputFormat> {
    let name = path.to_string_lossy().to_lowercase();
    let extension = name.rsplit('.').find(|part| !matches!(*part, "gz" | "zst" | "zstd"));
    Ok(match (options.input_format, head, extension) {
        (Some(format), ..) => format,
        (
            _,
            [b'P', b'A', b'R', b'1', 0x15, ..]
            | [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..]
            | [0xFF, 0xFF, 0xFF, 0xFF, ..],
            _,
        ) => InputFormat::Columnar,
        (_, [b'P', b'K', 3, 4, ..] | [0xD0, 0xCF, 0x11, 0xE0, ..], _) => {
            bail!("this is a spreadsheet or a zip archive; save it as CSV, or unpack it")
        }
        (_, [0xFD, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', b'1'..=b'9', b'1', ..], _) => {
            bail!("only gzip and zstd are unpacked here; pipe the file through xzcat or bzcat")
        }
        (_, _, Some("parquet" | "arrow" | "feather")) => InputFormat::Columnar,
        (_, _, Some("csv" | "tsv")) => InputFormat::Csv,
        (_, _, Some("json" | "jsonl" | "ndjson")) => InputFormat::Json,
        _ if head.starts_with(b"PAR1") => InputFormat::Columnar,
        // Zero bytes and marks are passed over, so that this holds in UTF-16 too.
        _ => match head.iter().find(|byte| byte.is_ascii_graphic()) {
            Some(b'{' | b'[' | b'/') | None => InputFormat::Json,
            Some(_) if head.starts_with(b"null\n") => InputFormat::Json,
            Some(_) => InputFormat::Csv,
        },
    })
}
