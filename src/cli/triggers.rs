//! The `triggers` command, which manages the status table and the triggers of trigger-based capture.

use clap::Subcommand;

use super::{
    CommandContext,
    report::{Exit, print_json, print_line},
};
use crate::{
    observe::print_notice,
    operations::{
        Failure,
        triggers::{TriggerAction, manage_triggers},
    },
};

#[derive(Subcommand)]
pub enum TriggersCommand {
    /// Print the SQL that `install` would run
    Print,
    /// Create or update the status tables, and the triggers that the mappings need
    Install,
    /// Drop the managed triggers and status tables
    Remove,
}

impl TriggersCommand {
    pub async fn run(self, context: &CommandContext) -> Result<Exit, Failure> {
        let action = match self {
            Self::Print => TriggerAction::Plan,
            Self::Install => TriggerAction::Install,
            Self::Remove => TriggerAction::Remove,
        };
        let report = manage_triggers(context.operation_context(), action).await?;
        match self {
            _ if context.options.json => print_json(&report),
            _ if report.statements.is_empty() => print_notice("nothing to do"),
            Self::Print => {
                for statement in &report.statements {
                    print_line(format_script_statement(statement));
                }
            }
            _ => {
                for statement in &report.statements {
                    let first_line = statement.lines().next().unwrap_or(statement);
                    if !first_line.starts_with("SET ") {
                        print_line(first_line.trim_end_matches(" ("));
                    }
                }
            }
        }
        Ok(Exit::Success)
    }
}

/// Terminates `statement` for the `mysql` client, which needs another delimiter around the body of a trigger.
fn format_script_statement(statement: &str) -> String {
    if statement.contains(';') {
        format!("DELIMITER ;;\n{statement};;\nDELIMITER ;\n")
    } else {
        format!("{statement};\n")
    }
}
