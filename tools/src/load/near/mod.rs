//! One test of `oncewire load`, at the end that produces.

mod produce;

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use indicatif::HumanCount;
use oncewire::{Event, NodeBuilder};
use socket2::Socket;

use self::produce::Run;
use super::exchange::{
    self, Answer, Call, End, Listeners, MAX_OUTAGE, Switchboard, far_name, near_name,
};
use super::plan::{self, Plan};
use super::report::{Control, Measured, Report};
use super::station::Station;
use super::{control, disk};
use crate::args::{Addresses, Load, Transport};
use crate::console::Console;
use crate::security::Security;
use crate::signals::{self, TICK};

/// How long a test that is to give a verdict waits for its other end.
const GATE_WAIT: Duration = Duration::from_secs(30);

pub fn test(args: &Load, plan: Plan) -> anyhow::Result<Report> {
    let (mut addresses, throwaway) =
        (args.addresses.clone(), args.tls.then(tempfile::tempdir).transpose()?);
    if let Some(dir) = &throwaway {
        let certificate = crate::cert::issue(dir.path(), "load", 2, None)?;
        (addresses.pin, addresses.cert) = (vec![certificate.clone()], Some(certificate));
    }
    let security = Security::new(&addresses)?;

    let console = Console::new(false);
    let scratch = args.ring.as_deref().map(plan::scratch).transpose()?;
    let dir = scratch.as_ref().map(|scratch| scratch.path().to_owned());
    let has_local_child = plan.transport != Transport::Tcp && args.addresses.is_empty();
    let socket_dir = has_local_child.then(tempfile::tempdir).transpose()?;
    let mut near = Near {
        plan,
        listeners: Listeners::bind(&args.addresses, &console)?,
        child: None,
        sockets: match &socket_dir {
            Some(dir) => Some(dir.path().join("link")),
            None => args.addresses.local().map(|(_, path)| path.into()),
        },
        console,
        security,
        round_trip: Duration::ZERO,
        peer: None,
    };
    if args.addresses.is_empty() {
        near.child = Some(OtherEnd::start(
            near.listeners.add("127.0.0.1:0")?,
            dir.as_deref(),
            near.sockets.as_deref(),
            &addresses,
        )?);
    }
    let mut report = Report::new(plan);
    if let Some(dir) = dir.as_ref().filter(|_| plan.control) {
        const FAILED: &str = "the disk control failed";
        near.console.progress(|| "measuring the disk".into());
        if plan.ping {
            report.sync_time =
                Some(disk::sync_time(dir, plan.control_duration() / 2).context(FAILED)?);
        } else {
            report.disk_bytes_per_s =
                Some(disk::measure(dir, plan.control_duration()).context(FAILED)?);
        }
    }
    let max_wait = args.wait.or(args.is_gate().then_some(GATE_WAIT));
    if let Some(dials) = near.meet(&args.addresses, max_wait)? {
        if plan.control && !signals::should_stop() {
            report.controls = near.controls(dials.as_deref());
        }
        if !signals::should_stop() {
            report.oncewire = near
                .load(
                    &Arc::new(Run::new(
                        plan,
                        dir,
                        args.ring_size.unwrap_or(plan.ring_size_for(near.round_trip)),
                    )),
                    dials,
                )?
                .unwrap_or_default();
        }
    }
    Ok(Report {
        peer: near.peer,
        round_trip: near.round_trip,
        is_on_one_host: near.child.is_some() || near.sockets.is_some(),
        has_unix_control: args.addresses.local().is_some(),
        was_stopped: signals::should_stop(),
        ..report
    })
}

struct Near {
    plan: Plan,
    listeners: Listeners,
    child: Option<OtherEnd>,
    /// The far end's nodes listen beside this path, unless they are linked by TCP.
    sockets: Option<PathBuf>,
    console: Console,
    security: Security,
    /// As it was when the two ends met.
    round_trip: Duration,
    peer: Option<String>,
}

