//! Rotating the keys of a control plane that has replicas.

use crate::support::replicas::{Replicas, copy_keys};
use crate::support::{Load, assert_says, echoes, eventually};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_other_replica_follows_a_rotation_unless_the_keys_were_stolen() {
    let mut replicas = Replicas::start();
    let pair = replicas.split_pair();
    let (load, fleet) = (Load::on(&[pair.client.address()]), &replicas.fleet);
    fleet.add_root();
    let paused = fleet.run("rotate-keys --root-key root.key --pause --timeout 30s");
    assert_says(
        &paused.stderr,
        &format!("sent the new keys to the replica at \"{}", replicas.second_address),
    );
    assert_eq!(replicas.on_second("rotate-keys --timeout 30s")["phase"], "done");
    for home in ["home", "second"] {
        eventually("the old keys are gone", || {
            !fleet.sandbox.path(&format!("{home}/control/keys/node-ca-ml-dsa-65.key")).exists()
        });
    }
    replicas.on_second("evidence");

    let stolen = fleet.run("rotate-keys --root-key root.key --stolen --timeout 30s");
    assert!(
        stolen.code == 0 && stolen.stderr.contains("until you copy control/keys to it"),
        "{stolen:?}"
    );
    replicas.second.wait_for("rotated to generation 3, which this replica lacks");
    replicas.second.kill();
    let start =
        format!("control serve --home second --listen 0 --database {}", replicas.postgres.url());
    fleet.sandbox.fails(&start, 1, "which this replica lacks; copy control/keys");
    copy_keys(&fleet.sandbox, "home", "second");
    replicas.start_second();
    replicas.fleet.kill_plane();
    assert_eq!(replicas.on_second("apply hqc --timeout 30s")["confirmed"], 2);
    load.finish();
    echoes(pair.client.address()).unwrap();
}
