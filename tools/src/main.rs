//! The `oncewire` command. It uses nothing but the library's public API.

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
mod units;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use oncewire::RingError;

use crate::args::{Cli, Command};

fn main() -> ExitCode {
    let command = Cli::parse().command;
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
            ExitCode::from(exit_status(&error))
        },
        |()| ExitCode::SUCCESS,
    );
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
