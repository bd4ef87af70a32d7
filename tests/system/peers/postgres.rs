//! A scratch PostgreSQL server that asks for a SCRAM password, and its clients.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use socket2::Socket;

use super::certificates::{Chain, FOR_LOCALHOST, P256};
use super::{Process, Report, running_as_root};
use crate::support::{Sandbox, backend};

pub const PASSWORD: &str = "correct-horse";

pub struct Postgres {
    pub address: SocketAddr,
    pub process: Process,
    chain: Chain,
    folder: Sandbox,
    settings: String,
    is_running: bool,
    _reserved_port: Socket,
}

impl Postgres {
    /// `ssl` is the server's setting of that name.
    pub fn start(ssl: &str) -> Self {
        Self::start_at(Ipv4Addr::LOCALHOST, ssl)
    }

    /// Any other address than loopback is for a test that has a network of its own.
    pub fn start_at(ip: Ipv4Addr, ssl: &str) -> Self {
        let folder = Sandbox::new();
        let names = format!("-addext subjectAltName=DNS:localhost,IP:{ip}");
        let names = if ip.is_loopback() { FOR_LOCALHOST } else { &names };
        let chain = Chain::new(&folder, P256.name, [P256; 3], names);
        folder.write("password", PASSWORD);
        folder.write("hba.conf", "host all all all scram-sha-256");
        if running_as_root() && !is_only_user() {
            Process::run(folder.command("chown", "-R postgres: .")).assert_success();
        }
        let cluster = "-D data -U tester --auth scram-sha-256 --pwfile password --no-sync";
        Process::run(as_owner(&folder, "initdb", cluster)).assert_success();

        // PostgreSQL can't pick a free port. It can share one that is bound but not listening.
        let (reserved_port, address) = backend::dead();
        reserved_port.set_reuse_address(true).unwrap();
        let (port, name) = (address.port(), &chain.name);
        let key_file = folder.path(&format!("{name}.key"));
        std::fs::set_permissions(key_file, PermissionsExt::from_mode(0o600)).unwrap();
        let address = SocketAddr::from((ip, port));
        let hba = if ip.is_loopback() { "" } else { "--hba_file=hba.conf" };
        let settings = format!(
            "-D data -h {ip} {hba} -p {port} --unix_socket_directories= --fsync=off --ssl={ssl} \
             --ssl_cert_file=../{name}.chain --ssl_key_file=../{name}.key \
             --ssl_ecdh_curve=prime256v1 --log_connections=on"
        );
        let process = launch(&folder, &settings);
        Self {
            address,
            process,
            chain,
            folder,
            settings,
            is_running: true,
            _reserved_port: reserved_port,
        }
    }

    /// Cuts its clients off, and keeps its data.
    pub fn stop(&mut self) {
        self.process.signal(Signal::INT);
        self.is_running = false;
        self.process.finish().assert_success();
    }

    /// On the same address.
    pub fn start_again(&mut self) {
        self.process = launch(&self.folder, &self.settings);
        self.is_running = true;
    }

    /// A streaming replica of this server.
    pub fn standby(&self) -> Self {
        let folder = Sandbox::new();
        if running_as_root() {
            Process::run(folder.command("chown", "-R postgres: .")).assert_success();
        }
        let copy = format!(
            "-D data --write-recovery-conf --checkpoint fast --no-sync --dbname {}",
            self.url()
        );
        Process::run(as_owner(&folder, "pg_basebackup", &copy)).assert_success();
        let (reserved_port, address) = backend::dead();
        reserved_port.set_reuse_address(true).unwrap();
        let settings = format!(
            "-D data -h 127.0.0.1 -p {} --unix_socket_directories= --fsync=off",
            address.port()
        );
        let mut process = Process::spawn(as_owner(&folder, "postgres", &settings));
        process.wait_for("ready to accept read-only connections");
        let chain = Chain::new(&folder, P256.name, [P256; 3], FOR_LOCALHOST);
        Self {
            address,
            process,
            chain,
            folder,
            settings,
            is_running: true,
            _reserved_port: reserved_port,
        }
    }

    pub fn promote(&mut self) {
        Process::run(psql(&self.folder, self.address, "", "SELECT pg_promote()")).assert_success();
    }

    /// With no checkpoint and no goodbye.
    pub fn crash(&mut self) {
        self.process.signal(Signal::QUIT);
        self.is_running = false;
        self.process.finish();
    }

