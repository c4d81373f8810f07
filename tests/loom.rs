//! Every interleaving of the two lock-free hand-overs, on the very source that ships.

#![allow(dead_code)]

#[path = "../src/base/doorbell.rs"]
mod doorbell;
#[path = "../src/log/map.rs"]
mod map;

/// Where those two look for their primitives.
mod base {
    pub(crate) use crate::sync;
}

mod sys {
    pub mod memory {
        pub fn prefer_huge_pages(_: &memmap2::MmapRaw) {}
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

use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::doorbell::{Doorbell, FrequentRinger};
use crate::map::{Map, Mapping};
use crate::sync::{Arc, AtomicU64, Ordering};

/// A wake-up that is kept until it is slept on, as an eventfd's is.
#[derive(Default)]
struct Alarm(Mutex<bool>, Condvar);

impl Alarm {
    fn bell(alarm: &Arc<Self>) -> Arc<Doorbell> {
        let alarm = alarm.clone();
        Arc::new(Doorbell::new(move || {
            *alarm.0.lock().unwrap() = true;
            alarm.1.notify_one();
        }))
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
