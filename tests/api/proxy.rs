//! A TCP proxy on loopback that tampers with what it carries.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

/// Given the number of a connection and a chunk of it, in either direction, it may change the
/// chunk, and says whether the connection goes on.
type Tamper = dyn Fn(usize, &mut Vec<u8>) -> bool + Send + Sync;

pub struct Proxy {
    pub address: SocketAddr,
    is_dropped: Arc<AtomicBool>,
}

impl Proxy {
    pub fn start(
        target: SocketAddr,
        tamper: impl Fn(usize, &mut Vec<u8>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), is_dropped: Arc::default() };
        let (is_dropped, tamper): (_, Arc<Tamper>) = (proxy.is_dropped.clone(), Arc::new(tamper));
        thread::spawn(move || {
            let callers =
                listener.incoming().flatten().take_while(|_| !is_dropped.load(Ordering::SeqCst));
            for (number, caller) in callers.enumerate() {
                let Ok(callee) = TcpStream::connect(target) else { continue };
                let ends = [Arc::new(caller), Arc::new(callee)];
                for (from, to) in
                    [(0, 1), (1, 0)].map(|(from, to)| (ends[from].clone(), ends[to].clone()))
                {
                    let tamper = tamper.clone();
                    thread::spawn(move || carry(&from, &to, |chunk| tamper(number, chunk)));
                }
            }
        });
        proxy
    }
}

/// The end of the stream is offered to `tamper` as an empty chunk, and is passed on only if it agrees.
fn carry(mut from: &TcpStream, mut to: &TcpStream, tamper: impl Fn(&mut Vec<u8>) -> bool) {
    to.set_nodelay(true).unwrap();
    loop {
        let mut chunk = vec![0; 16 << 10];
        let len = from.read(&mut chunk).unwrap_or(0);
        chunk.truncate(len);
        let goes_on = tamper(&mut chunk);
        if len == 0 && !goes_on {
            return;
        }
        if to.write_all(&chunk).is_err() || len == 0 || !goes_on {
            return [from, to].into_iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}
