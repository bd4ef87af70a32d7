//! ACME against Pebble, certbot and lego. Each test has a network of its own, so nothing can reach a
//! public CA, and ports 80 and 443 are free.

mod pebble;
mod stock_clients;

use crate::support::in_own_network;

/// Runs the test where app.test and api.test are this host.
fn with_test_names(test: impl FnOnce()) {
    let hosts = "hosts=$(mktemp); echo 127.0.0.1 localhost app.test api.test > $hosts; mount --bind $hosts /etc/hosts; rm $hosts";
    in_own_network(hosts, test);
}
