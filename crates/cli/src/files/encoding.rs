//! Turns text in any encoding into UTF-8, in one pass.
//!
//! A byte-order mark or the zero bytes of UTF-16 settle the encoding at once. Otherwise ASCII passes through,
//! and the first other bytes choose between UTF-8 and Windows-1252, or stop the read if they look like neither.
//! Bytes that are invalid in the chosen encoding stay invalid, so the line that holds them is reported.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

const CHUNK_BYTES: usize = 256 << 10;
const INVALID: u8 = 0xFF;

pub fn by_label(label: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label(label.as_bytes())
        .ok_or_else(|| "expected a name such as utf-8, utf-16le or windows-1250".into())
}

pub struct Utf8Reader<R> {
    source: BufReader<R>,
    state: State,
    decoded: io::Cursor<Vec<u8>>,
}

enum State {
    Ascii,
    Utf8,
    Decoding { decoder: Decoder, guessed: bool },
    Finished(&'static Encoding),
}

impl<R: Read> Utf8Reader<R> {
    pub fn new(source: R, stated: Option<&'static Encoding>) -> io::Result<Self> {
        let mut source = BufReader::with_capacity(CHUNK_BYTES, source);
        let (encoding, mark) = match (Encoding::for_bom(source.fill_buf()?), source.buffer()) {
            (_, [0xFF, 0xFE, 0, 0, ..] | [0, 0, ..]) => {
                return Err(io::Error::other("this is not UTF-8 or UTF-16 text"));
            }
            (Some((encoding, mark)), _) => (Some(encoding), mark),
            (None, [1..=0xFF, 0, ..]) => (stated.or(Some(UTF_16LE)), 0),
            (None, [0, 1..=0xFF, ..]) => (stated.or(Some(UTF_16BE)), 0),
            (None, _) => (stated, 0),
        };
        source.consume(mark);
        let state = encoding.map_or(State::Ascii, |encoding| State::of(encoding, false));
        Ok(Self { source, state, decoded: io::Cursor::default() })
    }

    /// Whether Windows-1252 was chosen for lack of anything better.
    pub fn is_guess(&self) -> bool {
        matches!(self.state, State::Decoding { guessed: true, .. })
            || matches!(self.state, State::Finished(encoding) if encoding == WINDOWS_1252)
    }

    fn decode_chunk(&mut self) -> io::Result<()> {
        let State::Decoding { decoder, guessed } = &mut self.state else { return Ok(()) };
        let chunk = self.source.fill_buf()?;
        if *guessed && !chunk.is_ascii() && guess(chunk)? != WINDOWS_1252 && chunk.len() > 4 {
            return Err(io::Error::other("the file mixes UTF-8 and another encoding; choose one with --encoding"));
        }
        let (mut out, last) = (vec![0; 3 * chunk.len() + 16], chunk.is_empty());
        let (result, read, written) = decoder.decode_to_utf8_without_replacement(chunk, &mut out, last);
        out.truncate(written);
        if matches!(result, DecoderResult::Malformed(..)) {
            out.push(INVALID);
        }
        if last {
            self.state = State::Finished(decoder.encoding());
        }
        self.source.consume(read);
        self.decoded = io::Cursor::new(out);
        Ok(())
    }
}

impl State {
    fn of(encoding: &'static Encoding, guessed: bool) -> Self {
        if encoding == UTF_8 {
            return Self::Utf8;
        }
        Self::Decoding { decoder: encoding.new_decoder_without_bom_handling(), guessed }
    }
}

impl<R: Read> Read for Utf8Reader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let pending = self.decoded.read(out)?;
            match self.state {
                _ if pending > 0 || out.is_empty() => return Ok(pending),
                State::Finished(_) => return Ok(0),
                State::Utf8 => return self.source.read(out),
                State::Decoding { .. } => self.decode_chunk()?,
                State::Ascii => {
                    let chunk = self.source.fill_buf()?;
                    // A character that the chunk's end may have cut in two is no evidence against UTF-8.
                    if chunk.is_ascii() {
                        return self.source.read(out);
                    }
                    self.state = State::of(guess(chunk)?, true);
                }
            }
        }
    }
}

fn guess(chunk: &[u8]) -> io::Result<&'static Encoding> {
    let (mut valid, mut invalid) = (0, 0);
    for piece in chunk.utf8_chunks() {
        valid += piece.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid += piece.invalid().len();
    }
    let cut = (1..=3.min(chunk.len())).find(|&tail| {
        str::from_utf8(&chunk[chunk.len() - tail..]).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    });
    if valid >= invalid - cut.filter(|_| chunk.len() > 4096).unwrap_or(0) {
        return Ok(UTF_8);
    }
    // Western languages put an accent among plain letters; Cyrillic, Greek and CJK put them in runs.
    let runs = || chunk.split(u8::is_ascii).map(<[u8]>::len);
    let in_long_runs: usize = runs().filter(|&run| run >= 4).sum();
    if 4 * in_long_runs > runs().sum() || chunk.iter().any(|byte| matches!(byte, 0x81 | 0x8D | 0x8F | 0x90 | 0x9D)) {
        let advice = "name its encoding, as in --encoding windows-1251, shift_jis or gbk";
        return Err(io::Error::other(format!("the text is not UTF-8, and does not look like Windows-1252; {advice}")));
    }
    Ok(WINDOWS_1252)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8], stated: Option<&'static Encoding>) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        Utf8Reader::new(bytes, stated)?.read_to_end(&mut out)?;
        Ok(out)
    }

    #[test]
    fn each_encoding_gives_the_same_text_wherever_the_first_accent_is() {
        for padding in [0, CHUNK_BYTES / 2 - 4, CHUNK_BYTES - 3, 2 * CHUNK_BYTES] {
            let text = "a".repeat(padding) + "Zoë €\n";
            let utf16 = |order: fn(u16) -> [u8; 2], mark: &str| {
                (mark.to_owned() + &text).encode_utf16().flat_map(order).collect()
            };
            let spellings: [Vec<u8>; 6] = [
                text.clone().into(),
                format!("\u{feff}{text}").into(),
                utf16(u16::to_le_bytes, "\u{feff}"),
                utf16(u16::to_le_bytes, ""),
                utf16(u16::to_be_bytes, "\u{feff}"),
                WINDOWS_1252.encode(&text).0.into(),
            ];
            for (index, bytes) in spellings.iter().enumerate() {
                // One accent as a chunk's last byte reads as cut UTF-8; its line is then reported, not misread.
                let cut_accent = index == 5 && padding == CHUNK_BYTES - 3;
                let read = String::from_utf8(decoded(bytes, None).unwrap()).ok();
                assert!(read == (!cut_accent).then(|| text.clone()), "spelling {index} after {padding}");
            }
        }
    }

    #[test]
    fn another_code_page_must_be_named() {
        let bytes = encoding_rs::WINDOWS_1251.encode("1,Привет\n").0;
        assert!(decoded(&bytes, None).unwrap_err().to_string().contains("--encoding"));
        assert_eq!(decoded(&bytes, Some(encoding_rs::WINDOWS_1251)).unwrap(), "1,Привет\n".as_bytes());
    }

    #[test]
    fn a_stray_byte_does_not_turn_utf8_into_another_encoding() {
        let bytes = ["é é\n".as_bytes(), b"\xe9\n"].concat();
        assert_eq!(decoded(&bytes, None).unwrap(), bytes);
    }
}
