//! Cleartext services to put behind a gateway.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};

use super::PATIENCE;

/// Hands each connection to `handle` on a thread of its own, until the tests end.
pub fn with(handle: impl Fn(TcpStream) + Clone + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (stream, handle) = (stream.unwrap(), handle.clone());
            std::thread::spawn(move || handle(stream));
        }
    });
    address
}

pub fn echo() -> SocketAddr {
    with(|stream| drop(io::copy(&mut &stream, &mut &stream)))
}

/// Says `greeting` and closes.
pub fn greeter(greeting: &'static str) -> SocketAddr {
    with(move |mut stream| drop(stream.write_all(greeting.as_bytes())))
}

/// A service whose connections the test itself drives.
pub struct Manual {
    pub address: SocketAddr,
    accepted: std::sync::mpsc::Receiver<TcpStream>,
}

impl Manual {
    pub fn new() -> Self {
        let (sender, accepted) = std::sync::mpsc::channel();
        Self { address: with(move |stream| drop(sender.send(stream))), accepted }
    }

    pub fn accept(&self) -> TcpStream {
        let stream = self.accepted.recv_timeout(PATIENCE).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    pub fn was_dialled(&self) -> bool {
        self.accepted.try_recv().is_ok()
    }
}

/// A port that refuses connections, and that nothing else can take while the socket lives.
pub fn dead() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// A service that has up to a thousand connections in its backlog, and never takes one.
pub fn silent() -> (Socket, SocketAddr) {
    let (socket, address) = dead();
    socket.listen(1000).unwrap();
    (socket, address)
}

/// An address that stays free while its server restarts: a loopback IP of this process's own,
/// with a port below those that the kernel picks.
pub fn lasting_address() -> SocketAddr {
    static CALLS: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(0);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let port = 20_000 + CALLS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    SocketAddr::from(([127, 128 | high, middle, low], port))
}

/// Answers each HTTP/1.1 request with `body`.
pub fn http(body: String) -> SocketAddr {
    with(move |mut stream| {
        let request = BufReader::new(&stream).lines().map_while(Result::ok);
        request.take_while(|line| !line.is_empty()).for_each(drop);
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        let _ = stream.write_all((head + &body).as_bytes());
    })
}
