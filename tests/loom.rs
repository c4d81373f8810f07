//! Every interleaving of the lock-free hand-overs, with every value that weak ordering lets a load see, on the very source that ships.

#![allow(dead_code)]

#[path = "../src/base/doorbell.rs"]
mod doorbell;
#[path = "../src/log/map.rs"]
mod map;
#[path = "../src/base/notifier.rs"]
mod notifier;
#[path = "../src/transport/shm/pipes.rs"]
mod pipes;

/// Where those look for their primitives.
mod base {
    pub(crate) use crate::sync;
}

mod sys {
    pub mod memory {
        pub fn prefer_huge_pages(_: &memmap2::MmapRaw) {}
    }
}

mod proto {
    #[derive(PartialEq)]
    pub enum Side {
        Dialled,
        Accepted,
    }
}

/// Stands in for shared memory. One cell is touched in place of all the bytes of both rings.
mod memory {
    use loom::cell::UnsafeCell;

    use crate::pipes::{MEMORY_LEN, WORD_GAP};
    use crate::sync::{Arc, AtomicU64};

    #[derive(Clone)]
    pub struct SharedMemory(Arc<([[AtomicU64; 4]; 2], UnsafeCell<()>)>);

    impl SharedMemory {
        pub fn new() -> Self {
            Self(Arc::new((Default::default(), UnsafeCell::new(()))))
        }

        pub fn word(&self, offset: usize) -> &AtomicU64 {
            &self.0.0[offset / (MEMORY_LEN / 2)][offset % (MEMORY_LEN / 2) / WORD_GAP]
        }

        pub fn read(&self, _offset: usize, _buf: &mut [u8]) {
            self.0.1.with(|_| ());
        }

        pub fn write(&mut self, _offset: usize, bytes: &[u8]) {
            if !bytes.is_empty() {
                self.0.1.with_mut(|_| ());
            }
        }
    }
}

/// Stands in for the library's module of the same name.
mod sync {
    pub use loom::sync::Arc;
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};

    pub fn has_heavy_fence() -> bool {
        true
    }

    /// Together, the two act as a full fence on each side.
    pub fn heavy_fence() {
        fence(Ordering::SeqCst);
    }
    pub use self::heavy_fence as light_fence;

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::io::IoSlice;

use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::doorbell::{Doorbell, FrequentRinger};
use crate::map::{Map, Mapping};
use crate::notifier::Notifier;
use crate::pipes::{CAPACITY, Pipes};
use crate::sync::{Arc, AtomicU64, Ordering};

/// A wake-up that is kept until it is slept on, as an eventfd's is.
#[derive(Default)]
struct Alarm(Mutex<bool>, Condvar);

impl Alarm {
    fn bell(alarm: &Arc<Self>) -> Arc<Doorbell> {
        let alarm = alarm.clone();
        Arc::new(Doorbell::new(move || alarm.set()))
    }

    fn set(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn sleep(&self) {
        let mut is_set = self.0.lock().unwrap();
        while !std::mem::take(&mut *is_set) {
            is_set = self.1.wait(is_set).unwrap();
        }
    }
}

/// A lost wake-up would show as a deadlock.
#[test]
fn a_sleeper_never_misses_the_work_of_two_ringers() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (alarm, work) = (Arc::new(Alarm::default()), Arc::new(AtomicU64::new(0)));
        let bell = Alarm::bell(&alarm);
        let ringers = [(); 2].map(|()| {
            let (bell, work) = (bell.clone(), work.clone());
            thread::spawn(move || {
                work.fetch_add(1, Ordering::Release);
                bell.ring();
            })
        });
        while bell.park(|| (work.load(Ordering::Acquire) < 2).then(|| alarm.sleep())).is_some() {}
        ringers.into_iter().for_each(|ringer| ringer.join().unwrap());
        assert_eq!(work.load(Ordering::Relaxed), 2);
    });
}

#[test]
fn a_sleeper_never_misses_the_work_of_a_ringer_that_mutes_the_bell() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (alarm, work) = (Arc::new(Alarm::default()), Arc::new(AtomicU64::new(0)));
        let bell = Alarm::bell(&alarm);
        let (mut ringer, done) = (FrequentRinger::new(bell.clone(), 0), work.clone());
        let ringer = thread::spawn(move || {
            for count in 1..=3 {
                done.store(count, Ordering::Release);
                ringer.ring();
            }
        });
        while bell.park(|| (work.load(Ordering::Acquire) < 3).then(|| alarm.sleep())).is_some() {}
        ringer.join().unwrap();
        assert_eq!(work.load(Ordering::Relaxed), 3);
    });
}

