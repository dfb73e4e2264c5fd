//! Manual pages and shell completions.

use crate::{
    arguments::Arguments,
    console::{Exit, write_out},
};
use clap::{Command, CommandFactory};
use gridlore_model::text::suggestion;
use gridlore_service::{Context, Error, Result};
use std::{fs, path::Path};

const EXIT_STATUS: &str = ".SH \"EXIT STATUS\"\n\
    0 on success, 2 for bad input, 3 for an incomplete answer, and 1 otherwise.\n\
    \\fBrun\\fR and \\fBexec\\fR exit with the status of their command.\n";

pub fn completions(shell: clap_complete::Shell) -> Exit {
    let mut text = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "gridlore", &mut text);
    write_out(&text);
    Exit::SUCCESS
}

fn page(command: &Command) -> Result<String> {
    let mut text = Vec::new();
    clap_mangen::Man::new(command.clone()).render(&mut text).doing("write the page")?;
    let text = String::from_utf8_lossy(&text);
    let examples = ".SH EXAMPLES\n.nf\n";
    let text =
        text.replace(".SH EXTRA\nExamples:\n", examples).replace(".SH EXTRA\nExample:\n", examples);
    Ok(format!("{}.fi\n{EXIT_STATUS}", text.replace(".SH EXTRA\n", ".SH NOTES\n.nf\n")))
}

fn write_pages(command: &Command, folder: &Path) -> Result<()> {
    let file = folder.join(clap_mangen::Man::new(command.clone()).get_filename());
    fs::write(&file, page(command)?).doing(format_args!("write {}", file.display()))?;
    visible(command).try_for_each(|inner| write_pages(inner, folder))
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|inner| !inner.is_hide_set())
}

pub fn run(words: &[String], folder: Option<&Path>) -> Result<Exit> {
    let mut all = Arguments::command().disable_help_subcommand(true);
    all.build();
    let command = words.iter().try_fold(&all, |outer, word| {
        let hint = || suggestion(word, visible(outer).map(Command::get_name));
        outer
            .find_subcommand(word)
            .ok_or_else(|| Error::bad_input(format!("there is no command {word:?}{}", hint())))
    })?;
    if let Some(folder) = folder {
        fs::create_dir_all(folder).doing(format_args!("make {}", folder.display()))?;
        write_pages(command, folder)?;
    } else {
        write_out(page(command)?.as_bytes());
    }
    Ok(Exit::SUCCESS)
}
