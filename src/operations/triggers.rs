//! Manages the status table and the triggers of trigger-based capture.

use serde::Serialize;

use super::{Failure, OperationContext};
use crate::pipeline::Sources;

#[derive(Clone, Copy, PartialEq)]
pub enum TriggerAction {
    /// Plans the installation without executing it.
    Plan,
    Install,
    Remove,
}

#[derive(Serialize)]
pub struct TriggerReport {
    /// The SQL statements that were planned or executed, in order.
    pub statements: Vec<String>,
}

pub async fn manage_triggers(context: OperationContext<'_>, action: TriggerAction) -> Result<TriggerReport, Failure> {
    let sources = Sources::load(context.settings, context.mappings_dir, context.state_dir)?;
    let installer = sources.require_installer()?;
    let statements = match action {
        TriggerAction::Remove => installer.plan_removal().await?,
        TriggerAction::Plan | TriggerAction::Install => {
            sources.check_tables().await?;
            installer.plan_installation().await?
        }
    };
    if action != TriggerAction::Plan {
        context.reject_other_projects().await?;
        installer.execute_statements(&statements).await?;
    }
    Ok(TriggerReport { statements })
}