#[test]
fn a_busy_thread_is_not_woken() {
    loom::model(|| {
        let alarm = Arc::new(Alarm::default());
        let bell = Alarm::bell(&alarm);
        bell.park(|| ());
        bell.ring();
        assert!(!*alarm.0.lock().unwrap());
    });
}

/// Loom cannot see into a mapping, so each byte has a cell that is touched whenever the byte is.
#[test]
fn a_reader_sees_published_bytes_and_never_races_with_their_reuse() {
    loom::model(|| {
        let (mut writer, map) = Mapping::anonymous(2).unwrap().share(0..0);
        let cells = Arc::new([UnsafeCell::new(()), UnsafeCell::new(())]);
        let shadow = cells.clone();
        let reader = thread::spawn(move || {
            for offset in [0, 2] {
                if let Some(lease) = Map::lease(&map, offset..offset + 1) {
                    shadow[0].with(|_| assert_eq!(lease[0], 10 + offset as u8));
                }
            }
        });
        for offset in 0..3 {
            if writer.room() == 0 && !writer.reclaim(1) {
                break;
            }
            cells[offset % 2].with_mut(|_| writer.spare(1)[0] = 10 + offset as u8);
            writer.publish(1);
        }
        reader.join().unwrap();
    });
}

#[test]
fn a_reader_never_races_with_a_writer_that_rewinds_and_writes_again() {
    loom::model(|| {
        let (mut writer, map) = Mapping::anonymous(2).unwrap().share(0..0);
        let cell = Arc::new(UnsafeCell::new(()));
        cell.with_mut(|_| writer.spare(1)[0] = 10);
        writer.publish(1);
        let shadow = cell.clone();
        let reader = thread::spawn(move || {
            if let Some(lease) = Map::lease(&map, 0..1) {
                shadow.with(|_| assert!(lease[0] >= 10));
            }
        });
        if writer.rewind(0) {
            cell.with_mut(|_| writer.spare(1)[0] = 11);
            writer.publish(1);
        }
        reader.join().unwrap();
    });
}

#[test]
fn a_notifier_wakes_its_party_again_for_work_that_it_may_not_have_seen() {
    struct AlarmWaker(Alarm);

    impl std::task::Wake for AlarmWaker {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.set();
        }
    }

    loom::model(|| {
        let (notifier, work) = (Notifier::new(), Arc::new(AtomicU64::new(0)));
        let alarm = std::sync::Arc::new(AlarmWaker(Alarm::default()));
        notifier.attach(alarm.clone().into());
        let (notified, done) = (notifier.clone(), work.clone());
        let worker = thread::spawn(move || {
            for count in 1..=2 {
                done.store(count, Ordering::Relaxed);
                notified.notify();
            }
        });
        loop {
            notifier.clear();
            if work.load(Ordering::Relaxed) == 2 {
                break;
            }
            alarm.0.sleep();
        }
        worker.join().unwrap();
    });
}

/// The writer fills the ring and then needs room, so each end has to wake the other.
#[test]
fn the_ends_of_a_shared_memory_link_lose_no_wake_up_and_never_race() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let memory = memory::SharedMemory::new();
        let mut writer = Pipes::new(memory.clone(), proto::Side::Dialled);
        let mut reader = Pipes::new(memory, proto::Side::Accepted);
        let alarms = Arc::new([Alarm::default(), Alarm::default()]);
        let theirs = alarms.clone();
        let reading = thread::spawn(move || {
            let (mut buffer, mut left) = (vec![0; CAPACITY], CAPACITY + 1);
            while left > 0 {
                let mut len = reader.read(&mut buffer).unwrap();
                if len == 0 {
                    reader.await_input();
                    len = reader.read(&mut buffer).unwrap();
                }
                match len {
                    0 => theirs[0].sleep(),
                    _ if reader.take_sleeping_writer() => theirs[1].set(),
                    _ => {}
                }
                left -= len;
            }
        });
        for bytes in [vec![0; CAPACITY], vec![0]] {
            while writer.write(&[IoSlice::new(&bytes)]).unwrap() == 0 {
                writer.await_room();
                if writer.write(&[IoSlice::new(&bytes)]).unwrap() > 0 {
                    break;
                }
                alarms[1].sleep();
            }
            if writer.take_sleeping_reader() {
                alarms[0].set();
            }
        }
        reading.join().unwrap();
    });
}
