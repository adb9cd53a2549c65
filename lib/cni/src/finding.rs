//! What a config parser has to say about a config, short of running it.

use std::fmt::{self, Display};

use crate::Error;

/// How bad a finding is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// ADD works, though perhaps not as the author meant.
    Warning,
    /// ADD fails.
    Error,
}

/// One remark on a config.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    /// How bad it is.
    pub severity: Severity,
    /// One sentence that names the key.
    pub message: String,
}

impl Finding {
    /// A finding that does not stop ADD.
    pub fn warning(message: impl Display) -> Self {
        Self { severity: Severity::Warning, message: message.to_string() }
    }
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        Self { severity: Severity::Error, message: error.to_string() }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The known word that `word` looks like a misspelling of. Letter case, `_` and `-` count for nothing.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |text: &str| text.replace(['_', '-'], "").to_ascii_lowercase();
    let word = letters(word);
    // Short words are all near each other.
    let tolerance = match word.len() {
        0..3 => 0,
        3..8 => 1,
        8..64 => 2,
        _ => return None,
    };
    known
        .into_iter()
        .map(|candidate| (letters(candidate), candidate))
        .filter(|(other, _)| other.len().abs_diff(word.len()) <= tolerance.max(1))
        .map(|(other, candidate)| (strsim::osa_distance(&word, &other), candidate))
        .filter(|(distance, candidate)| *distance <= tolerance || candidate.strip_suffix('s') == Some(&word))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_recognised_and_other_words_are_not() {
        let known = ["master", "mode", "mtu", "range_start", "ips"];
        for (word, expected) in [
            ("mastr", Some("master")),
            ("mtu_", Some("mtu")),
            ("mdoe", Some("mode")),
            ("rangeStart", Some("range_start")),
            ("ip", Some("ips")),
            ("mac", None),
            ("comment", None),
        ] {
            assert_eq!(closest(word, known), expected, "{word}");
        }
    }
}
