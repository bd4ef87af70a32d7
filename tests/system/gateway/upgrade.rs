//! psql and a real PostgreSQL, while both gateways between them are upgraded.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::process::Signal;

use crate::peers::Process;
use crate::peers::postgres::{Postgres, psql, psql_session};
use crate::support::ca::{CLIENT_NAME, QUICK_ROOT, presenting, sandbox_with_ca};
use crate::support::{Fleet, Gateway, Sandbox, eventually};

/// Stops the other clients, also when a test fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Gives a psql that is still on the first two processes, in a second transaction.
fn upgrade_twice_in_a_transaction(sandbox: &Sandbox, serve: &Gateway, tunnel: &Gateway) -> Process {
    let count_rows = || {
        let query = psql(sandbox, tunnel.address(), "", "select count(*) from t");
        Process::run(query).assert_success().output.clone()
    };
    let mut session = Process::spawn(psql_session(sandbox, tunnel.address(), ""));
    session.type_line(
        "drop table if exists t; create table t (n int); begin; insert into t values (0);",
    );
    session.wait_for("INSERT 0 1");

    let (logins, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_done);
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    assert_eq!(count_rows(), "0\n");
                    logins.fetch_add(1, Relaxed);
                }
            });
        }
        for (index, gateway) in [serve, tunnel, serve, tunnel].into_iter().enumerate() {
            gateway.upgrade();
            session.type_line("insert into t values (1);");
            session.wait_for_times(index + 2, "INSERT 0 1");
            let goal = logins.load(Relaxed) + 4;
            eventually("more clients log in", || logins.load(Relaxed) >= goal);
        }
    });
    println!("{} other logins", logins.into_inner());
    session.type_line("commit; begin; select 'still ' || 'here';");
    session.wait_for("still here");
    assert_eq!(count_rows(), "5\n");
    session
}

/// PostgreSQL must see the session end while psql is silent.
fn assert_closed(sandbox: &Sandbox, database: &Postgres, mut session: Process) {
    eventually("the transaction has ended", || {
        let open = "select count(*) from pg_stat_activity where state = 'idle in transaction'";
        Process::run(psql(sandbox, database.address, "", open)).assert_success().output == "0\n"
    });
    session.type_line("select 1;");
    session.finish().assert_failure().assert_says("connection to server was lost");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_transaction_survives_two_upgrades_and_a_crl_still_closes_it() {
    let database = Postgres::start("off");
    for link in ["", "--link"] {
        let sandbox = sandbox_with_ca(QUICK_ROOT);
        let both = format!("--protocol postgres {link} --crl ca/crl.pem");
        let clients = format!("--client-ca ca/root.crt --allow {CLIENT_NAME}");
        let to = database.address;
        let serve = sandbox.serve(&format!("{both} --to {to} {clients} {}", presenting("server")));
        let server = format!("--to {} --ca ca/root.crt --server-name localhost", serve.address());
        let tunnel = sandbox.connect(&format!("{both} {server} {}", presenting("client")));

        let session = upgrade_twice_in_a_transaction(&sandbox, &serve, &tunnel);
        sandbox.ok("ca revoke --dir ca --cert client.crt");
        assert_closed(&sandbox, &database, session);
        serve.outcome("revoked");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn in_a_fleet_a_transaction_survives_two_upgrades_and_a_removal_still_closes_it() {
    let database = Postgres::start("off");
    for (link, is_replica) in [("", false), ("--link", false), ("", true), ("--link", true)] {
        let fleet = Fleet::new();
        let start = |name: &str, command: &str| {
            let command = format!("{command} --listen 0 --admin 0 --protocol postgres {link}");
            match is_replica {
                true => fleet.replica(&fleet.invite(&format!("{name} --replicas")), &command),
                false => fleet.join(name, &command),
            }
        };
        let serve = start("db", &format!("serve --allow app --to {}", database.address));
        let tunnel = start("app", &format!("connect --to {} --server-name db", serve.address()));
        let session = upgrade_twice_in_a_transaction(&fleet.sandbox, &serve, &tunnel);

        // A removed node closes its own connections. Frozen, it leaves that to the server's first process.
        tunnel.signal(Signal::STOP);
        fleet.json("remove app");
        serve.outcome("revoked");
        tunnel.signal(Signal::CONT);
        assert_closed(&fleet.sandbox, &database, session);
    }
}
