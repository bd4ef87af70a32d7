//! The limits on what a page of the dashboard reads.

use serde_json::{Value, json};

use super::{Administered, NOW, report, sighting};
use crate::fleet::channel::{Channel, signed_directive, stored_directive};
use crate::fleet::keys::stolen::attach;
use crate::support::{Sandbox, assert_says};

impl Administered {
    fn page(&self, target: &str) -> String {
        self.call(&format!("GET {target}"), &json!({})).body
    }
}

#[test]
fn each_limit_on_a_page_holds_one_past_it() {
    let plane = Administered::new(Sandbox::new());
    drop(plane.fleet.serve("a", ""));
    the_latest_5000_rollouts_are_read(&plane);
    lists_say_where_they_stop(&plane);
    a_node_keeps_2048_kinds_of_connection_and_the_map_reads_50_000(&plane);
    a_download_has_200_000_rows(&plane);
}

fn the_latest_5000_rollouts_are_read(plane: &Administered) {
    // The latest must be signed, and a search that shows no row checks no other.
    let fleet = &plane.fleet;
    let mut body: Value =
        stored_directive(&fleet.sandbox, "a")["signed"]["body"].as_str().unwrap().parse().unwrap();
    body["number"] = 6000.into();
    let mut node = Channel::to(fleet, Some("a/node/ml-dsa-65.key"));
    node.send(&attach(fleet, "a", &signed_directive(fleet, "home", &body)));
    node.receive_a("directive");
    plane.insert(5000, "INSERT INTO revisions SELECT n + 1, n + 1, issued_at, n, replace(body, 'create', 'filler'), '' FROM numbers, revisions WHERE number = 1");
    plane
        .insert(5000, "INSERT INTO progress SELECT n + 1, n * 10 + 12, 0, 0, '[]', 0 FROM numbers");
    let page = plane.page("/rollouts?q=create");
    assert_says(&page, "Only the latest 5,000 were read");
    assert_says(&page, "Nothing matches");
}

fn lists_say_where_they_stop(plane: &Administered) {
    plane.insert(
        10_001,
        &format!("INSERT INTO alerts SELECT 1, n, 'failures', {NOW} - 9000, '', 0 FROM numbers"),
    );
    assert_says(&plane.page("/alerts"), "latest 10,000 of 10,001 were read");
    plane.insert(
        10_001,
        &format!("INSERT INTO gaps SELECT n, {NOW} - 9000, {NOW} - 8000 FROM numbers"),
    );
    assert_says(&plane.page("/gaps"), "longest 10,000 of 10,00");
    plane.insert(
        101,
        "INSERT INTO findings (id, tenant, risk, status, seen_at, sent_at, body, tree, entry) \
         SELECT n, '', 0, '', 0, 9e12, '{}', '', 'one' FROM numbers",
    );
    assert_says(&plane.page("/finding?id=one"), "the worst 100 of 101");
    plane.insert(5001, &format!("INSERT INTO sightings (holder, digest, admitted, classical, detail, first_seen, last_seen, count, peer, search) \
         SELECT holder, n, 1, 1, '{}', 0, {NOW}, 1, 'busy', 'busy' FROM numbers, nodes", sighting("busy")));
    assert_says(&plane.page("/peer?name=busy"), "1 to 50 of 5,000");
}

fn a_node_keeps_2048_kinds_of_connection_and_the_map_reads_50_000(plane: &Administered) {
    let edges = |node: &str| {
        format!(
            "INSERT INTO edges SELECT '{node}', 'db', 'client-' || n, 0, '', 'X25519', 3, {NOW} - 9000, 1 FROM numbers"
        )
    };
    plane.insert(2048, &edges("a"));
    let mut next = report(Vec::new());
    next["report"]["edges"] = json!([[{ "label": "new", "far_end": "anonymous", "negotiated": sighting("")["negotiated"] }, 1]]);
    let mut channel = plane.attached("a");
    channel.send(&next);
    while channel.receive() != "stored" {}
    drop(channel);
    assert_eq!(
        plane.fleet.sql(
            "SELECT COUNT(*) FROM edges UNION ALL SELECT COUNT(*) FROM edges WHERE service != 'db'"
        ),
        [2048, 1]
    );

    plane.insert(50_001 - 2048, &edges("b"));
    assert_says(&plane.page("/map"), "Only the worst 50,000 kinds of connection were read");
}

fn a_download_has_200_000_rows(plane: &Administered) {
    plane.fleet.sql("DELETE FROM sightings");
    plane.insert(200_001, &format!("INSERT INTO sightings (holder, digest, admitted, classical, detail, first_seen, last_seen, count, peer, search) \
         SELECT '', 1000000 + n, 1, 1, '', 0, {NOW}, 1, 1000000 + n, 'a' FROM numbers"));
    assert_says(&plane.page("/peers?format=csv"), "holds 200,000 rows, and this has 200,001");
}
