//! The `oncewire` command, as a function, so that the Python package can carry it too.

mod admin;
mod advice;
mod args;
mod cert;
mod config;
mod console;
mod database;
mod dead;
mod format;
mod group;
mod hints;
mod inspect;
mod lines;
mod linking;
mod load;
mod opening;
mod own;
mod queue;
mod recv;
mod relay;
mod reload;
mod replica;
mod resolve;
mod role;
mod run;
mod security;
mod send;
mod service;
mod signals;
mod stderr;
mod stdio;
mod sys;
mod units;
mod work;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
use oncewire::RingError;

use crate::args::{Cli, Command};

/// Runs the command in this process, which it takes over, and returns its exit status.
///
/// `arguments` begin with the program's name. `launcher` is the start of a command line that runs the
/// command again, unless that is this process's executable alone.
pub fn run(arguments: Vec<OsString>, launcher: Option<Vec<OsString>>) -> u8 {
    launcher.into_iter().for_each(own::set_launcher);
    let command = Cli::parse_from(arguments).command;
    linking::raise_descriptor_limit();
    let outcome = signals::watch(command.is_long_running()).and_then(|()| match command {
        Command::Load(args) => load::run(&args),
        Command::Serve(args) => load::serve(&args),
        Command::LoadMember { setup } => load::be_member(&setup),
        Command::Init(args) => database::init(&args.database),
        Command::Send(args) if args.database.is_given() => database::send(&args),
        Command::Send(args) => send::run(*args),
        Command::Recv(args) => {
            args.group.as_ref().map_or_else(|| recv::run(&args), |name| group::recv(&args, name))
        }
        Command::Queue(args) => queue::run(&args),
        Command::Work(args) => work::run(&args),
        Command::Dead(args) => dead::run(&args),
        Command::Replay(args) => group::replay(&args),
        Command::Relay(args) => relay::run(&args),
        Command::Replica(args) => replica::run(&args),
        Command::Members(args) => replica::members(&args),
        Command::Handover(args) => replica::hand_over(&args),
        Command::Inspect(args) => inspect::inspect(&args),
        Command::Verify(args) => inspect::verify(&args),
        Command::Mend(args) => role::mend(&args),
        Command::Resize(args) => role::resize(&args),
        Command::Export(args) => inspect::export(&args),
        Command::Resolve(args) => resolve::resolve(&args),
        Command::Skip(args) => resolve::skip(&args),
        Command::Run(args) => run::run(&args),
        Command::Cert(args) => cert::run(&args),
        Command::Status(args) => admin::status(&args),
        Command::Forget(args) => admin::forget(&args),
        Command::Retire(args) => admin::retire(&args),
        Command::Completions(args) => {
            let mut script = Vec::new();
            clap_complete::generate(args.shell, &mut Cli::command(), "oncewire", &mut script);
            inspect::written(std::io::Write::write_all(&mut std::io::stdout(), &script))
        }
        Command::Promote(args) => role::promote(&args),
        Command::Demote(args) => role::demote(&args),
        Command::Guard => work::guard::run(),
    });
    let status = outcome.map_or_else(
        |error| {
            console::say(advice::explain(&error));
            exit_status(&error)
        },
        |()| 0,
    );
    let _ = std::io::Write::flush(&mut std::io::stdout());
    stderr::flush();
    status
}

/// 3 if delivery has halted, 2 for wrong usage, 0 for a stop during the start, and 1 for any other failure.
fn exit_status(error: &anyhow::Error) -> u8 {
    let ring = advice::find_ring_error(error);
    if error.is::<signals::Interrupted>() {
        0
    } else if advice::find_halt(error).is_some()
        || error.is::<inspect::Damaged>()
        || matches!(ring, Some(RingError::Damaged { .. } | RingError::Unreadable { .. }))
    {
        3
    } else if error.is::<args::Usage>()
        || error.is::<oncewire::InvalidName>()
        || matches!(
            ring,
            Some(RingError::Capacity(_) | RingError::Name(_) | RingError::Term { .. })
        )
        || matches!(
            error.downcast_ref(),
            Some(
                oncewire::Error::Name(_)
                    | oncewire::Error::Address(_)
                    | oncewire::Error::Setting(_)
                    | oncewire::Error::Plaintext(_)
            )
        )
    {
        2
    } else {
        1
    }
}
