//! Relays, one of which counts the TCP payload that passes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::backend;

pub struct Counter {
    pub address: SocketAddr,
    bytes: Arc<[AtomicUsize; 2]>,
}

impl Counter {
    pub fn before(server: SocketAddr) -> Self {
        let bytes = Arc::<[AtomicUsize; 2]>::default();
        let counts = bytes.clone();
        let address = backend::with(move |client| carry(&client, server, &counts));
        Self { address, bytes }
    }

    /// Up and down, since the last call.
    pub fn take(&self) -> [f64; 2] {
        self.bytes.each_ref().map(|bytes| bytes.swap(0, Ordering::SeqCst) as f64)
    }
}

/// Returns once both directions have ended.
pub fn carry(client: &TcpStream, server: SocketAddr, counts: &[AtomicUsize; 2]) {
    let server = TcpStream::connect(server).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| pass(client, &server, &counts[0]));
        pass(&server, client, &counts[1]);
    });
}

/// Sends `first` and then relays, until either end closes.
pub fn splice(first: &[u8], mut near: &TcpStream, to: SocketAddr) {
    let mut far = &TcpStream::connect(to).unwrap();
    [near, far].iter().for_each(|stream| drop(stream.set_nodelay(true)));
    let _ = far.write_all(first);
    std::thread::scope(|scope| {
        scope.spawn(move || (io::copy(&mut near, &mut far), far.shutdown(Shutdown::Both)));
        let _ = (io::copy(&mut far, &mut near), near.shutdown(Shutdown::Both));
    });
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, count: &AtomicUsize) {
    let mut buffer = [0; 16_384];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        count.fetch_add(length, Ordering::SeqCst);
        let _ = to.write_all(&buffer[..length]);
    }
    let _ = to.shutdown(Shutdown::Write);
}
