//! The `oncewire` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    oncewire_tools::run(std::env::args_os().collect(), None).into()
}
