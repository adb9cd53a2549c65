//! Command lines in Go's style, parsed by clap.

use std::ffi::OsString;
use std::time::Duration;

use clap::{ArgAction, Command, Parser};

/// Parses the process's arguments. A bad flag exits with 2, and `-h` with 0.
///
/// A long flag may have one dash or two, a switch may be given `=true` or `=false`, and the last of a flag counts.
pub fn parse<T: Parser>() -> T {
    parse_from(std::env::args_os()).unwrap_or_else(|error| error.exit())
}

/// Like [`parse`], on given arguments of which the first is the program's name.
pub fn parse_from<T: Parser>(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<T, clap::Error> {
    let mut command = T::command().args_override_self(true);
    command.build();
    let arguments = from_go_syntax(&command, arguments.into_iter().map(Into::into));
    let matches = command.try_get_matches_from(arguments).inspect_err(|_| {
        // A newer chart's flag stops the program before it can say so in its log.
        if let Some(mismatch) = braid_host::program::chart_mismatch() {
            eprintln!("{mismatch}");
        }
    })?;
    T::from_arg_matches(&matches)
}

fn from_go_syntax(command: &Command, mut arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut respelt: Vec<OsString> = arguments.next().into_iter().collect();
    while let Some(argument) = arguments.next() {
        let flag = argument.to_str().and_then(|text| text.strip_prefix("--").or_else(|| text.strip_prefix('-')));
        let (name, value) = flag.map_or(("", None), |flag| match flag.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (flag, None),
        });
        let known = command.get_arguments().find(|known| {
            known.get_long() == Some(name) || known.get_all_aliases().is_some_and(|all| all.contains(&name))
        });
        let Some(known) = known else {
            // Left with one dash, a misspelt flag would be read as a row of short ones.
            let is_long = name.len() > 1;
            respelt.push(flag.filter(|_| is_long).map_or_else(|| argument.clone(), |flag| format!("--{flag}").into()));
            continue;
        };
        let mut long = OsString::from(format!("--{name}"));
        match (known.get_action(), value) {
            (ArgAction::SetTrue, Some("1" | "t" | "T" | "true" | "TRUE" | "True")) => {}
            (ArgAction::SetTrue, Some("0" | "f" | "F" | "false" | "FALSE" | "False")) => {
                respelt.retain(|earlier| *earlier != long);
                continue;
            }
            (_, Some(value)) => long.push(format!("={value}")),
            // Go takes the next argument as the value even if it starts with a dash.
            (_, None) if known.get_num_args().is_some_and(|count| count.min_values() > 0) => {
                if let Some(value) = arguments.next() {
                    long.push("=");
                    long.push(value);
                }
            }
            (_, None) => {}
        }
        respelt.push(long);
    }
    respelt
}

/// Parses a duration as Go writes it, such as `1m30s` or `0.5s`. For clap's `value_parser`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let invalid = || "expected a duration such as 10s or 1m30s".to_owned();
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let (mut rest, mut seconds) = (text, 0.0);
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or_else(invalid)?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(invalid)?;
        seconds += number.parse::<f64>().map_err(|_| invalid())? * scale;
        rest = tail;
        if rest.is_empty() {
            // Go's own limit, about 292 years, which also keeps the sum with any instant from overflowing.
            let fits = |duration: &Duration| i64::try_from(duration.as_nanos()).is_ok();
            return Duration::try_from_secs_f64(seconds).ok().filter(fits).ok_or_else(invalid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Parser)]
    struct Flags {
        #[arg(long, default_value = "error")]
        log_level: String,
        #[arg(long)]
        broadcast: bool,
    }

    fn parsed(line: &str) -> Result<Flags, clap::Error> {
        parse_from(line.split(' '))
    }

    #[test]
    fn every_spelling_that_go_takes_is_taken() {
        for (line, log_level, broadcast) in [
            ("x -log-level=debug -broadcast", "debug", true),
            ("x -log-level debug --broadcast=true", "debug", true),
            ("x --log-level a --log-level -b", "-b", false),
            ("x -broadcast -broadcast=false", "error", false),
        ] {
            assert_eq!(parsed(line).unwrap(), Flags { log_level: log_level.into(), broadcast }, "{line}");
        }
    }

    #[test]
    fn exit_codes_are_gos() {
        for (line, code) in
            [("x -h", 0), ("x -help", 0), ("x -hostprefx", 2), ("x -log-level", 2), ("x -broadcast=x", 2)]
        {
            assert_eq!(parsed(line).unwrap_err().exit_code(), code, "{line}");
        }
    }

    #[test]
    fn durations_need_units() {
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("0.5s"), Ok(Duration::from_millis(500)));
        for text in ["", "10", "s", "-1s", "1d", "1.2.3s", "1m3", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
