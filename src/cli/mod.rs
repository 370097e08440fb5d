//! The command-line interface. Results are written to stdout, and logs and errors to stderr.

mod check;
mod completions;
mod dead_letters;
mod init;
mod preview;
mod purge;
mod report;
mod run;
mod schema;
mod status;
mod triggers;
mod verify;
mod wait;
mod warm;

use std::{num::NonZeroU64, path::PathBuf, process::ExitCode, time::Duration};

use clap::{Args, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::report::Exit;
use crate::{
    config::{Overrides, Settings, redact_credentials},
    error::Error,
    observe,
    operations::{Failure, OperationContext},
};

const MIN_WORKER_THREADS: usize = 2;
const MAX_WORKER_THREADS: usize = 8;

/// Keeps Redis and MongoDB in sync with MySQL. Without a command, it runs as the service.
#[derive(Parser)]
#[command(name = "replicate", version)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    service: run::Run,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Args)]
#[command(next_help_heading = "Connections and files")]
struct Options {
    /// The directory of mapping files
    #[arg(long, global = true, value_name = "DIR", default_value = "mappings/", env = "REPLICATE_MAPPINGS")]
    mappings: PathBuf,
    /// The settings file [default: replicate.toml, if there is one]
    #[arg(long, global = true, value_name = "FILE", env = "REPLICATE_CONFIG")]
    config: Option<PathBuf>,
    /// mysql://user:password@host:3306/database
    #[arg(long, global = true, value_name = "URL", env = "REPLICATE_SOURCE", hide_env_values = true)]
    source: Option<String>,
    /// redis://host:6379/0
    #[arg(long, global = true, value_name = "URL", env = "REPLICATE_REDIS", hide_env_values = true)]
    redis: Option<String>,
    /// mongodb://host:27017/database
    #[arg(long, global = true, value_name = "URL", env = "REPLICATE_MONGO", hide_env_values = true)]
    mongo: Option<String>,
    /// The deployment name, which separates its state from other deployments in the same target [default: default]
    #[arg(long, global = true, env = "REPLICATE_NAME")]
    name: Option<String>,
    /// The directory for dead letters and the local record of owned outputs
    #[arg(long, global = true, value_name = "DIR", default_value = ".replicate/", env = "REPLICATE_STATE_DIR")]
    state_dir: PathBuf,
    /// The time without a response from a server after which its connection is reopened [default: 10s]
    #[arg(long, global = true, value_name = "TIME", env = "REPLICATE_STALL_TIMEOUT", value_parser = humantime::parse_duration)]
    stall_timeout: Option<Duration>,
    /// The maximum number of rows per second that a warm, a sweep or `verify` reads, for each target
    #[arg(long, global = true, value_name = "ROWS")]
    max_rows_per_second: Option<NonZeroU64>,
    /// Override a value in the `params` of queries; may be repeated
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = parse_param)]
    param: Vec<(String, String)>,
    /// The log format
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", env = "REPLICATE_LOG_FORMAT")]
    log_format: observe::LogFormat,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

fn parse_param(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

#[derive(Subcommand)]
enum Command {
    /// Write replicate.toml and a mapping for each table, from the live schema
    Init(init::Init),
    /// Load or reload the targets now
    Warm(warm::Warm),
    /// Check mappings, settings, privileges and targets, and report which outputs would be warmed
    Check(check::Check),
    /// Show the entries that source rows would produce, without writing them
    Preview(preview::Preview),
    /// Compare the targets with the source
    Verify(verify::Verify),
    /// Wait until the targets contain every change that is already committed
    Wait(wait::Wait),
    /// Show position, lag, warm progress and dead letters
    Status,
    /// List, replay or drop the entries that a target rejected
    #[command(subcommand)]
    DeadLetters(dead_letters::DeadLetters),
    /// Remove the entries of outputs that are no longer in any mapping
    Purge(purge::Purge),
    /// Manage the status table and triggers, for capture without the binlog
    #[command(subcommand)]
    Triggers(triggers::TriggersCommand),
    /// Print the completion script for a shell
    Completions(completions::Completions),
    /// Print the JSON Schema of mapping files, for editors
    Schema(schema::Schema),
}

/// The options, settings and cancellation token that all commands share.
struct CommandContext {
    options: Options,
    settings: Settings,
    /// Cancelled by SIGTERM or Ctrl-C.
    cancellation: CancellationToken,
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            let text = redact_credentials(&error.to_string());
            observe::print_error(&Error::configuration(text.trim_start_matches("error: ").trim_end()));
            return ExitCode::from(report::EXIT_CONFIGURATION_ERROR);
        }
        Err(help) => help.exit(),
    };
    observe::init_logging(if cli.command.is_none() { "info" } else { "warn" }, cli.options.log_format);
    // The build contains two crypto providers, so rustls cannot select a default by itself.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let thread_count = std::thread::available_parallelism()
        .map_or(MIN_WORKER_THREADS, |cores| cores.get().clamp(MIN_WORKER_THREADS, MAX_WORKER_THREADS));
    let result = match tokio::runtime::Builder::new_multi_thread().worker_threads(thread_count).enable_all().build() {
        Ok(runtime) => {
            let result = runtime.block_on(execute_command(cli));
            // A runtime shutdown would block on unresponsive servers, and the MongoDB driver panics if one of its
            // tasks is cancelled.
            std::mem::forget(runtime);
            result
        }
        Err(error) => Err(Error::fatal(format!("cannot start the async runtime: {error}")).into()),
    };
    report::report_result(result)
}

