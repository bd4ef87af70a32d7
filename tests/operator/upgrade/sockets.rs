//! The sockets that pass from one process to the next.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;

use crate::support::client::{Client, ping, read_until_reset};
use crate::support::upgrade::wait_until_exited;
use crate::support::{Load, Sandbox, backend};

#[test]
fn no_connection_or_health_check_fails_through_upgrades_of_both_ends() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve_echo("");
    let client = sandbox.connect(&format!("--to {}", server.address()));
    let (load, is_done) = (Load::on(&[client.address(); 3]), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..20_000).take_while(|_| !is_done.load(Relaxed)) {
                assert!(server.admin("/healthz").starts_with("HTTP/1.1 200"));
            }
        });
        for gateway in [&server, &client].repeat(4) {
            gateway.upgrade();
            load.go_on_for(10);
        }
        is_done.store(true, Relaxed);
    });
    println!("{} connections", load.finish());
    assert_eq!(server.listener(4), server.address());
}

#[test]
fn listeners_on_port_0_keep_their_ports_and_the_file_may_change_with_the_upgrade() {
    let sandbox = Sandbox::new();
    let serve = |listen: &str, to| {
        format!("[[serve]]\nlisten = '{listen}'\nto = '{to}'\npolicy = 'p.toml'\n")
    };
    sandbox.write("p.toml", "extends = 'hybrid'\ndrain = '0s'");
    let (echo, removed) = (backend::echo(), backend::lasting_address().to_string());
    let kept = serve("0", backend::greeter("first")) + &serve("0", backend::greeter("second"));
    sandbox.write("q.toml", format!("{kept}{}", serve(&removed, echo)));
    let gateway = sandbox.start("run q.toml");
    let client = Client::modern(&sandbox);
    let doomed = client.open(gateway.listener(2)).unwrap();

    // The admin port changes only with a new process.
    sandbox.write("q.toml", format!("admin = 0\n{kept}"));
    gateway.upgrade();
    for (index, greeting) in ["first", "second"].into_iter().enumerate() {
        let stream = client.connect(gateway.listener(index)).unwrap();
        assert_eq!(std::io::read_to_string(stream).unwrap(), greeting);
    }
    assert!(gateway.admin("/healthz").ends_with("ok\n"));
    assert!(TcpStream::connect(removed).is_err());
    read_until_reset(doomed);
}

#[test]
fn a_unix_sockets_file_stays_until_the_last_process_stops() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve_echo("");
    let flags = format!("--listen unix:in.sock --admin unix:admin.sock --to {}", server.address());
    let mut gateway = sandbox.start(&format!("connect {flags} --access-log logs.json"));
    let works = || {
        ping(&mut UnixStream::connect(sandbox.path("in.sock")).unwrap()).unwrap();
        let mut admin = UnixStream::connect(sandbox.path("admin.sock")).unwrap();
        admin.write_all(b"GET /healthz HTTP/1.1\r\nHost: admin\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(admin).unwrap().ends_with("ok\n"));
    };
    let middle = gateway.upgrade();
    gateway.upgrade();
    wait_until_exited(middle);
    works();

    // This new process fails when it already has the sockets.
    std::fs::remove_file(sandbox.path("logs.json")).unwrap();
    std::fs::create_dir(sandbox.path("logs.json")).unwrap();
    gateway.fail_to_upgrade();
    works();
    gateway.signal(Signal::TERM);
    assert_eq!(gateway.wait_for_exit(), 0);
    assert!(!sandbox.path("in.sock").exists() && !sandbox.path("admin.sock").exists());
}
