//! Printing an answer, for people or for programs.

use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::options::Format;

pub(crate) const PLAIN: Style = Style::new();
pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const WARY: Style = AnsiColor::Yellow.on_default();
pub(crate) const BAD: Style = AnsiColor::Red.on_default();

/// A command's answer. Its serialized form is what `-o json` and `-o yaml` print.
pub(crate) trait Report: Serialize {
    fn write(&self, page: &mut Page);

    /// Whether the exit status is 0.
    fn is_well(&self) -> bool {
        true
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    Error,
    Warning,
}

impl Severity {
    pub(crate) fn label(self) -> Span {
        match self {
            Self::Error => span(BAD.bold(), "error"),
            Self::Warning => span(WARY.bold(), "warning"),
        }
    }
}

/// Text in one style.
pub(crate) struct Span(Style, String);

/// Pods' authors wrote some of the text, and must not be able to command the operator's terminal or forge a line.
pub(crate) fn span(style: Style, text: impl Display) -> Span {
    let mut safe = String::new();
    for c in text.to_string().chars() {
        if c.is_control() { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    Span(style, safe)
}

pub(crate) fn plain(text: impl Display) -> Span {
    span(PLAIN, text)
}

/// A table's cell, with kubectl's mark for an empty one.
pub(crate) fn cell(text: impl Display) -> Span {
    Some(plain(text)).filter(|span| !span.1.is_empty()).unwrap_or_else(|| plain("<none>"))
}

/// The answer for people.
#[derive(Default)]
pub(crate) struct Page {
    text: String,
    pub(crate) wide: bool,
}

impl Page {
    pub(crate) fn line(&mut self, spans: impl IntoIterator<Item = Span>) {
        for Span(style, text) in spans {
            let _ = write!(self.text, "{style}{text}{style:#}"); // writing to a string cannot fail
        }
        self.text.push('\n');
    }

    /// Each row has a cell for every one of `columns` and then of `wide_columns`, which only `-o wide` shows.
    pub(crate) fn table(&mut self, columns: &[&str], wide_columns: &[&str], rows: impl Iterator<Item = Vec<Span>>) {
        let shown = columns.iter().chain(wide_columns.iter().filter(|_| self.wide));
        let header: Vec<_> = shown.map(|title| span(BOLD, title)).collect();
        let count = header.len();
        self.align(std::iter::once(header).chain(rows.map(|row| row.into_iter().take(count).collect())).collect());
    }

    /// Labelled values, as `kubectl describe` has them. Empty ones are left out, and one with no label continues the last.
    pub(crate) fn fields<'a>(&mut self, fields: impl IntoIterator<Item = (&'a str, Span)>) {
        let given = fields.into_iter().filter(|(_, value)| !value.1.is_empty());
        let title = |label: &str| if label.is_empty() { plain("") } else { span(BOLD, format_args!("{label}:")) };
        self.align(given.map(|(label, value)| vec![title(label), value]).collect());
    }

    #[cfg(test)]
    pub(crate) fn without_colour(&self) -> String {
        anstream::adapter::strip_str(&self.text).to_string()
    }

    fn align(&mut self, mut rows: Vec<Vec<Span>>) {
        let width = |span: &Span| span.1.chars().count();
        for column in 0..rows.first().map_or(0, Vec::len).saturating_sub(1) {
            let widest = rows.iter().map(|row| width(&row[column])).max().unwrap_or(0);
            for row in &mut rows {
                let padding = widest + 3 - width(&row[column]);
                row[column].1.extend(std::iter::repeat_n(' ', padding));
            }
        }
        rows.into_iter().for_each(|row| self.line(row));
    }
}

/// Prints the report, and says whether all is well.
pub(crate) fn show(report: &impl Report, format: Option<Format>) -> Result<bool> {
    let text = match format {
        Some(Format::Json) => serde_json::to_string_pretty(report).map(|text| text + "\n").map_err(io::Error::other),
        Some(Format::Yaml) => serde_saphyr::to_string(report).map_err(io::Error::other),
        Some(Format::Wide) | None => {
            let mut page = Page { wide: format.is_some(), ..Page::default() };
            report.write(&mut page);
            Ok(page.text)
        }
    };
    print(text.map_err(Error::Print)?.as_bytes()).map(|()| report.is_well())
}

/// Colour is dropped unless stdout is a terminal. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn print(text: &[u8]) -> Result<()> {
    match anstream::stdout().lock().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Print(error)),
        _ => Ok(()),
    }
}

pub(crate) fn remark(severity: Severity, message: impl Display) {
    to_stderr([severity.label(), plain(": "), plain(message)]);
}

/// What a slow command is doing.
pub(crate) fn progress(message: impl Display) {
    to_stderr([plain(message)]);
}

/// Nobody may be listening there.
fn to_stderr(line: impl IntoIterator<Item = Span>) {
    let mut page = Page::default();
    page.line(line);
    let _ = anstream::stderr().write_all(page.text.as_bytes());
}

/// `1 pod`, `2 pods`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { ending })
}

pub(crate) fn findings(count: usize) -> String {
    if count == 0 { "No findings".to_owned() } else { counted(count, "finding") }
}

pub(crate) fn listed<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Like [`listed`], but of many it names the first few and counts the rest.
pub(crate) fn abridged<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let mut items = items.into_iter();
    let first = listed(items.by_ref().take(5), separator);
    match items.count() {
        0 => first,
        rest => format!("{first} and {rest} more"),
    }
}

/// How long ago that was.
pub(crate) fn age(then: Timestamp) -> String {
    duration(Timestamp::now().duration_since(then).as_secs())
}

fn duration(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..10_800 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_a_cell_cannot_command_the_terminal() {
        let mut page = Page::default();
        let rows = [["é", "\u{1b}[2J\n", "hidden"], ["longer", "", "hidden"]];
        page.table(&["A", "B"], &["C"], rows.into_iter().map(|row| row.map(cell).into()));
        let text = page.without_colour();
        assert_eq!(text, "A        B\né        \\u{1b}[2J\\n\nlonger   <none>\n");
    }

    #[test]
    fn ages_are_short_and_never_negative() {
        assert_eq!([-5, 119, 120, 10_800, 172_800].map(duration), ["0s", "119s", "2m", "3h", "2d"]);
    }
}
