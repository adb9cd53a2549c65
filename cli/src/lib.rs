//! `kubectl braid`: shows and repairs pods' extra networks.
//!
//! Each command makes a report, which is printed as text, JSON or YAML. The rules are not here: configs are read by the
//! plugins' parsers, and addresses are judged and released by the reconciler's library.

mod addresses;
mod check;
mod complete;
mod components;
mod connection;
mod doctor;
mod error;
mod failure;
mod interface_faults;
mod lint;
mod networks;
mod options;
mod output;
mod pod;
mod pods;
mod pools;
mod release;
mod session;
mod status;
mod version;
mod who;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::error::{Error, Result};
use crate::options::{Command, Options};
use crate::output::{Severity, print, remark, show};
use crate::session::Session;

/// The status for a command that could not run. The parser of the command line uses it too.
const EXIT_ERROR: u8 = 2;

/// Runs the program called `name`.
pub fn run(name: &str) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Start);
    let outcome = runtime.and_then(|runtime| {
        if name == complete::PROGRAM {
            let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
            return print(runtime.block_on(complete::answer(&words)).as_bytes()).map(|()| true);
        }
        let options = Options::parse();
        let reads_cluster = matches!(options.command, Command::Pools | Command::Who(_) | Command::Doctor);
        runtime
            .block_on(run_command(options))
            .map_err(|error| if reads_cluster { error.across_cluster() } else { error })
    });
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            remark(Severity::Error, &error);
            match error {
                Error::Declined(_) => ExitCode::FAILURE,
                // As a shell reports a command that the signal ended.
                Error::Interrupted(signal) => u8::try_from(128 + signal).unwrap_or(EXIT_ERROR).into(),
                _ => EXIT_ERROR.into(),
            }
        }
    }
}

/// Says whether all is well.
async fn run_command(Options { command, target, output }: Options) -> Result<bool> {
    let session = Session::open(&target);
    match command {
        Command::Status => show(&status::run(&session.await?).await?, output),
        Command::Check(flags) => show(&check::run(&session.await?, &flags).await?, output),
        Command::Lint { files, .. } if files.is_empty() => show(&lint::in_cluster(&session.await?).await?, output),
        Command::Lint { files, recursive } => {
            show(&lint::in_files(&files, recursive, target.chosen_namespace())?, output)
        }
        Command::Pools => show(&pools::run(&session.await?).await?, output),
        Command::Who(address) => show(&who::run(&session.await?, &address).await?, output),
        Command::Pod { name } => show(&pod::run(&session.await?, &name).await?, output),
        Command::Doctor => show(&doctor::run(&session.await?).await?, output),
        Command::Release { address, dry_run, force, renumber } => {
            let flags = release::Flags { dry_run, force, renumber };
            show(&release::run(&session.await?, &address, flags).await?, output)
        }
        Command::Version { client: true } => show(&version::of_client(), output),
        Command::Version { client: false } => match async { version::run(&session.await?).await }.await {
            Ok(report) => show(&report, output),
            // As kubectl does.
            Err(error) => show(&version::of_client(), output).and(Err(error)),
        },
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Options::command(), "kubectl-braid", &mut script);
            print(&script).map(|()| true)
        }
    }
}
