//! Aeron over UDP, with a media driver in each process, as there would be one on each host.
//!
//! The driver has one thread of its own, or the application's thread invokes it. Whoever is idle
//! yields, unless the contender is one that spins: on few cores, such threads starve each other.
//!
//! Over `aeron:ipc` there is one driver, which the sender invokes. No message goes through it.

use std::cell::Cell;
use std::ffi::CString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rusteron_client::{
    AeronAsyncDestination, AeronContext, AeronExclusivePublication, AeronFragmentClosureAssembler,
    AeronSubscription, Handlers,
};
use rusteron_media_driver::{AeronDriver, AeronDriverContext};

use super::{Client, let_messages_gather};
use crate::case::Case;
use crate::contender::Contender;
use crate::script::Burst;
use crate::seat::{Role, Seat};
use crate::trial::Trial;

const FRAGMENTS_PER_POLL: usize = 1024;
/// An invoked driver runs once in so many bytes, which is what it sends at a time.
const BYTES_PER_INVOCATION: usize = 60 << 10;
const VETH_BYTES_PER_INVOCATION: usize = 22 << 10;
/// Over `aeron:ipc` it would only hold up the next look, so it runs once in so many that find nothing.
const IPC_LOOKS_PER_INVOCATION: u32 = 256;

pub struct Aeron {
    publication: Option<AeronExclusivePublication>,
    subscription: Option<AeronSubscription>,
    assembler: AeronFragmentClosureAssembler,
    _client: rusteron_client::Aeron,
    driver: Driver,
    uninvoked: usize,
    bytes_per_invocation: usize,
    is_ipc_stream: bool,
}

struct Driver {
    /// `None` if it has a thread, or is in the other process.
    invoked: Option<AeronDriver>,
    contender: Contender,
    looks: Cell<u32>,
}

/// Fails if the kernel would cut its socket buffers short, which would cripple it.
pub fn version() -> Result<String> {
    for (limit, setting) in
        [("rmem_max", "AERON_SOCKET_SO_RCVBUF"), ("wmem_max", "AERON_SOCKET_SO_SNDBUF")]
    {
        let most: u64 =
            std::fs::read_to_string(format!("/proc/sys/net/core/{limit}"))?.trim().parse()?;
        ensure!(
            most >= 2 << 20 || std::env::var_os(setting).is_some(),
            "it needs larger socket buffers: run sysctl -w net.core.rmem_max=2097152 net.core.wmem_max=2097152"
        );
    }
    Ok(format!("Aeron {}", rusteron_client::Aeron::version_text()))
}

/// The driver's settings. One that is in the environment already is left as it is.
pub fn environment(trial: &Trial) -> Vec<(&'static str, &'static str)> {
    let (mtu, datagrams) = if trial.hosts.is_some() { ("1472", "16") } else { ("65504", "4") };
    let settings = [
        (
            "AERON_THREADING_MODE",
            if trial.contender == Contender::Aeron { "SHARED" } else { "INVOKER" },
        ),
        ("AERON_SHARED_IDLE_STRATEGY", "yield"),
        ("AERON_COUNTERS_BUFFER_LENGTH", "1m"),
        ("AERON_MTU_LENGTH", mtu),
        ("AERON_NETWORK_PUBLICATION_MAX_MESSAGES_PER_SEND", datagrams),
        ("AERON_RECEIVER_IO_VECTOR_CAPACITY", datagrams),
        ("AERON_SENDER_IO_VECTOR_CAPACITY", datagrams),
        ("AERON_IPC_MTU_LENGTH", "65504"),
        ("AERON_IPC_TERM_BUFFER_LENGTH", "4m"),
        ("AERON_TERM_BUFFER_LENGTH", "4m"),
        ("AERON_TERM_BUFFER_SPARSE_FILE", "false"),
        ("AERON_SOCKET_SO_SNDBUF", "2m"),
        ("AERON_SOCKET_SO_RCVBUF", "2m"),
        // The windows of all its producers must fit a consumer's socket, or datagrams are dropped.
        ("AERON_RCV_INITIAL_WINDOW_LENGTH", if trial.case.producers() > 1 { "512k" } else { "2m" }),
    ];
    settings.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()).collect()
}

impl Driver {
    /// Does the driver's work, if it is invoked. Yields if there was none.
    fn idle(&self) -> Result<()> {
        if self.contender == Contender::AeronIpc {
            self.looks.set((self.looks.get() + 1) % IPC_LOOKS_PER_INVOCATION);
        }
        let yields = matches!(self.contender, Contender::Aeron | Contender::AeronInvoker);
        if self.looks.get() == 0 && self.invoke()? == 0 && yields {
            std::thread::yield_now();
        }
        Ok(())
    }

    fn invoke(&self) -> Result<i32> {
        Ok(self.invoked.as_ref().map_or(Ok(0), AeronDriver::main_do_work)?)
    }

