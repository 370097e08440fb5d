//! The `purge` command, which removes the entries of outputs that are no longer in any mapping.

use clap::Args;

use super::{
    CommandContext,
    report::{Exit, print_json, print_line},
};
use crate::operations::{
    Failure,
    purge::{UnmappedOutput, purge_outputs},
};

#[derive(Args)]
pub struct Purge {
    /// Remove the entries; without this flag, the outputs are only listed
    #[arg(long)]
    yes: bool,
}

impl Purge {
    pub async fn run(self, context: &CommandContext) -> Result<Exit, Failure> {
        let report = purge_outputs(context.operation_context(), self.yes).await?;
        if context.options.json {
            print_json(&report);
            return Ok(Exit::Success);
        }
        for output in &report.outputs {
            let UnmappedOutput { target, mapping, output: id, previous_prefix, entry_count, remaining_count } = output;
            let verb = if self.yes { "removed" } else { "would remove" };
            let origin = match previous_prefix {
                Some(prefix) => format!("under its previous prefix `{prefix}`"),
                None => format!("formerly in mapping `{mapping}`"),
            };
            print_line(format_args!("{verb} {entry_count} entries of `{id}` in {target}, {origin}"));
            if *remaining_count > 0 {
                print_line(format_args!(
                    "{remaining_count} entries of `{id}` remain: the target refused to delete them (see `replicate \
                     dead-letters list`), or another output or program writes them"
                ));
            }
        }
        if report.outputs.is_empty() {
            print_line("nothing to purge");
        } else if !self.yes {
            print_line("nothing was removed: add --yes");
        }
        Ok(Exit::Success)
    }
}