    /// PgBouncer in front of it, set to change servers as often as it can.
    pub fn behind_pgbouncer(&self, pool_mode: &str) -> (Process, String) {
        let (address, port) = (backend::lasting_address(), self.address.port());
        let size = if pool_mode == "session" { 20 } else { 2 };
        self.folder.write("users.txt", format!("\"tester\" \"{PASSWORD}\"\n"));
        self.folder.write("pgbouncer.ini", format!(
        "[databases]\npostgres = host=127.0.0.1 port={port}\n[pgbouncer]\nlisten_addr = {}\nlisten_port = {}\n\
         unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users.txt\npool_mode = {pool_mode}\n\
         default_pool_size = {size}\nserver_round_robin = 1\n",
        address.ip(), address.port()
    ));
        let mut process =
            Process::spawn(as_owner(&self.folder, "/usr/sbin/pgbouncer", "pgbouncer.ini"));
        process.wait_for("process up");
        (process, format!("postgres://tester:{PASSWORD}@{address}/postgres"))
    }

    pub fn url(&self) -> String {
        format!("postgres://tester:{PASSWORD}@{}/postgres", self.address)
    }

    /// SQL that puts every table back as it is now.
    pub fn dump(&self) -> String {
        self.run_client("pg_dump", "--clean --if-exists --file dump.sql").assert_success();
        self.folder.read("dump.sql")
    }

    pub fn restore(&self, dump: &str) {
        self.folder.write("restore.sql", dump);
        let flags = "--no-psqlrc --set ON_ERROR_STOP=1 --single-transaction --file restore.sql";
        // Its locks can cross those of a running control plane. PostgreSQL then rolls either back.
        let tries = (0..5).map(|_| self.run_client("psql", flags));
        let mut tries = tries.filter(|report| !report.output.contains("deadlock detected"));
        tries.next().expect("every try met a deadlock").assert_success();
    }

    fn run_client(&self, name: &str, flags: &str) -> Report {
        let mut client = self.folder.command(program(name), flags);
        client.env_clear().args(["--dbname", &self.url()]);
        Process::run(client)
    }

    /// The root of the certificate that it presents with `ssl` on.
    pub fn root_pem(&self) -> String {
        self.folder.read(&self.chain.root_file())
    }
}

impl Drop for Postgres {
    /// Killing it would leave its workers and shared memory behind.
    fn drop(&mut self) {
        if self.is_running {
            self.process.signal(Signal::QUIT);
            self.process.finish();
        }
    }
}

/// psql with one query. `options` are libpq's, and override the usual ones.
pub fn psql(sandbox: &Sandbox, server: SocketAddr, options: &str, query: &str) -> Command {
    let mut psql = psql_session(sandbox, server, options);
    psql.args(["--command", query]);
    psql
}

/// psql that takes its queries on standard input.
pub fn psql_session(sandbox: &Sandbox, server: SocketAddr, options: &str) -> Command {
    let connection = format!(
        "host=localhost hostaddr={} port={} dbname=postgres user=tester password={PASSWORD} {options}",
        server.ip(),
        server.port()
    );
    let mut psql = sandbox.command(program("psql"), "--no-psqlrc --no-align --tuples-only");
    psql.env_clear().env("HOME", sandbox.path("user")).arg(connection);
    psql
}

fn launch(folder: &Sandbox, settings: &str) -> Process {
    let mut process = Process::spawn(as_owner(folder, "postgres", settings));
    process.wait_for("ready to accept connections");
    process
}

/// PostgreSQL refuses to run as root, so it runs as whoever owns the folder.
fn as_owner(folder: &Sandbox, name: &str, arguments: &str) -> Command {
    if is_only_user() {
        let mut command = folder.command("/usr/bin/unshare", "--map-user=1 --map-group=1");
        command.env_clear().arg(program(name)).args(arguments.split_whitespace());
        return command;
    }
    let mut command = folder.command(program(name), arguments);
    command.env_clear();
    if running_as_root() {
        let owner = folder.path(".").metadata().unwrap();
        command.uid(owner.uid()).gid(owner.gid());
    }
    command
}

/// As in `in_own_network`, where there is no other user to change to.
fn is_only_user() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap();
    map.split_whitespace().nth(2) == Some("1")
}

/// From the newest server that Debian's packages have installed.
fn program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let folders = versions.map(|version| version.unwrap().path().join("bin"));
    let newest = folders.filter(|folder| folder.join("initdb").exists()).max();
    newest.expect("PostgreSQL isn't installed; run scripts/ci/system-tests").join(name)
}
