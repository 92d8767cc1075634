//! A UTF-8 file's text, without what depends on how it was saved.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow};

const BLOCK_BYTES: u64 = 1 << 16;

/// A file's text, without a byte-order mark or blank lines at either end, and with `\n` for every line end.
pub fn read_text(path: &Path) -> Result<String> {
    let text = Blocks::open(path).and_then(Iterator::collect::<Result<String>>);
    let text = text.with_context(|| format!("reading {}", path.display()))?;
    Ok(skip_blank_lines(&text).trim_end().to_owned())
}

/// The text from its first line that is not blank.
pub fn skip_blank_lines(text: &str) -> &str {
    let blank = &text[..text.len() - text.trim_start().len()];
    &text[blank.rfind('\n').map_or(0, |end| end + 1)..]
}

/// A file's text a block at a time, without a byte-order mark and with `\n` for every line end.
pub struct Blocks {
    file: BufReader<File>,
    /// The line that the next block starts in, or `None` before the first.
    line: Option<usize>,
}

impl Blocks {
    pub fn open(path: &Path) -> Result<Blocks> {
        Ok(Blocks { file: BufReader::new(File::open(path)?), line: None })
    }

    fn read(&mut self) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        if self.file.by_ref().take(BLOCK_BYTES).read_to_end(&mut bytes)? == 0 {
            return Ok(None);
        }
        // A block ends neither inside a character nor between CR and LF.
        for _ in 0..3 {
            if let Some(&next @ (0x80..0xc0 | b'\n')) = self.file.fill_buf()?.first() {
                bytes.push(next);
                self.file.consume(1);
            }
        }
        let first_line = self.line.unwrap_or(1);
        let text = str::from_utf8(&bytes).map_err(|error| {
            let breaks = bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            anyhow!("line {} is not UTF-8 text; save the file as UTF-8", first_line + breaks)
        })?;
        let text = if self.line.is_none() { text.trim_start_matches('\u{feff}') } else { text };
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        self.line = Some(first_line + text.matches('\n').count());
        Ok(Some(text))
    }

    /// Runs of whole lines, each with the number of its first line.
    pub fn whole_lines(mut self) -> impl Iterator<Item = Result<(usize, String)>> {
        let mut unfinished = String::new();
        let mut next = move || {
            let (first_line, mut lines) = (self.line.unwrap_or(1), std::mem::take(&mut unfinished));
            while let Some(block) = self.read()? {
                if let Some((whole, rest)) = block.rsplit_once('\n') {
                    unfinished += rest;
                    return Ok(Some((first_line, lines + whole)));
                }
                lines += &block;
            }
            Ok((!lines.is_empty()).then_some((first_line, lines)))
        };
        std::iter::from_fn(move || next().transpose())
    }
}

impl Iterator for Blocks {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.read().transpose()
    }
}
