//! A file or a pipe to load: its compression, its format, and a way to read it more than once.

use std::fs::File;
use std::io::{self, Cursor, IsTerminal, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs::{Encoding, UTF_8};
use indicatif::ProgressBar;

use super::{Event, Field, InputFormat, ReadOptions, Sink, columnar, csv, encoding, folder, json, notice, sheet};

pub struct Input {
    pub name: String,
    pub path: PathBuf,
    pub format: InputFormat,
    /// The values that the file's path gives to each of its records.
    pub partitions: Vec<Field<'static>>,
    /// Known once a CSV file has been read.
    pub delimiter: Option<u8>,
    /// `None` until a mark, a flag or the whole file has told.
    encoding: Option<&'static Encoding>,
    body: Body,
}

type Bytes = Box<dyn Read + Send>;

enum Body {
    /// Can be opened again.
    Path,
    /// An unnamed temporary copy, which goes away with the process.
    Copy(File),
    /// Can be read once.
    Stream(Bytes),
}

impl Input {
    /// A file, the files of a folder, or standard input for `-`.
    pub fn open(path: &Path, options: &ReadOptions) -> Result<Vec<Self>> {
        ensure!(path != "-" || !io::stdin().is_terminal(), "name a file to load, or pipe one in");
        let is_folder = path != "-" && path.is_dir();
        let open = |path: &PathBuf| {
            let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
            let mut input = Self::examine(name.clone(), path, options).context(name)?;
            if is_folder || input.format == InputFormat::Columnar {
                input.partitions = folder::partitions(path);
            }
            Ok(input)
        };
        if is_folder { folder::parts(path)? } else { vec![path.into()] }.iter().map(open).collect()
    }

    fn examine(name: String, path: &Path, options: &ReadOptions) -> Result<Self> {
        let source: Bytes = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let (bytes, compressed) = decompress(source)?;
        let (head, bytes) = peek(bytes)?;
        let is_file = path != "-" && path.is_file();
        let marked = Encoding::for_bom(&head).map(|(marked, _)| marked);
        if let Some(marked) = marked.filter(|&marked| options.encoding.is_some_and(|flag| flag != marked)) {
            notice(format!("{name}: its byte-order mark says {}, so --encoding does not apply to it", marked.name()));
        }
        let stated = marked.or(options.encoding);
        let named = (is_file && stated.is_none()).then(|| encoding::name_utf16(&head)).flatten();
        let encoding = stated.or(named);
        let format = InputFormat::of(&head, encoding, path, options)?;
        named.filter(|_| format.is_text()).into_iter().for_each(|named| announce(&name, named));
        // The readers of the other formats seek, which a pipe or a decompressor cannot.
        let body = if is_file && (format.is_text() || !compressed) { Body::Path } else { Body::Stream(bytes) };
        let mut input =
            Self { name, path: path.into(), format, partitions: Vec::new(), delimiter: None, encoding, body };
        if !format.is_text() {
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
            Body::Path => File::open(&self.path).map(Some),
            Body::Copy(file) => file.try_clone().and_then(|mut file| file.rewind().map(|()| Some(file))),
            Body::Stream(_) => Ok(None),
        }
    }

    /// An error of `sink` comes back as it is; one of the file gets the file's name.
    pub fn read(&mut self, options: &ReadOptions, progress: &ProgressBar, sink: Sink) -> Result<()> {
        let (name, partitions, is_stream) = (self.name.clone(), self.partitions.clone(), self.is_stream());
        let encoding = self.settle_encoding().context(name.clone())?;
        // The decoder leaves U+FFFD for the bytes that it cannot read. Only a form of Unicode can also spell it.
        let is_unicode = encoding.output_encoding() == UTF_8;
        let is_garbled = |text: &[u8]| encoding != UTF_8 && memchr::memmem::find(text, "\u{fffd}".as_bytes()).is_some();
        let mut pass_on = |event: Event| match event {
            Event::Waiting if !is_stream => Ok(()),
            Event::Notice(text) => {
                progress.suspend(|| notice(format!("{name}: {text}")));
                Ok(())
            }
            Event::Record(origin, _) if !is_unicode && origin.text.is_some_and(is_garbled) => {
                let why = format!("this is not valid {}; name the encoding with --encoding", encoding.name());
                sink(Event::Broken(origin, why))
            }
            Event::Record(origin, fields) => {
                if origin.text.is_some_and(is_garbled) {
                    progress.suspend(|| {
                        notice(format!("{name}: it holds U+FFFD, or bytes that are not {}", encoding.name()))
                    });
                }
                if partitions.is_empty() {
                    return sink(Event::Record(origin, fields));
                }
                let added = partitions.iter().filter(|(name, _)| fields.iter().all(|(own, _)| own != name));
                sink(Event::Record(origin, &fields.iter().chain(added).cloned().collect::<Vec<_>>()))
            }
            event => sink(event),
        };
        let mut sink_failed = false;
        let result = self.read_body(options, progress, &mut |event| pass_on(event).inspect_err(|_| sink_failed = true));
        if sink_failed { result } else { result.context(name) }
    }

    /// A live stream is never guessed at, since its first bytes say nothing of the rest.
    fn settle_encoding(&mut self) -> Result<&'static Encoding> {
        if let (None, true, Some(file)) = (self.encoding, self.format.is_text(), self.file()?) {
            self.encoding = encoding::name_code_page(decompress(Box::new(file))?.0)?;
            self.encoding.into_iter().for_each(|named| announce(&self.name, named));
        }
        Ok(self.encoding.get_or_insert(UTF_8))
    }

    fn read_body(&mut self, options: &ReadOptions, progress: &ProgressBar, sink: Sink) -> Result<()> {
        let bytes: Bytes = match (self.file()?, &mut self.body) {
            (Some(file), _) => match self.format {
                InputFormat::Columnar => return columnar::read(file, &options.wanted, progress, sink),
                InputFormat::Xlsx => return sheet::read(file, options, sink),
                InputFormat::Csv | InputFormat::Json => decompress(Box::new(progress.wrap_read(file)))?.0,
            },
            (None, Body::Stream(bytes)) => {
                Box::new(progress.wrap_read(std::mem::replace(bytes, Box::new(io::empty()))))
            }
            (None, _) => Box::new(io::empty()),
        };
        let text = encoding::decode(bytes, self.encoding);
        if self.format == InputFormat::Json {
            return json::read(text, sink);
        }
        self.delimiter = Some(csv::read(text, &options.csv, sink)?);
        Ok(())
    }
}

fn announce(file: &str, encoding: &'static Encoding) {
    let name = encoding.name().replace("windows", "Windows");
    notice(format!("{file}: it is not valid UTF-8, and is read as {name}; if letters look wrong, pass --encoding"));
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
