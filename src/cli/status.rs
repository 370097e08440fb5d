//! The `status` command, which shows the position, lag and outputs of each target.

use super::{
    CommandContext,
    report::{Exit, print_json, print_line, print_table, table_row},
};
use crate::{
    observe::{AuditStatus, OutputStatus},
    operations::{
        Failure,
        status::{TargetStatus, fetch_status},
    },
};

pub async fn run(context: &CommandContext) -> Result<Exit, Failure> {
    let report = fetch_status(context.operation_context()).await?;
    if context.options.json {
        print_json(&report);
    } else {
        for target in &report.targets {
            print_target_status(target);
        }
    }
    if report.configuration_errors.is_empty() { Ok(Exit::Success) } else { Err(report.configuration_errors.into()) }
}

fn print_target_status(target: &TargetStatus) {
    let run_state = if target.is_running { "running" } else { "not running" };
    let position = target.position.as_ref().map(|position| format!(", at {position}")).unwrap_or_default();
    let lag = target.lag_seconds.map(|seconds| format!(", lag {seconds} s")).unwrap_or_default();
    print_line(format_args!("{}: {run_state}{position}{lag}", target.name));
    if let Some(error) = &target.error {
        print_line(format_args!("  error: {error}"));
    }
    let mut rows =
        vec![table_row!["  MAPPING", "OUTPUT", "STATE", "ROWS WARMED", "CHANGES IN", "WRITES OUT", "DEAD LETTERS"]];
    for OutputStatus { mapping, output, state, counts, dead_letter_count: dead_letters, .. } in &target.outputs {
        rows.push(table_row![
            format!("  {mapping}"),
            output,
            <&str>::from(*state),
            counts.rows_warmed,
            counts.changes_in,
            counts.writes_out,
            dead_letters
        ]);
    }
    print_table(&rows);
    for output in &target.outputs {
        if let Some(reason) = &output.reason {
            print_line(format_args!("  {} is stopped: {reason}", output.output));
        }
        if let Some(audit) = &output.audit {
            print_line(format_args!("  {}: {}", output.output, describe_audit(audit)));
        }
        if output.last_run.is_some() || output.next_run.is_some() {
            let [last, next] =
                [output.last_run, output.next_run].map(|run| run.map_or("none".into(), |run| run.to_string()));
            print_line(format_args!("  {}: last run {last}, next run {next}", output.output));
        }
    }
}

fn describe_audit(audit: &AuditStatus) -> String {
    let last_pass = audit.completed_at.map_or("not audited yet".into(), |time| format!("audited {time:.0}"));
    let next_pass = match audit.next_pass {
        Some(time) => format!("next pass {time:.0}"),
        None => format!("a pass is in progress at row {}", audit.row_count),
    };
    format!("{last_pass}, {next_pass}, entries repaired: {}", audit.mismatch_count)
}
