//! One module for each family of commands. Each turns arguments into a request, and shows the answer.

pub mod demo;
pub mod find;
pub mod jobs;
pub mod knowledge;
pub mod sim;
pub mod site;
pub mod sparql;
pub mod terms;
pub mod testnet;

use gridlore_service::{Context, Result};
use std::io::Read;

/// An argument, or for `-` what is on standard input.
fn argument_or_input(argument: &str) -> Result<String> {
    if argument != "-" {
        return Ok(argument.into());
    }
    let mut text = String::new();
    std::io::stdin().take(4 << 20).read_to_string(&mut text).doing("read standard input")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