impl Near {
    /// Waits for a far end to take the plan, and returns its address if it is this end that dials.
    fn meet(
        &mut self,
        addresses: &Addresses,
        max_wait: Option<Duration>,
    ) -> anyhow::Result<Option<Option<String>>> {
        let (began, mut has_told) = (Instant::now(), addresses.is_empty());
        let mut reason = format!("none has connected to {}", addresses.listen.join(" or "));
        while !signals::should_stop() {
            if max_wait.is_some_and(|limit| began.elapsed() > limit) {
                bail!(
                    "there is no `oncewire serve`: {reason}. Start it, check the address, or give a longer --wait"
                );
            }
            if began.elapsed() > 20 * TICK && !std::mem::replace(&mut has_told, true) {
                self.console.say(format_args!("waiting for `oncewire serve`: {reason}"));
            }
            self.console.progress(|| "waiting for `oncewire serve`".into());
            self.child.iter_mut().try_for_each(OtherEnd::check)?;
            for address in &addresses.connect {
                let start = Instant::now();
                match exchange::call(address, Call::Propose(self.plan)) {
                    Ok((_, Answer::Accepted(_))) => {
                        (self.round_trip, self.peer) = (start.elapsed() / 2, Some(address.clone()));
                        return Ok(Some(Some(address.clone())));
                    }
                    Ok((_, Answer::Refused(reason))) => {
                        bail!("{address} refuses the test: {}", reason.escape_debug())
                    }
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        bail!("cannot test with {address}: {error}")
                    }
                    Ok((_, Answer::Busy)) => {
                        reason = format!("{address} is busy with another test")
                    }
                    Err(error) => reason = format!("{address} does not answer ({error})"),
                }
            }
            if let Some((stream, call)) = self.listeners.next_call(TICK) {
                let is_offer = call == Call::Offer;
                let answer = if is_offer {
                    Answer::Accepted(self.plan)
                } else {
                    Answer::Refused("it is a `load` too".into())
                };
                let start = Instant::now();
                // A caller that gives up just as it is answered does not confirm, and calls again.
                if exchange::write_message(&stream, &answer).is_ok()
                    && is_offer
                    && exchange::is_confirmed(&stream)
                {
                    self.round_trip = start.elapsed();
                    self.peer =
                        match stream.peer_addr()?.as_socket().filter(|_| self.child.is_none()) {
                            Some(address) => Some(address.ip().to_string()),
                            None => Some("a process on this host".into()),
                        };
                    return Ok(Some(None));
                }
            }
        }
        Ok(None)
    }

    /// Raw TCP cannot recover from a bad link, which is no reason not to test oncewire on it.
    fn controls(&self, dials: Option<&str>) -> Vec<Control> {
        self.console.progress(|| "measuring the control".into());
        let measured =
            self.control_stream(dials).and_then(|stream| control::run_near(&self.plan, stream));
        measured
            .inspect_err(|error| {
                self.console.say(format_args!("the raw TCP control failed: {error}"))
            })
            .unwrap_or_default()
    }

    fn control_stream(&self, dials: Option<&str>) -> io::Result<Socket> {
        let (wanted, start) = (Call::Control { token: self.plan.token }, Instant::now());
        while start.elapsed() < MAX_OUTAGE / 2 && !signals::should_stop() {
            if let Some(Ok((stream, Answer::Accepted(_)))) =
                dials.map(|address| exchange::call(address, wanted))
            {
                return Ok(stream);
            }
            if let Some((stream, _)) =
                self.listeners.next_call(TICK).filter(|(_, call)| *call == wanted)
            {
                return exchange::write_message(&stream, &Answer::Accepted(self.plan))
                    .map(|()| stream);
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Returns nothing if it is stopped before there are results.
    fn load(&mut self, run: &Arc<Run>, dials: Option<String>) -> anyhow::Result<Option<Measured>> {
        let mut board = Switchboard::new(self.plan, End::Near, dials);
        for producer in 0..self.plan.producers {
            let run = run.clone();
            let peers = (0..self.plan.consumers).filter_map(|consumer| {
                self.plan.transport.address_beside(self.sockets.as_ref()?, &far_name(consumer))
            });
            board.stations.push(Station::start(
                peers.fold(
                    self.plan.node(&near_name(producer), &self.security),
                    NodeBuilder::connect,
                ),
                self.plan.inline,
                move |post| run.work(producer, post),
            )?);
        }
        board.excuse();
        let (mut start, mut stopped_at, mut tended_at) = (None, None, Instant::now());
        loop {
            if let Some((tally, end)) = run.results() {
                return Ok(Some(Measured { tally, elapsed: end - start.unwrap_or(end) }));
            }
            if signals::should_stop()
                && (start.is_none()
                    || stopped_at.get_or_insert_with(Instant::now).elapsed() > 20 * TICK)
            {
                return Ok(None);
            }
            if let Some((stream, call)) =
                self.listeners.next_call(if start.is_some() { TICK } else { TICK / 10 })
            {
                board.answer(stream, call);
                if tended_at.elapsed() < TICK {
                    continue;
                }
            }
            tended_at = Instant::now();
            self.child.iter_mut().try_for_each(OtherEnd::check)?;
            if board.tend()? && start.is_none() && run.is_ready() {
                start = Some(Instant::now());
                run.start();
                board.stations.iter().for_each(Station::wake);
            }
            self.tell_events(&board)?;
            self.console.progress(|| match start {
                Some(_) => {
                    format!("{} ops appended", HumanCount(run.appended.load(Ordering::Relaxed)))
                }
                None => "making the links".into(),
            });
        }
    }

    fn tell_events(&self, board: &Switchboard) -> anyhow::Result<()> {
        for station in &board.stations {
            while let Some(event) = station.node.next_event(Duration::ZERO) {
                match event {
                    Event::Halted { halt, .. } => return Err(halt.into()),
                    Event::ProducerStopped { reason, .. } => return Err(reason.into()),
                    Event::LinkUp { .. }
                    | Event::LinkDown { error: oncewire::LinkError::ByPeer(_), .. } => {}
                    // The far end's nodes may not be listening yet. A long outage ends the test.
                    Event::LinkFailed { .. } if self.sockets.is_some() => {}
                    event => self.console.say(event),
                }
            }
        }
        Ok(())
    }
}

/// A `serve` on this host, which ends when its stdin does.
struct OtherEnd(Child);

impl OtherEnd {
    fn start(
        address: &str,
        dir: Option<&Path>,
        sockets: Option<&Path>,
        own: &Addresses,
    ) -> anyhow::Result<Self> {
        let mut command = crate::own::command()?;
        command
            .args(["serve", "--child", "--connect", address])
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        command.args(dir.iter().flat_map(|dir| ["--ring".as_ref(), dir.as_os_str()]));
        command.args(sockets.iter().flat_map(|dir| ["--sockets".as_ref(), dir.as_os_str()]));
        let files = [
            ("--cert", own.cert.as_slice()),
            ("--key", own.key.as_slice()),
            ("--ca", &own.ca),
            ("--pin", &own.pin),
        ];
        for (flag, paths) in files {
            command.args(paths.iter().flat_map(|path| [flag.as_ref(), path.as_os_str()]));
        }
        // In a group of its own, so that a Ctrl-C leaves it to send its results.
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        Ok(Self(command.spawn().context("cannot start the other end")?))
    }

    fn check(&mut self) -> anyhow::Result<()> {
        self.0
            .try_wait()?
            .map_or(Ok(()), |status| Err(anyhow::anyhow!("the other end has ended with {status}")))
    }
}

impl Drop for OtherEnd {
    fn drop(&mut self) {
        // It holds nothing worth a clean end: its rings lie in this end's scratch directory.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
