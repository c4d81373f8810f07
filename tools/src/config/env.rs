//! Values that a config takes from the environment, written as `{ env = "NAME", default = "…" }`.

use std::env::{self, VarError};

use clap::CommandFactory;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Source;
use crate::args::{Cli, Usage};

/// Replaces each such value in `table`, at any depth.
pub(super) fn substitute(source: &Source, table: &mut DeTable<'_>) -> Result<(), Usage> {
    table.iter_mut().try_for_each(|(key, value)| substitute_value(source, key.get_ref(), value))
}

fn substitute_value(
    source: &Source,
    key: &str,
    value: &mut Spanned<DeValue<'_>>,
) -> Result<(), Usage> {
    let span = value.span();
    let fault = |reason: String| source.fault(span.clone(), reason);
    let table = match value.get_mut() {
        DeValue::Array(values) => {
            return values.iter_mut().try_for_each(|value| substitute_value(source, key, value));
        }
        DeValue::Table(table) if table.contains_key("env") => table,
        DeValue::Table(table) => return substitute(source, table),
        _ => return Ok(()),
    };
    let default = table.remove("default");
    let name =
        table.get("env").and_then(|name| name.get_ref().as_str()).filter(|_| table.len() == 1);
    let name = name.ok_or_else(|| {
        fault(r#"write { env = "NAME" }, or { env = "NAME", default = "…" }"#.into())
    })?;
    // A value may be a secret, so no message shows it.
    *value.get_mut() = match (env::var(name), default) {
        (Err(VarError::NotUnicode(_)), _) => {
            return Err(fault(format!("the variable {name} is not in UTF-8")));
        }
        (Ok(text), _) if is_switch(key) && !text.is_empty() => DeValue::Boolean(
            text.parse()
                .map_err(|_| fault(format!("the variable {name} must be true or false")))?,
        ),
        (Ok(text), _) if !text.is_empty() => DeValue::String(text.into()),
        (_, Some(default)) => default.into_inner(),
        (_, None) => {
            return Err(fault(format!(
                "the variable {name} is unset or empty: set it, or give a `default`"
            )));
        }
    };
    Ok(())
}

/// Whether the key is true or false, rather than text.
fn is_switch(key: &str) -> bool {
    let (cli, flag) = (Cli::command(), key.replace('_', "-"));
    let mut flags = cli.get_subcommands().flat_map(clap::Command::get_arguments);
    key == "administer"
        || flags.any(|arg| arg.get_long() == Some(&flag) && !arg.get_action().takes_values())
}
