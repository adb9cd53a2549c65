//! `make soak`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use braid_soak::{Plan, Soak};
use clap::Parser;

/// Churns pods on a local cluster under faults, and checks that addresses stay right. It needs root.
#[derive(Parser)]
struct Options {
    /// The folder of Braid's executables
    #[arg(long, value_name = "DIR", value_parser = executables)]
    bin: PathBuf,
    /// Make the choices of an earlier run again [default: a new seed]
    #[arg(long)]
    seed: Option<u64>,
    /// Begin on the last release, and upgrade once this many pods have run; 0 begins on this build
    #[arg(long, value_name = "COUNT", default_value_t = 200)]
    upgrade_after: usize,
    /// Stop after this many pods have run on this build
    #[arg(long, value_name = "COUNT", default_value_t = 5000)]
    lifecycles: usize,
    /// Stop after this long, however many have run
    #[arg(long, default_value_t = 180)]
    minutes: u32,
    /// How many pods come and go at a time
    #[arg(long, value_name = "COUNT", default_value = "48")]
    width: NonZeroUsize,
    /// Spread each round of faults over this many lifecycles
    #[arg(long, value_name = "COUNT", default_value_t = 1000)]
    round: usize,
    /// Draw each outage out by up to this long
    #[arg(long, value_name = "SECONDS", default_value_t = 8)]
    outage: u32,
    /// What starts the containers; crun, if it is installed, takes much less CPU
    #[arg(long, value_name = "PROGRAM", default_value = "runc", value_parser = installed)]
    oci_runtime: String,
    /// After a clean run, append its counts to this file, as a line of JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// After a failure, leave the cluster up until the soak is interrupted
    #[arg(long)]
    keep: bool,
}

fn executables(text: &str) -> std::io::Result<PathBuf> {
    let folder = std::fs::canonicalize(text)?;
    let lines = include_str!("../../../images/contents").lines().filter(|line| !line.starts_with('#'));
    match lines
        .filter_map(|line| line.split_whitespace().nth(1))
        .find(|names| !names.split('|').any(|name| folder.join(name).is_file()))
    {
        Some(name) => Err(std::io::Error::other(format!("it has no executable {name}; `make build` fills dist/bin"))),
        None => Ok(folder),
    }
}

fn installed(program: &str) -> Result<String, String> {
    let ran = std::process::Command::new(program).arg("--version").output();
    ran.map(|_| program.to_owned()).map_err(|error| format!("it cannot be run: {error}; install it"))
}

fn conclusion(seed: u64, reached: usize, wanted: usize) -> String {
    if reached < wanted {
        format!("Seed {seed} ran out of time at {reached} of {wanted} lifecycles, with no failure so far.")
    } else {
        format!("Seed {seed} is clean after {reached} of {wanted} lifecycles.")
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let plan = Plan {
        seed: options.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        upgrade_after: options.upgrade_after,
        lifecycles: options.lifecycles,
        limit: Duration::from_secs(60) * options.minutes,
        width: options.width.get(),
        round: options.round,
        outage: Duration::from_secs(options.outage.into()),
    };
    // Opened now, so that a wrong path does not lose the counts of a long run.
    let open = |path: PathBuf| {
        let file = std::fs::File::options().create(true).append(true).open(&path);
        file.inspect_err(|error| eprintln!("cannot append to {}: {error}", path.display()))
    };
    let Ok(report_file) = options.report.map(open).transpose() else { return ExitCode::FAILURE };
    println!("Seed {}. Starting the cluster.", plan.seed);
    let soak = Soak::start(&options.bin, &options.oci_runtime, plan);
    println!("The cluster is up, with LAB_STATE={}", soak.cluster.folder().display());
    let failures = match soak.run() {
        Ok(report) => {
            println!("\n{report}\n{}", conclusion(plan.seed, report.lifecycles(), plan.lifecycles));
            if let Some(mut file) = report_file {
                writeln!(file, "{}", report.to_json()).expect("the report is written");
            }
            return ExitCode::SUCCESS;
        }
        Err(failures) => failures,
    };
    eprintln!("\n{}\nSeed {} FAILED:\n  {}", soak.report(), plan.seed, failures.join("\n  "));
    eprintln!("The logs are in {}", soak.save_logs().display());
    if options.keep {
        eprintln!("The cluster stays up until Ctrl-C.");
        loop {
            std::thread::park();
        }
    }
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_time_cut_short_is_not_called_clean() {
        assert_eq!(conclusion(1, 49, 50), "Seed 1 ran out of time at 49 of 50 lifecycles, with no failure so far.");
        assert_eq!(conclusion(1, 50, 50), "Seed 1 is clean after 50 of 50 lifecycles.");
    }
}
