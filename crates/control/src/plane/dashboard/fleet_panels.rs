//! The panels on nodes and rollouts.

use maud::{Markup, html};
use qshield_fleet::clock::{self, SECOND};
use qshield_fleet::names::describe;
use qshield_fleet::revision::Step;

use super::facts::{Excerpt, Facts, MAX_ROWS};
use super::parts::Column::{Figure, Text};
use super::parts::{Tone, badge, count, counted, duration, name, panel, table, time};
use crate::plane::history::Record;
use crate::plane::nodes::Listed;

pub(super) fn progress(facts: &Facts) -> Markup {
    let Some(progress) = facts.progress.as_ref().filter(|progress| !progress.finished) else {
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

pub(super) fn nodes(facts: &Facts) -> Markup {
    let mut rows: Vec<&Listed> = facts.nodes.iter().collect();
    rows.sort_by_key(|node| (node.refusal.is_none(), condition(node).0, node.current));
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
            td { (badge(tone, words)) @if let Some(why) = &node.refusal { " " small { (name(why)) } } }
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

pub(super) fn certificates(facts: &Facts) -> Markup {
    // Dates in this form sort as their times do.
    let [now, overdue_before] = [facts.now, facts.overdue_before].map(clock::date);
    let mut rows: Vec<&Listed> = facts.nodes.iter().collect();
    rows.retain(|node| node.certificate_expires < overdue_before);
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
        "The fleet's certificates with under {} left, which nodes should have renewed.",
        duration(facts.overdue_before - facts.now)
    );
    panel("certificates", "Expiring certificates", &note, list)
}

pub(super) fn rollouts(facts: &Facts) -> Markup {
    let columns = [
        Text("Revision"),
        Text("Began"),
        Text("By"),
        Text("Action"),
        Text("Policy"),
        Text("State"),
        Figure("Took"),
    ];
    let list = table(&columns, &facts.rollouts, "There was no rollout.", |record| {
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

pub(super) fn alerts(facts: &Facts) -> Markup {
    let columns = [Text("Raised"), Text("What happened")];
    let list = table(&columns, &facts.alerts, "No alert was raised in this period.", |alert| {
        html! { td { (time(&alert.time)) } td { (name(&alert.message)) } }
    });
    panel(
        "alerts",
        "Alerts",
        "Failures, timeouts or downgrades that jumped after a rollout, and links short of QKD keys.",
        list,
    )
}

pub(super) fn gaps(facts: &Facts) -> Markup {
    let columns = [Text("Node"), Text("From"), Text("To"), Figure("Length")];
    let list = table(&columns, &facts.gaps, "There is no gap in this period.", |gap| {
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

fn condition(node: &Listed) -> (Tone, &'static str) {
    match (node.online, node.current) {
        _ if node.refusal.is_some() => (Tone::Bad, "Refused"),
        (false, false) => (Tone::Bad, "Offline and behind"),
        (true, false) => (Tone::Doubtful, "Behind"),
        (false, true) => (Tone::Doubtful, "Offline"),
        (true, true) => (Tone::Good, "Current"),
    }
}

fn outcome(record: &Record) -> (Tone, &'static str) {
    match record.state {
        "finished" if record.forced => (Tone::Doubtful, "Forced"),
        "finished" => (Tone::Good, "Finished"),
        "superseded" => (Tone::Unknown, "Superseded"),
        _ => (Tone::Doubtful, "In progress"),
    }
}
