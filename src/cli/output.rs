//! Prints an answer as text, JSON or YAML. Colour is dropped unless the output is a terminal.

use std::{fmt::Display, io::Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;
use tabwriter::TabWriter;

pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BUSY: Style = AnsiColor::Cyan.on_default();
pub const WARY: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// Decides the exit code.
#[derive(Clone, Copy)]
pub enum Verdict {
    Good,
    Bad,
}

impl Verdict {
    pub fn bad_if(is_bad: bool) -> Self {
        if is_bad { Self::Bad } else { Self::Good }
    }
}

/// Text that is aligned when it is printed. Whatever goes in as [`Cell::from`] or [`paint`] can only be text.
#[derive(Default)]
pub struct Page(String);

pub struct Cell(String);

impl<T: Display> From<T> for Cell {
    fn from(text: T) -> Self {
        Self(plain(&text.to_string()))
    }
}

impl FromIterator<Cell> for Cell {
    fn from_iter<I: IntoIterator<Item = Cell>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

pub fn paint(style: Style, text: impl Display) -> Cell {
    Cell(format!("{style}{}{style:#}", plain(&text.to_string())))
}

/// Spells out control characters, so that a name or message cannot move the cursor or reorder a line.
pub fn plain(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

impl Page {
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.0 += &cells.into_iter().map(|cell| cell.0).collect::<Vec<_>>().join("\t");
        self.0.push('\n');
    }

    pub fn line(&mut self, text: impl Into<Cell>) {
        self.row([text.into()]);
    }

    /// Starts a table, after a blank line if anything came before.
    pub fn header(&mut self, columns: &[&str]) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
        self.row(columns.iter().map(|column| paint(STRONG, column)));
    }

    fn aligned(self) -> Result<String> {
        let mut writer = TabWriter::new(Vec::new()).ansi(true).minwidth(0).padding(2);
        writer.write_all(self.0.as_bytes())?;
        Ok(String::from_utf8(writer.into_inner()?)?.lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
    }
}

macro_rules! cells {
    ($($cell:expr),* $(,)?) => { [$($crate::cli::output::Cell::from($cell)),*] };
}
pub(super) use cells;

pub fn print<T: Serialize>(answer: &T, format: Option<Format>, write: impl FnOnce(&T, &mut Page)) -> Result<()> {
    let text = match format {
        Some(Format::Json) => serde_json::to_string_pretty(answer)? + "\n",
        Some(Format::Yaml) => serde_saphyr::to_string(answer)?,
        None => {
            let mut page = Page::default();
            write(answer, &mut page);
            page.aligned()?
        }
    };
    Ok(anstream::stdout().lock().write_all(text.as_bytes())?)
}

/// Such as "45s", "4m05s" or "2h10m".
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if seconds < 99.95 => format!("{:.1}s", seconds.max(0.0)).replace(".0s", "s"),
        ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        _ => format!("{}h{:02}m", whole / 3600, whole % 3600 / 60),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

pub fn warn(problem: &impl std::fmt::Display) {
    eprintln!("warning: {}", plain(&problem.to_string()));
}