async fn execute_command(Cli { options, service, command }: Cli) -> Result<Exit, Failure> {
    if command.is_some()
        && let Some(flag) = service.find_first_set_flag()
    {
        let error = Error::configuration(format!("{flag} applies only to the service"));
        return Err(error.with_help(format!("remove either {flag} or the subcommand")).into());
    }
    reject_unused_flags(&options, command.as_ref())?;
    let skips_settings_file = match &command {
        Some(Command::Init(_)) => options.config.as_ref().is_some_and(|path| !path.exists()),
        other => matches!(other, Some(Command::Completions(_) | Command::Schema(_))),
    };
    let mut settings = Settings::load(Overrides {
        config: if skips_settings_file { Some("/dev/null".into()) } else { options.config.clone() },
        name: options.name.clone(),
        source: options.source.clone(),
        target_urls: [("redis", options.redis.clone()), ("mongo", options.mongo.clone())].into(),
        stall_timeout: options.stall_timeout,
        max_rows_per_second: options.max_rows_per_second,
    })?;
    settings.query_params = options.param.iter().cloned().collect();
    settings.is_service = command.is_none() && !service.until_caught_up;
    let context = CommandContext { options, settings, cancellation: cancel_on_signal()? };
    let operation_context = context.operation_context();
    match command {
        None => service.run(&context).await,
        Some(Command::Init(init)) => operation_context.run_until_cancelled(init.run(&context)).await,
        Some(Command::Completions(completions)) => completions.run(&context).await,
        Some(Command::Schema(schema)) => schema.run(&context).await,
        Some(Command::Warm(warm)) => warm.run(&context).await,
        Some(Command::Check(check)) => operation_context.run_until_cancelled(check.run(&context)).await,
        Some(Command::Preview(preview)) => operation_context.run_until_cancelled(preview.run(&context)).await,
        Some(Command::Verify(verify)) => verify.run(&context).await,
        Some(Command::Wait(wait)) => operation_context.run_until_cancelled(wait.run(&context)).await,
        Some(Command::Status) => operation_context.run_until_cancelled(status::run(&context)).await,
        Some(Command::DeadLetters(command)) => command.run(&context).await,
        Some(Command::Triggers(triggers)) => operation_context.run_until_cancelled(triggers.run(&context)).await,
        Some(Command::Purge(purge)) => purge.run(&context).await,
    }
}

/// Fails if `options` has a flag that does not affect `command`, or the service if `command` is `None`.
fn reject_unused_flags(options: &Options, command: Option<&Command>) -> Result<(), Error> {
    let scans_tables = matches!(command, None | Some(Command::Init(_) | Command::Warm(_) | Command::Verify(_)));
    if options.max_rows_per_second.is_some() && !scans_tables {
        return Err(Error::configuration("--max-rows-per-second has no effect on this command")
            .with_help("remove it; it applies to the service, `warm` and `verify`, and `init` saves it"));
    }
    if options.json && matches!(command, None | Some(Command::Completions(_))) {
        return Err(Error::configuration("--json has no effect, because this command prints no report")
            .with_help("remove it; --log-format json writes the log as JSON"));
    }
    Ok(())
}

fn cancel_on_signal() -> Result<CancellationToken, Error> {
    let cancellation = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signal = signal(kind).map_err(|error| Error::fatal(error.to_string()))?;
        let cancellation = cancellation.clone();
        tokio::spawn(async move {
            signal.recv().await;
            cancellation.cancel();
        });
    }
    Ok(cancellation)
}

impl CommandContext {
    fn operation_context(&self) -> OperationContext<'_> {
        OperationContext {
            settings: &self.settings,
            mappings_dir: &self.options.mappings,
            state_dir: &self.options.state_dir,
            cancellation: &self.cancellation,
        }
    }
}
