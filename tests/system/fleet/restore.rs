//! Tokens, after PostgreSQL is restored with pg_dump and psql.

use crate::peers::Process;
use crate::peers::postgres::{Postgres, psql};
use crate::support::replicas::Replicas;
use crate::support::{Fleet, Sandbox, Tokens};

fn lose_home(fleet: &Fleet) {
    for file in ["revoked-tokens.json", "last-revision.json"] {
        std::fs::remove_file(fleet.sandbox.path(&format!("home/control/{file}"))).unwrap();
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_dump_revives_no_token_whichever_replica_ended_it_and_even_while_they_run() {
    let mut replicas = Replicas::start();
    let tokens = Tokens::make(&replicas.fleet);
    let dump = replicas.postgres.dump();
    tokens.end_some(&replicas.fleet);

    replicas.second.signal(rustix::process::Signal::TERM);
    replicas.second.wait_for_exit();
    replicas.postgres.restore(&dump);
    tokens.assert_ended_stay_so(&replicas.fleet);

    replicas.fleet.kill_plane();
    replicas.postgres.restore(&dump);
    replicas.start_second();
    tokens.assert_ended_stay_so(&replicas.fleet);
    tokens.assert_others_work(&replicas.fleet);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_new_home_revokes_every_token_after_a_restore_and_none_otherwise() {
    let postgres = Postgres::start("off");
    let mut fleet = Fleet::with(Sandbox::new(), &format!("--database {}", postgres.url()));
    let tokens = Tokens::make(&fleet);
    let dump = postgres.dump();
    tokens.end_some(&fleet);

    fleet.kill_plane();
    Process::run(psql(&fleet.sandbox, postgres.address, "", "VACUUM FULL FREEZE")).assert_success();
    lose_home(&fleet);
    fleet.start_plane();
    tokens.assert_others_work(&fleet);

    fleet.kill_plane();
    postgres.restore(&dump);
    lose_home(&fleet);
    fleet.start_plane();
    tokens.assert_all_ended(&fleet);
}
