//! The `gridlore` command.

mod allocator;
mod arguments;
mod commands;
mod console;
mod show;

use arguments::{Arguments, Command};
use clap::Parser;
use commands::{
    access, autonomy, demo, files, find, jobs, knowledge, ledger, manual, market, peer, sim, site,
    sparql, submission, terms, testnet, trace, workflow,
};
use console::{Console, Exit};
use gridlore_service::{Context, Folder, Result, api::Pause};
use std::process::ExitCode;

fn main() -> ExitCode {
    let Arguments { dir, json, command } = Arguments::try_parse().unwrap_or_else(|error| {
        let json = std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json") && error.use_stderr();
        Console { json }.result(|| serde_json::json!({ "error": error.to_string().trim_start_matches("error: ").lines().next() }), String::new);
        error.exit()
    });
    let console = Console { json };
    let folder = || dir.as_ref().map_or_else(Folder::usual, |dir| Ok(Folder::new(dir)));
    let outcome = run(command, &console, &folder).unwrap_or_else(|error| console.fail(&error));
    ExitCode::from(outcome.0)
}

fn run(command: Command, console: &Console, folder: &dyn Fn() -> Result<Folder>) -> Result<Exit> {
    if let Some(id) = workflow::subject(&command) {
        return workflow::answer(console, &folder()?, id, &command);
    }
    match command {
        Command::Workflow(verb) => workflow::run(console, folder, verb),
        Command::Web { no_open } => access::web(console, &folder()?, !no_open),
        Command::Token(verb) => access::token(console, &folder()?, verb),
        Command::Completions { shell } => Ok(manual::completions(shell)),
        Command::Man { command, into } => manual::run(&command, into.as_deref()),
        Command::Demo => demo::run(console),
        Command::Init { name, options } => site::init(console, &folder()?, name, &options),
        Command::Invite { name, expires } => site::invite(console, &folder()?, name, expires),
        Command::Join { token, client, home, options } => {
            site::join(console, &folder()?, &token, (client, home), &options)
        }
        Command::Node => peer::node(console, &folder()?),
        Command::Info => peer::info(console, &folder()?),
        Command::Doctor => Ok(peer::doctor(console, &folder()?)),
        Command::Promote { name } => site::promote(console, &folder()?, name),
        Command::Revoke { name, invitation } => site::revoke(console, &folder()?, name, invitation),
        Command::Sim(arguments::Sim::Network(options)) => sim::network(console, options),
        Command::Sim(arguments::Sim::Trace(options)) => trace::run(console, options),
        Command::Sim(arguments::Sim::Faults(options)) => sim::faults(console, &options),
        Command::Sim(arguments::Sim::Market(options)) => market::run(console, options),
        Command::Ledger { csv } => ledger::run(console, &folder()?, csv.as_deref()),
        Command::Sites => peer::list(console, &folder()?),
        Command::Allow { guests } => autonomy::set_guests(console, &folder()?, guests, Vec::new()),
        Command::Deny { guests } => autonomy::set_guests(console, &folder()?, Vec::new(), guests),
        Command::Ban { who } => autonomy::ban(console, &folder()?, who, true),
        Command::Unban { who } => autonomy::ban(console, &folder()?, who, false),
        Command::Drain { machines } => autonomy::drain(console, &folder()?, machines, true),
        Command::Undrain { machines } => autonomy::drain(console, &folder()?, machines, false),
        Command::Pause { now, lasting, grace } => {
            autonomy::pause(console, &folder()?, Pause::Begin { lasting, is_now: now, grace })
        }
        Command::Resume => autonomy::pause(console, &folder()?, Pause::End),
        Command::Cp { source: (id, path), target, rank } => {
            files::copy(console, &folder()?, (&id, rank), &path, &target)
        }
        Command::Exec { id, rank, command } => jobs::exec(console, &folder()?, id, rank, command),
        Command::Leave { name } => site::leave(console, &folder()?, &name),
        Command::Fetch { id } => files::fetch(console, &folder()?, &id),
        Command::Pilot { folder, patience } => gridlore_service::slurm::serve(folder, patience)
            .doing("run on this node")
            .map(|()| Exit::SUCCESS),
        Command::Load { paths, host } => knowledge::load(console, &folder()?, &paths, host),
        Command::Unload { name } => knowledge::unload(console, &folder()?, name),
        Command::Inspect { paths } => knowledge::inspect(console, &paths),
        Command::Find(options) => find::run(console, &folder()?, options),
        Command::Terms { text } => terms::run(console, &folder()?, text.unwrap_or_default()),
        Command::Sparql(options) => sparql::run(console, &folder()?, options),
        Command::Run(options) if options.dry_run => {
            submission::dry_run(console, &folder()?, options, true)
        }
        Command::Submit(options) if options.dry_run => {
            submission::dry_run(console, &folder()?, options, false)
        }
        Command::Run(options) => jobs::run(console, &folder()?, options),
        Command::Submit(options) => submission::submit(console, &folder()?, options),
        Command::Jobs { all } => jobs::list(console, &folder()?, all),
        Command::Status { id } => jobs::status(console, &folder()?, id),
        Command::Wait { id } => jobs::wait(console, &folder()?, id),
        Command::Logs { id, follow } => jobs::logs(console, &folder()?, &id, follow),
        Command::Cancel { id } => jobs::cancel(console, &folder()?, id),
        Command::Testnet(command) => testnet::run(console, command),
        Command::Supervise => gridlore_executor::supervise(folder()?.path())
            .doing("supervise jobs")
            .map(|()| Exit::SUCCESS),
        Command::SparqlWorker => {
            gridlore_service::sparql::work().doing("evaluate the query").map(|()| Exit::SUCCESS)
        }
    }
}
