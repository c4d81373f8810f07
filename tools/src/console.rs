//! What goes to stderr: a line of progress on a terminal, and trouble anywhere.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use indicatif::{ProgressBar, ProgressStyle};
use oncewire::{Event, LinkError};

use crate::advice;
pub use crate::stderr::say;

pub struct Console {
    progress: ProgressBar,
    is_verbose: bool,
}

impl Console {
    pub fn new(is_verbose: bool) -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}")
            .expect("the template is valid");
        Self {
            progress: ProgressBar::new_spinner().with_style(style),
            is_verbose: is_verbose || io::stderr().is_terminal(),
        }
    }

    /// For a command whose data goes to the terminal.
    pub fn hide_progress(&mut self) {
        self.progress = ProgressBar::hidden();
    }

    pub fn progress(&self, text: impl FnOnce() -> String) {
        if !self.progress.is_hidden() {
            self.progress.set_message(text());
            self.progress.tick();
        }
    }

    pub fn say(&self, text: impl Display) {
        self.progress.suspend(|| say(text));
    }

    /// Says what is of interest only to somebody who is watching.
    pub fn remark(&self, text: impl Display) {
        if self.is_verbose {
            self.say(text);
        }
    }

    /// A port that the system chose is of no use unless it is told.
    pub fn bound(&self, asked: &str, text: impl Display) {
        if asked.ends_with(":0") { self.say(text) } else { self.remark(text) }
    }

    /// Peers that come and go are routine. Anything else is trouble.
    pub fn event(&self, event: &Event) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        let is_routine = match event {
            Event::LinkUp { .. }
            | Event::LinkDown { error: LinkError::ByPeer(_) | LinkError::ByUs(_), .. } => true,
            Event::LinkDown { error, .. } | Event::LinkFailed { error, .. } => match error {
                LinkError::Io(error) => {
                    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset)
                }
                error => matches!(error, LinkError::Closed),
            },
            _ => false,
        };
        if is_routine { self.remark(event) } else { self.say(advice::explain_event(event)) }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}
