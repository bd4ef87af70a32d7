//! Links while their gateways are upgraded.

use super::{Ends, HQC};
use crate::support::client::ping;
use crate::support::{Load, Sandbox, backend};

#[test]
fn old_links_rekey_for_their_streams_take_no_new_ones_and_close_when_idle() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::new(&sandbox, backend::echo());
    let (mut stream, load) = (ends.open(), Load::on(&[ends.client.address(); 3]));
    for gateway in ends.both().repeat(3) {
        gateway.upgrade();
        load.go_on_for(20);
    }
    // Only the first two processes are left with a stream.
    for gateway in ends.both() {
        gateway.wait_for_metric("qshield_old_processes", "", 1);
    }
    println!("{} connections", load.finish());

    // The newest processes' link re-keys too, and has a number of its own.
    sandbox.set_policy("db", &[HQC], "drain = '1h'");
    let mut rekeys = (0..).map(|index| ends.client.link_line("rekeyed", index));
    let rekey = rekeys.find(|line| line["link"] == 1).unwrap();
    assert_eq!(rekey["group"], HQC);
    ping(&mut stream).unwrap();

    drop(stream);
    for gateway in ends.both() {
        gateway.wait_for_metric("qshield_old_processes", "", 0);
    }
}
