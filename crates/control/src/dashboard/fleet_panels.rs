//! The panels on nodes and rollouts.

use maud::{Markup, html};
use qshield_fleet::api::{NodeSummary, RevisionRecord};
use qshield_fleet::clock::{self, SECOND};
use qshield_fleet::names::describe;
use qshield_fleet::revision::Step;

use super::data::{Excerpt, MAX_ROWS, PageData};
use super::parts::Column::{Figure, Text};
use super::parts::{Tone, badge, count, counted, duration, name, panel, table, time};

pub(super) fn progress(data: &PageData) -> Markup {
    let Some(progress) = data.progress.as_ref().filter(|progress| !progress.finished) else {
        return html! {};
    };
    let waiting = Excerpt {
        rows: progress.waiting.iter().take(MAX_ROWS).collect(),
        total: progress.nodes - progress.confirmed,
    };
    let body = html! {
        p { "Rolling out " strong { (name(&progress.policy)) } }
        (table(&[Text("Waiting for"), Text("Why")], &waiting, "It waits for no node.", |node| html! {
            th scope="row" { (name(&node.name)) }
            td { @match &node.refusal {
                Some(why) => { (badge(Tone::Bad, "Refused")) " " (name(why)) }
                None if node.online => (badge(Tone::Doubtful, "No answer yet")),
                None => (badge(Tone::Bad, "Offline")),
            } }
        }))
    };
    let note = format!(
        "Revision {} is at the {} step after {}, and {} of {} confirmed it.",
        progress.revision,
        progress.step.name(),
        duration(progress.elapsed_ms),
        count(progress.confirmed),
        counted(progress.nodes, "node")
    );
    panel("progress", "Rollout in progress", &note, body)
}

pub(super) fn nodes(data: &PageData) -> Markup {
    let mut rows: Vec<&NodeSummary> = data.nodes.iter().collect();
    rows.sort_by_key(|node| {
        (node.refusal.is_none() && node.conflict.is_none(), condition(node).0, node.current)
    });
    let columns = [
        Text("Node"),
        Text("State"),
        Text("Revision"),
        Text("Assigned policy"),
        Text("Labels"),
        Text("Version"),
        Text("Path"),
        Text("Last seen"),
    ];
    let list = table(&columns, &Excerpt::of_all(rows), "No node has joined.", |node| {
        let (tone, words) = condition(node);
        html! {
            th scope="row" { (name(&node.name)) }
            td { (badge(tone, words)) @if let Some(why) = node.conflict.as_ref().or(node.refusal.as_ref()) { " " small { (name(why)) } } }
            td {
                @if let Some(revision) = node.revision { (revision) } @else { span.faint { "none" } }
                @if let Some(step) = node.step.filter(|step| *step != Step::Require) { " " small { (step.name()) } }
            }
            td { (name(&node.policy)) }
            td { small { (name(&describe(&node.labels).replace(',', ", "))) } }
            td { (name(&node.version)) }
            td { small { (node.retransmissions) " resent, " (node.handshake_stalls) " stalled" } }
            td { @if let Some(seen) = &node.last_seen { (time(seen)) } @else { span.faint { "never" } } }
        }
    });
    panel(
        "nodes",
        "Nodes",
        "The revision that each has confirmed. Those with a problem come first.",
        list,
    )
}

pub(super) fn certificates(data: &PageData) -> Markup {
    let now = clock::date(data.now);
    let mut rows: Vec<&NodeSummary> = data.nodes.iter().collect();
    rows.retain(|node| data.is_overdue(node));
    rows.sort_by_key(|node| &node.certificate_expires);
    let columns = [Text("Node"), Text("State"), Text("Expires")];
    let list = table(&columns, &Excerpt::of_all(rows), "No renewal is overdue.", |node| {
        html! {
            th scope="row" { (name(&node.name)) }
            td {
                @if node.certificate_expires <= now { (badge(Tone::Bad, "Expired")) }
                @else { (badge(Tone::Doubtful, "Renewal overdue")) }
            }
            td { (time(&node.certificate_expires)) }
        }
    });
    let note = format!(
        "The fleet's certificates with under {} left, or {} at a replica, which should have been renewed.",
        duration(data.overdue_before - data.now),
        duration(data.replica_overdue_before - data.now)
    );
    panel("certificates", "Expiring certificates", &note, list)
}

pub(super) fn rollouts(data: &PageData) -> Markup {
    let columns = [
        Text("Revision"),
        Text("Began"),
        Text("By"),
        Text("Action"),
        Text("Policy"),
        Text("State"),
        Figure("Took"),
    ];
    let list = table(&columns, &data.rollouts, "There was no rollout.", |record| {
        let (tone, words) = outcome(record);
        html! {
            th scope="row" { (record.revision) }
            td { (time(&record.time)) }
            td { (name(&record.actor)) }
            td { (record.action) @if record.now { " " small { "at once" } } }
            td { (name(&record.summary)) }
            td { (badge(tone, words)) }
            td.figure { @if let Some(elapsed) = record.elapsed_ms { (duration(elapsed)) } }
        }
    });
    panel("rollouts", "Rollouts", "The latest changes of policy, whatever the period.", list)
}

pub(super) fn alerts(data: &PageData) -> Markup {
    let columns = [Text("Raised"), Text("What happened")];
    let list = table(&columns, &data.alerts, "No alert was raised in this period.", |alert| {
        html! { td { (time(&alert.time)) } td { (name(&alert.message)) } }
    });
    panel(
        "alerts",
        "Alerts",
        "Failures, timeouts or downgrades that jumped after a rollout, and links short of QKD keys.",
        list,
    )
}

pub(super) fn gaps(data: &PageData) -> Markup {
    let columns = [Text("Node"), Text("From"), Text("To"), Figure("Length")];
    let list = table(&columns, &data.gaps, "There is no gap in this period.", |gap| {
        html! {
            th scope="row" { (name(&gap.node)) }
            td { (time(&gap.from)) }
            td { (time(&gap.to)) }
            td.figure { (duration(gap.seconds * SECOND)) }
        }
    });
    let note =
        "Times that a node has given no account of, the longest first. Its traffic is unknown.";
    panel("gaps", "Gaps in reporting", note, list)
}

fn condition(node: &NodeSummary) -> (Tone, &'static str) {
    match (node.online, node.current) {
        _ if node.conflict.is_some() => (Tone::Bad, "Copied"),
        _ if node.refusal.is_some() => (Tone::Bad, "Refused"),
        (false, false) => (Tone::Bad, "Offline and behind"),
        (true, false) => (Tone::Doubtful, "Behind"),
        (false, true) => (Tone::Doubtful, "Offline"),
        (true, true) => (Tone::Good, "Current"),
    }
}

fn outcome(record: &RevisionRecord) -> (Tone, &'static str) {
    match record.state.as_str() {
        "finished" if record.forced => (Tone::Doubtful, "Forced"),
        "finished" => (Tone::Good, "Finished"),
        "superseded" => (Tone::Unknown, "Superseded"),
        _ => (Tone::Doubtful, "In progress"),
    }
}
