//! Runs a program as several processes, each in a role, and kills them at random.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::{Volume, lasting_address};

/// The processes are killed when this is dropped.
pub struct Troupe {
    dir: PathBuf,
    addresses: Vec<String>,
    children: Vec<Option<Child>>,
    pub rng: fastrand::Rng,
}

impl Troupe {
    /// In one of the processes: its number, the directory, and an address for each of them.
    pub fn role() -> Option<(usize, PathBuf, Vec<String>)> {
        let mut args = std::env::args().skip(1);
        args.next().filter(|flag| flag == "--as")?;
        // It ends with its parent, however that ends.
        std::thread::spawn(|| std::process::exit(std::io::stdin().read(&mut [0]).map_or(1, |_| 0)));
        Some((args.next()?.parse().ok()?, args.next()?.into(), args.collect()))
    }

    pub fn start(count: usize, dir: &Path) -> Self {
        let (addresses, children) = (0..count).map(|_| (lasting_address(), None)).unzip();
        let mut troupe =
            Self { dir: dir.into(), addresses, children, rng: fastrand::Rng::with_seed(1) };
        (0..count).for_each(|number| troupe.revive(number));
        troupe
    }

    pub fn revive(&mut self, number: usize) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--as", &number.to_string()]).arg(&self.dir).args(&self.addresses);
        self.children[number] = Some(command.stdin(Stdio::piped()).spawn().unwrap());
    }

    /// With SIGKILL.
    pub fn kill(&mut self, number: usize) {
        if let Some(mut child) = self.children[number].take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    /// Ends one as a loss of power would. Its files must be on that volume.
    pub fn cut_power(&mut self, number: usize, volume: &Volume) {
        self.children[number].take().iter_mut().for_each(|child| volume.cut_power(child));
    }

    /// Fails if one has ended by itself.
    pub fn check(&mut self) {
        for child in self.children.iter_mut().flatten() {
            assert_eq!(child.try_wait().unwrap(), None, "a process has failed");
        }
    }

    /// Lets them run for a random moment, and picks one.
    pub fn pick(&mut self) -> usize {
        std::thread::sleep(Duration::from_micros(self.rng.u64(..100_000)));
        self.check();
        self.rng.usize(..self.children.len())
    }

    pub fn freeze_at_random(&mut self, time: Duration) {
        let victim = self.pick();
        let pid = Pid::from_child(self.children[victim].as_ref().unwrap());
        kill_process(pid, Signal::STOP).unwrap();
        std::thread::sleep(time);
        kill_process(pid, Signal::CONT).unwrap();
    }

    pub fn kill_at_random(&mut self, kills: usize) {
        for _ in 0..kills {
            let victim = self.pick();
            self.kill(victim);
            self.revive(victim);
        }
    }
}

impl Drop for Troupe {
    fn drop(&mut self) {
        (0..self.children.len()).for_each(|number| self.kill(number));
    }
}
