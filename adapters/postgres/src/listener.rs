//! The thread that wakes an outbox, for as long as the producer's lock is held.
//!
//! Transactions that `NOTIFY` commit one at a time, which would slow a busy application down. So the
//! table's trigger notifies only while this thread holds the lock [`ASLEEP`]. When it finds that
//! writers overlap, it lets go of that lock and wakes the outbox by a timer instead. A writer that
//! did not notify shares the lock until it has committed, so the thread cannot fall asleep on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use oncewire::Fault;
use oncewire::source::Opened;
use oncewire_sql::database::{Lock, MAX_SILENCE};
use postgres::Client;
use postgres::fallible_iterator::FallibleIterator;
use postgres::types::Type;

use crate::keys::{self, ASLEEP, NOTIFYING};
use crate::server::Postgres;

/// How often the outbox is woken while the thread is awake, and after how many times it tries to sleep.
const TICK: Duration = Duration::from_millis(2);
const TICKS_AWAKE: u32 = 10;
/// How soon it notices that the lock has been let go, and tries again after a failure.
const PAUSE: Duration = Duration::from_millis(250);
const CHECK_GAP: Duration = Duration::from_secs(1);

/// The thread ends when this is dropped.
pub struct Listener(Arc<Findings>);

#[derive(Default)]
struct Findings {
    is_awake: AtomicBool,
    /// What the outbox's own connection waits for.
    wait: Mutex<Option<&'static str>>,
}

struct Watch {
    producer: String,
    /// The server's process of the outbox's own connection.
    outbox_pid: i32,
    waker: Waker,
    findings: Weak<Findings>,
}

impl Listener {
    pub fn spawn(
        database: Postgres,
        producer: &str,
        outbox_pid: i32,
        waker: Waker,
    ) -> Result<Self, Fault> {
        let shared = Arc::new(Findings::default());
        let findings = Arc::downgrade(&shared);
        let watch = Watch { producer: producer.into(), outbox_pid, waker, findings };
        oncewire::spawn_helper("oncewire-listen", move || {
            while watch.findings.strong_count() > 0 {
                // The outbox's own polling makes up for what is missed, and it reports a lost server.
                let _ = database.client().and_then(|mut client| watch.listen(&mut client));
                watch.set_awake(false);
                thread::sleep(PAUSE);
            }
        })?;
        Ok(Self(shared))
    }
}

impl Lock for Listener {
    fn is_polled(&self) -> bool {
        self.0.is_awake.load(Ordering::Acquire)
    }

    fn explain_waits(&self, opened: Opened) -> Opened {
        let findings = Arc::downgrade(&self.0);
        opened.explain_waits(move || findings.upgrade()?.wait.lock().ok()?.map(String::from))
    }
}

impl Watch {
    fn listen(&self, client: &mut Client) -> Result<(), Fault> {
        client.batch_execute("LISTEN oncewire")?;
        let (mut is_asleep, mut checked) = (false, Instant::now());
        while self.findings.strong_count() > 0 && !client.is_closed() {
            is_asleep = if is_asleep { self.sleep(client)? } else { self.tick(client)? };
            if checked.elapsed() >= CHECK_GAP {
                self.check(client, is_asleep)?;
                checked = Instant::now();
            }
        }
        Ok(())
    }

    /// Waits for a notification. Returns whether it is still asleep.
    fn sleep(&self, client: &mut Client) -> Result<bool, Fault> {
        let Some(first) = client.notifications().timeout_iter(PAUSE).next()? else {
            return Ok(true);
        };
        let rest: Vec<_> = client.notifications().iter().collect()?;
        // The trigger of the first revision names no producer.
        let is_ours = |name: &str| name == self.producer || name.is_empty();
        if !rest.iter().chain([&first]).any(|hint| is_ours(hint.payload())) {
            return Ok(true);
        }
        self.waker.wake_by_ref();
        if self.call(client, "pg_try_advisory_xact_lock", NOTIFYING)? {
            return Ok(true);
        }
        self.call(client, "pg_advisory_unlock", ASLEEP)?;
        self.wake_by_timer();
        Ok(false)
    }

    /// Falls asleep if no writer is under way, or else wakes the outbox for a while. Returns whether it sleeps.
    fn tick(&self, client: &mut Client) -> Result<bool, Fault> {
        client.notifications().iter().count()?;
        let is_asleep = self.call(client, "pg_try_advisory_lock", ASLEEP)?;
        if is_asleep {
            self.set_awake(false);
            self.waker.wake_by_ref();
        } else {
            self.wake_by_timer();
        }
        Ok(is_asleep)
    }

    fn wake_by_timer(&self) {
        self.set_awake(true);
        for _ in 0..TICKS_AWAKE {
            thread::sleep(TICK);
            self.waker.wake_by_ref();
        }
    }

    fn set_awake(&self, is_awake: bool) {
        if let Some(findings) = self.findings.upgrade() {
            findings.is_awake.store(is_awake, Ordering::Release);
        }
    }

    fn call(&self, client: &mut Client, function: &str, key: &str) -> Result<bool, Fault> {
        let sql = format!("SELECT {function}({key})");
        Ok(client.query_typed_one(&sql, &[(&self.producer, Type::TEXT)])?.try_get(0)?)
    }

    /// Notes what the outbox waits for. A predecessor's listener may be frozen in its sleep, which
    /// keeps the writers notifying.
    fn check(&self, client: &mut Client, is_asleep: bool) -> Result<(), Fault> {
        let sql = "SELECT 1 FROM pg_stat_get_activity($1) WHERE wait_event = 'SyncRep'";
        let wait = client.query_typed_opt(sql, &[(&self.outbox_pid, Type::INT4)])?.map(|_| {
            "its commit waits for a synchronous standby: bring one back, or change synchronous_standby_names"
        });
        if let Some(findings) = self.findings.upgrade()
            && let Ok(mut noted) = findings.wait.lock()
        {
            *noted = wait;
        }
        if !is_asleep {
            let condition = format!("key = {ASLEEP} AND mode = 'ExclusiveLock'");
            keys::evict(client, &condition, &self.producer, MAX_SILENCE)?;
        }
        Ok(())
    }
}
