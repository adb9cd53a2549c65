//! `ip-reconciler`: one pass, or one at each time of a schedule.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use braid_cluster::{ApiError, Credentials, Failure, IpPool, Reservation};
use braid_service::{flags, log};
use chrono::Utc;
use clap::Parser;
use croner::Cron;
use serde::de::IgnoredAny;

use crate::pass::{self, Stage, Tally};
use crate::{Policy, Reclaimer};
use braid_cluster::{Object, Pager, Query};

/// Upstream's code for a schedule that it cannot use.
const BAD_SCHEDULE: u8 = 3;

/// Frees the addresses of finished pods and dead nodes, completes partial records, and reports duplicates.
///
/// It exits with 2 if it cannot connect or read, 3 if it cannot update a pool, and 4 if it cannot write a reservation.
#[derive(Parser)]
#[command(name = "ip-reconciler")]
struct Options {
    /// The kubeconfig to use in place of the service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// How long one read from the API server may take
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
    /// Log what a pass would do, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep running, and make a pass at these times, in UTC: "*/5 * * * *"
    #[arg(long, value_name = "CRON")]
    schedule: Option<String>,
    /// Count a node as dead once it has been unreachable for this long. If it is alive, two pods can get one address
    #[arg(long, value_name = "DURATION", value_parser = positive)]
    unreachable_node_timeout: Option<Duration>,
    #[command(flatten)]
    log: log::Flags,
}

fn seconds(text: &str) -> Result<Duration, String> {
    if text.ends_with(|c: char| c.is_ascii_digit()) { positive(&format!("{text}s")) } else { positive(text) }
}

fn positive(text: &str) -> Result<Duration, String> {
    Some(flags::duration(text)?).filter(|span| !span.is_zero()).ok_or_else(|| "it must be more than zero".to_owned())
}

/// Runs `ip-reconciler` with the process's arguments.
pub fn run() -> ExitCode {
    if braid_host::program::asked_for_version() {
        println!("{}", braid_host::program::version_line("ip-reconciler"));
        return ExitCode::SUCCESS;
    }
    let options: Options = flags::parse();
    log::init(&(&options.log).into());
    log::announce("ip-reconciler");
    let outcome = braid_ipam::node::runtime().and_then(|runtime| {
        runtime.block_on(async {
            let terminated = braid_service::termination()?;
            let Some(schedule) = &options.schedule else {
                // A pass may be stopped anywhere, but one that was has not succeeded.
                return Ok(tokio::select! {
                    code = once(&options) => code,
                    () = terminated => 1,
                });
            };
            Ok(tokio::select! {
                code = on_schedule(&options, schedule) => code,
                () = terminated => 0,
            })
        })
    });
    outcome.inspect_err(|error| tracing::error!("cannot start: {error}")).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// Ends only if the schedule is of no use. A pass that fails has logged why, and the next one starts afresh.
async fn on_schedule(options: &Options, schedule: &str) -> u8 {
    let next = || schedule.parse::<Cron>()?.find_next_occurrence(&Utc::now(), false);
    loop {
        let due = match next() {
            Ok(due) => due,
            Err(error) => {
                tracing::error!("--schedule {schedule:?} is not a cron expression with a next time: {error}");
                return BAD_SCHEDULE;
            }
        };
        tracing::info!("the next pass is at {due}");
        // A sleep does not follow the clock when that is set, so no one sleep is long.
        while let Ok(left) = (due - Utc::now()).to_std() {
            tokio::time::sleep(left.min(Duration::from_secs(60))).await;
        }
        once(options).await;
    }
}

/// One pass over every namespace that has records. Returns the exit code.
async fn once(options: &Options) -> u8 {
    let mut tally = Tally::start(options.dry_run);
    let policy =
        Policy { unreachable_node_timeout: options.unreachable_node_timeout, request_timeout: options.timeout };
    match braid_cluster::connect(Credentials::from_flag(options.kubeconfig.as_ref())).await {
        Err(error) => tally.fail(Stage::Read, &error),
        Ok(client) => {
            match namespaces(&Pager::new(client.clone(), options.timeout), client.default_namespace()).await {
                Err(error) => tally.fail(Stage::Read, &error),
                Ok(namespaces) => {
                    for namespace in namespaces {
                        pass::run(&Reclaimer::new(client.clone(), &namespace, policy), &mut tally).await;
                    }
                }
            }
        }
    }
    tally.finish()
}

/// Our own namespace, and like upstream every other that has records, if we may look there.
async fn namespaces(reader: &Pager, default: &str) -> Result<BTreeSet<String>, ApiError> {
    let mut found = BTreeSet::from([crate::namespace().unwrap_or_else(|| default.to_owned())]);
    let mut note = |object: Object<IgnoredAny>| _ = found.insert(object.metadata.namespace);
    let listed = match reader.each::<IpPool, _>(Query::default(), &mut note).await {
        Ok(_) => reader.each::<Reservation, _>(Query::default(), &mut note).await,
        failed => failed,
    };
    match listed {
        Err(error) if !matches!(error.failure, Failure::Forbidden | Failure::NotFound) => Err(error),
        _ => Ok(found),
    }
}