    fn until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            match attempt()? {
                Some(found) => return Ok(found),
                None => self.idle()?,
            }
        }
    }
}

impl Client for Aeron {
    fn open(seat: &Seat) -> Result<Self> {
        let (contender, own_name) =
            (seat.trial.contender, format!("{:?}-{}", seat.role, seat.number));
        let is_ipc = contender == Contender::AeronIpc;
        let dir = seat.trial.memory_dir.join(if is_ipc { "driver" } else { &own_name });
        let (dir, context) =
            (CString::new(dir.into_os_string().into_encoded_bytes())?, AeronDriverContext::new()?);
        context.set_dir(&dir)?;
        let invoked = if contender == Contender::Aeron {
            AeronDriver::launch_embedded(context, false);
            None
        } else if is_ipc && seat.is_listener() {
            None
        } else {
            let driver = AeronDriver::new(&context)?;
            driver.start(true)?;
            Some(driver)
        };
        let driver = Driver { invoked, contender, looks: Cell::new(0) };
        driver.invoke()?;
        let context = AeronContext::new()?;
        context.set_dir(&dir).and(context.set_pre_touch_mapped_memory(true))?;
        let client = rusteron_client::Aeron::new(&context)?;
        client.start()?;

        let channel = |number| match is_ipc {
            true => CString::new("aeron:ipc"),
            false => CString::new(format!("aeron:udp?endpoint={}", seat.address(number))),
        };
        let stream = |is_echo: bool| 1 + i32::from(is_echo);
        let (case, mut publication, mut subscription) = (seat.trial.case, None, None);
        if seat.role != Role::Producer {
            let own = if seat.role == Role::Pinger { 1 } else { seat.number };
            let adding = client.async_add_subscription(
                &channel(own)?,
                stream(seat.role == Role::Pinger),
                Handlers::NONE,
                Handlers::NONE,
            )?;
            subscription = Some(driver.until(|| Ok(adding.poll()?))?);
        }
        if seat.role != Role::Consumer {
            let uri = match case {
                // One publication to many destinations, at the pace of the slowest.
                Case::Stream { consumers: count @ 2.., .. } => {
                    CString::new(format!("aeron:udp?control-mode=manual|fc=min,g:/{count}"))?
                }
                _ => channel(usize::from(seat.role == Role::Echoer))?,
            };
            let adding =
                client.async_add_exclusive_publication(&uri, stream(seat.role == Role::Echoer))?;
            let added = driver.until(|| Ok(adding.poll()?))?;
            for number in (0..case.consumers()).filter(|_| case.consumers() > 1) {
                let adding =
                    AeronAsyncDestination::aeron_exclusive_publication_async_add_destination(
                        &client,
                        &added,
                        &channel(number)?,
                    )?;
                driver.until(|| {
                    Ok((adding.aeron_exclusive_publication_async_destination_poll()? > 0)
                        .then_some(()))
                })?;
            }
            driver.until(|| Ok(added.is_connected().then_some(())))?;
            publication = Some(added);
        }
        if let Some(subscription) = &subscription {
            driver.until(|| {
                Ok((subscription.image_count()? as usize == case.producers()).then_some(()))
            })?;
        }
        let assembler = AeronFragmentClosureAssembler::new()?;
        let bytes_per_invocation = if seat.trial.hosts.is_some() {
            VETH_BYTES_PER_INVOCATION
        } else {
            BYTES_PER_INVOCATION
        };
        Ok(Self {
            publication,
            subscription,
            assembler,
            _client: client,
            driver,
            uninvoked: 0,
            bytes_per_invocation,
            is_ipc_stream: is_ipc && matches!(case, Case::Stream { .. }),
        })
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<()> {
        let publication = self.publication.as_ref().context("this seat has no output")?;
        for message in burst {
            while let Err(error) = publication.offer(message) {
                if !error.is_retryable() {
                    return Err(anyhow!(error));
                }
                self.driver.idle()?;
            }
            self.uninvoked += 32 + message.len();
            if self.uninvoked >= self.bytes_per_invocation {
                self.uninvoked = 0;
                self.driver.invoke()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.driver.contender != Contender::AeronIpc {
            self.uninvoked = 0;
            self.driver.invoke()?;
        }
        Ok(())
    }

    fn rest(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        match self.driver.invoked {
            Some(_) => self.driver.until(|| Ok((start.elapsed() >= time).then_some(())))?,
            None => std::thread::sleep(time),
        }
        Ok(())
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8])) -> Result<()> {
        let subscription = self.subscription.as_ref().context("this seat has no input")?;
        let (assembler, each) = (&mut self.assembler, &mut each);
        self.driver.until(|| {
            let fragments = assembler.poll(
                subscription,
                each,
                |each, message, _| each(message),
                FRAGMENTS_PER_POLL,
            )?;
            if self.is_ipc_stream && (fragments as usize) < FRAGMENTS_PER_POLL {
                let_messages_gather();
            }
            Ok((fragments > 0).then_some(()))
        })
    }
}
