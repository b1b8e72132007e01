//! Results go to standard output, progress to standard error. Colour is dropped for pipes and under `NO_COLOR`.

use std::{fmt::Display, io::Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

/// Something added, or healthy.
pub const GOOD: Style = AnsiColor::Green.on_default();
/// Something removed, or failed.
pub const BAD: Style = AnsiColor::Red.on_default();
/// Something changed, or pending.
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
/// Detail.
pub const QUIET: Style = Style::new().dimmed();

/// The form of a report.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    /// For people
    #[default]
    Text,
    /// For programs
    Json,
}

/// Prints a report in the form asked for.
pub fn report(format: Format, report: &(impl Serialize + Display)) -> Result<()> {
    match format {
        Format::Text => result(report.to_string().trim_end()),
        Format::Json => result(serde_json::to_string_pretty(report)?),
    }
    Ok(())
}

/// Prints a line of the result. A reader that has left, as `head` does, is no error.
pub fn result(line: impl Display) {
    let _ = writeln!(anstream::stdout(), "{line}");
}

/// Prints a line of progress, or a warning.
pub fn note(line: impl Display) {
    let _ = writeln!(anstream::stderr(), "{line}");
}

/// A line of a file, which must not be able to drive the terminal.
pub fn printable(line: &str) -> String {
    line.replace(|c: char| c.is_control() && c != '\t', "\u{fffd}")
}

/// Enough of a checksum to tell configs apart.
pub fn short(checksum: &str) -> String {
    host::logging::one_line(checksum).chars().take(12).collect()
}

/// `1 file`, `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
