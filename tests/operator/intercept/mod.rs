//! Sidecars that take traffic from unchanged programs.

mod files;
mod orders;
mod sidecars;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::support::hosts::{Host, shell};
use crate::support::{PATIENCE, Sandbox};

/// A service that echoes, on both of a host's addresses.
struct Service {
    addresses: [SocketAddr; 2],
    callers: Arc<Mutex<Vec<SocketAddr>>>,
}

impl Service {
    fn on(host: &Host, port: u16) -> Self {
        let listener = host.run(|| TcpListener::bind(("::", port)).unwrap());
        let callers = Arc::<Mutex<Vec<_>>>::default();
        let seen = callers.clone();
        std::thread::spawn(move || {
            while let Ok((stream, caller)) = listener.accept() {
                seen.lock().unwrap().push(caller);
                std::thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        Self { addresses: host.port(port), callers }
    }

    fn callers(&self) -> Vec<String> {
        self.callers.lock().unwrap().iter().map(|one| one.ip().to_canonical().to_string()).collect()
    }
}

fn ping(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"a secret")?;
    let mut answer = [0; 8];
    stream.read_exact(&mut answer)?;
    if &answer == b"a secret" { Ok(()) } else { Err(io::Error::other("another answer")) }
}

fn open(from: &Host, to: SocketAddr) -> io::Result<TcpStream> {
    let stream = from.run(|| TcpStream::connect(to))?;
    ping(&stream).map(|()| stream)
}

/// A PATH whose `nft` fails on every script while the file `refuse` exists. It first makes the file
/// `asked`, and waits for the file `answer`.
fn nft_that_refuses(sandbox: &Sandbox) -> String {
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in *--file*) if [ -e refuse ]; then\n\
         touch asked; for _ in $(seq 3000); do [ -e answer ] && break; sleep 0.01; done\n\
         echo 'Error: no room' >&2; exit 1\nfi; esac\nexec {} \"$@\"",
        shell("command -v nft").trim()
    );
    sandbox.write("bin/nft", script);
    shell(&format!("chmod +x {}", sandbox.path("bin/nft").display()));
    format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap())
}
