//! One page with everything in it, that runs no script and loads nothing.

use std::collections::BTreeMap;

use maud::{Markup, html};
use qshield_base::page;

use super::roadmap::PHASES;
use crate::algorithms::exchange_status;
use crate::assess::Profile;
use crate::finding::{Finding, Found, NetworkFinding, Outcome, Risk, Status};
use crate::inventory::{Change, Scan};

const MAX_FINDINGS: usize = 2000;
const MAX_BARS: usize = 8;
const NAMED_IN_A_PHASE: usize = 5;

/// A bar's label, and its parts as a class and a count.
type Bar<'a> = (&'a str, Vec<(&'static str, usize)>);

pub fn html(scan: &Scan, changes: Option<&[Change]>) -> String {
    let all = &scan.findings;
    let (files, endpoints): (Vec<_>, Vec<_>) = all.iter().partition(|one| one.file().is_some());
    let body = html! {
        p.note {
            "Made by qshield" @if let Some(time) = scan.time { " on " (time.strftime("%Y-%m-%d at %H:%M UTC")) } ". "
            "A finding is one way in which one endpoint was spoken to, or one use of an algorithm in a file. Only what was scanned is here."
            @if scan.closed_ports > 0 { " Closed ports: " (scan.closed_ports) "." }
            @if let Some(tree) = &scan.files { " " (tree) }
        }
        @for warning in &scan.warnings { p.warning { bdi { (warning) } } }
        (headline(all))
        @if !all.is_empty() { (charts(all)) }
        (roadmap(all))
        @if let Some(changes) = changes { (changed(changes)) }
        @if !endpoints.is_empty() || files.is_empty() { (findings(&endpoints)) }
        @if !files.is_empty() { (in_files(&files)) }
        (profiles(all))
    };
    page::standalone("Quantum exposure", include_str!("style.css"), body)
}

fn count(all: &[Finding], counts: impl Fn(&Finding) -> bool) -> usize {
    all.iter().filter(|finding| counts(finding)).count()
}

fn headline(all: &[Finding]) -> Markup {
    let (exposed, safe) = match all.iter().any(|one| one.file().is_some()) {
        true => ("classical or cleartext", "quantum-safe"),
        false => ("readable now or later", "with a quantum-safe key exchange"),
    };
    let tiles = [
        ("", all.len(), "findings"),
        ("critical", count(all, |one| one.risk == Risk::Critical), "critical"),
        ("classical", count(all, |one| one.status() >= Status::Classical), exposed),
        ("quantum-safe", count(all, |one| one.status() == Status::QuantumSafe), safe),
        ("unknown", count(all, |one| one.status() == Status::Unknown), "not judged"),
    ];
    html! { section.tiles #headline { @for (class, count, words) in tiles { p.tile.(class) { b { (count) } " " (words) } } } }
}

fn charts(all: &[Finding]) -> Markup {
    let by_risk = Risk::ALL
        .map(|risk| (risk.name(), vec![(risk.name(), count(all, |one| one.risk == risk))]));
    let by_status = |of: fn(&Finding) -> Option<Status>| {
        Status::ALL
            .map(|status| (status.name(), count(all, |one| of(one) == Some(status))))
            .to_vec()
    };
    let mut by_part = vec![
        ("Key exchange", by_status(|one| Some(one.network()?.status))),
        ("Authentication", by_status(|one| Some(one.network()?.authentication))),
        ("In files", by_status(|one| Some(one.file()?.status))),
    ];
    by_part.retain(|(_, parts)| parts.iter().any(|(_, count)| *count > 0));
    let in_files = grouped(all, |one| Some((one.file()?.algorithm.as_deref()?, one.status())));
    let exchanges = grouped(all, |one| {
        one.network()?.key_exchange.as_deref().map(|name| (name, exchange_status(name)))
    });
    let tenants =
        grouped(all, |one| Some((one.tenant.as_deref().unwrap_or("(none)"), one.status())));
    html! { section.charts #charts {
        (chart("By risk", &by_risk)) (chart("By what is protected", &by_part))
        @if !exchanges.is_empty() || in_files.is_empty() { (chart("Commonest key exchanges", &exchanges)) }
        @if !in_files.is_empty() { (chart("Commonest algorithms in files", &in_files)) }
        (chart("By tenant", &tenants))
        p.legend { @for status in Status::ALL { (badge(status.name())) " " } }
    } }
}

/// The largest groups first.
fn grouped(all: &[Finding], group: fn(&Finding) -> Option<(&str, Status)>) -> Vec<Bar<'_>> {
    let mut groups = BTreeMap::<&str, [usize; 4]>::new();
    for (name, status) in all.iter().filter_map(group) {
        let counts = groups.entry(name).or_default().iter_mut().zip(Status::ALL);
        counts.for_each(|(count, kind)| *count += usize::from(kind == status));
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.iter().sum::<usize>()));
    let bar = |(name, counts): (_, [usize; 4])| {
        (name, Status::ALL.map(Status::name).into_iter().zip(counts).collect())
    };
    groups.into_iter().take(MAX_BARS).map(bar).collect()
}

fn chart(title: &str, bars: &[Bar<'_>]) -> Markup {
    let total = |(_, parts): &Bar<'_>| parts.iter().map(|(_, count)| count).sum::<usize>();
    let longest = bars.iter().map(total).max().unwrap_or_default().max(1);
    html! { figure {
        figcaption { (title) }
        @if bars.is_empty() { p.note { "None was seen." } }
        @for bar in bars { div.bar {
            bdi { (bar.0) }
            span.track { @for (class, count) in bar.1.iter().filter(|(_, count)| *count > 0) {
                span.(class) title={ (count) " " (class) } style={ "width:" (100.0 * *count as f64 / longest as f64) "%" } {}
            } }
            span.figure { (total(bar)) }
        } }
    } }
}

fn roadmap(all: &[Finding]) -> Markup {
    html! { section #roadmap { h2 { "Roadmap" } ol.phases { @for phase in PHASES {
        @let waiting: Vec<&Finding> = all.iter().filter(|one| (phase.has)(one)).collect();
        li {
            h3 { (phase.title) " " span.figure { (waiting.len()) " to do" } }
            p { (phase.goal) }
            @if waiting.is_empty() { p.note { @if all.is_empty() { "Nothing was found." } @else { (phase.when_done) } } }
            @for finding in waiting.iter().take(NAMED_IN_A_PHASE) {
                p.item { (badge(finding.risk.name())) " " @match &finding.found {
                    Found::File(file) => { bdi { (finding.place()) } " " bdi { (file.algorithm.as_deref().unwrap_or_default()) } }
                    Found::Network(one) => { bdi { (one.host_name().unwrap_or(&one.server)) } " " (one.full_protocol()) }
                } }
            }
            @if waiting.len() > NAMED_IN_A_PHASE { p.note { "and " (waiting.len() - NAMED_IN_A_PHASE) " more" } }
        }
    } } } }
}

fn changed(changes: &[Change]) -> Markup {
    html! { section #changes {
        h2 { "Since the earlier scan" }
        @if changes.is_empty() { p.note { "Nothing has changed." } } @else { div.scroll { table {
            thead { tr { th { "Change" } th { "Endpoint" } th { "Before" } th { "Now" } } }
            tbody { @for Change { server, name, change, before, after } in changes.iter().take(MAX_FINDINGS) { tr {
                td { (badge(change.name())) }
                td { (endpoint(server, name.as_deref())) }
                @for state in [before, after] { td { @if let Some(state) = state { bdi { (state) } } } }
            } } }
        } } }
        (left_out(changes.len()))
    } }
}

fn findings(all: &[&Finding]) -> Markup {
    let rows = all.iter().filter_map(|one| Some((one, one.network()?)));
    html! { section #findings {
        h2 { "Findings, the worst first" }
        @if all.is_empty() { p.note { "Nothing was found. That says nothing of what wasn't scanned." } } @else { div.scroll { table {
            thead { tr { th { "Risk" } th { "Endpoint" } th { "Protocol" } th { "Key exchange" } th { "Authentication" } th.wide { "Why, and what to do" } } }
            tbody { @for (finding, one) in rows.take(MAX_FINDINGS) { tr {
                td { (badge(finding.risk.name())) }
                td { (endpoint(&one.server, one.host_name())) (under(finding.tenant.as_deref())) }
                td { bdi { (one.full_protocol()) } (under(one.version.as_deref())) }
                td { (badge(one.status.name())) (under(one.key_exchange.as_deref())) }
                td { (badge(one.authentication.name())) (under(one.signature.as_deref())) }
                td { (explanation(finding)) }
            } } }
        } } }
        (left_out(all.len()))
    } }
}

fn in_files(all: &[&Finding]) -> Markup {
    let rows = all.iter().filter_map(|one| Some((one, one.file()?)));
    html! { section #files {
        h2 { "In files, the worst first" }
        div.scroll { table {
            thead { tr { th { "Risk" } th { "Place" } th { "What" } th { "Algorithm" } th.wide { "Why, and what to do" } } }
            tbody { @for (one, file) in rows.take(MAX_FINDINGS) { tr {
                td { (badge(one.risk.name())) (under(one.is_in_baseline().then_some("in the baseline"))) }
                td { (endpoint(&one.place(), one.name())) (under(one.tenant.as_deref())) }
                td { (file.kind.name()) (under(Some(&file.evidence))) }
                td { (badge(file.status.name())) (under(file.sized_algorithm().as_deref())) }
                td { (explanation(one)) }
            } } }
        } }
        (left_out(all.len()))
    } }
}

fn explanation(finding: &Finding) -> Markup {
    html! { details {
        summary { bdi { (finding.risk_reasons.first().map_or("", String::as_str)) } }
        ul { @for line in finding.remarks().skip(finding.risk_reasons.len().min(1)) { li.note { bdi { (line) } } } }
        ul { @for line in &finding.advice { li { (with_code(line)) } } }
        @if let Some(network) = finding.network() { (network_details(network)) }
    } }
}

fn network_details(finding: &NetworkFinding) -> Markup {
    let supported = finding.supported.iter().flat_map(|all| {
        [
            ("Versions", &all.versions),
            ("Key exchanges", &all.key_exchanges),
            ("Signatures", &all.signatures),
            ("Ciphers", &all.ciphers),
        ]
    });
    let facts = [
        ("Cipher", &finding.cipher),
        ("Weakest link", &finding.weakest_link),
        ("Banner", &finding.banner),
    ];
    html! {
        @if finding.command.is_some() { pre { (Vec::from_iter(finding.commands()).join("\n")) } }
        @for (what, fact) in facts { @if let Some(fact) = fact { p.note { (what) ": " bdi { (fact) } } } }
        @for (what, list) in supported { p.note { (what) " supported: " bdi { (list.join(", ")) } } }
        @if finding.connections > 0 { p.note { "Connections: " (finding.connections) } }
    }
}

fn profiles(all: &[Finding]) -> Markup {
    let outcomes = [Outcome::Meets, Outcome::Fails, Outcome::Unknown];
    html! { section #profiles {
        h2 { "Against agencies' guidance" }
        p.note { "Each finding is held to the state that the guidance asks for in the end. These summaries come from others' reports of the documents, and are no certification." }
        div.scroll { table {
            thead { tr { th { "Profile" } th { "Asks for" } th { "By when" } th.figure { "Meet" } th.figure { "Fail" } th.figure { "Unknown" } } }
            tbody { @for profile in Profile::ALL { tr {
                td { (profile.title) (under(Some(profile.source))) } td { (profile.asks) } td { (profile.deadlines) }
                @for outcome in outcomes { td.figure { (count(all, |one| profile.judge(one).outcome == outcome)) } }
            } } }
        } }
    } }
}

fn with_code(text: &str) -> Markup {
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn badge(word: &'static str) -> Markup {
    html! { span.badge.(word) { (word) } }
}

fn endpoint(server: &str, name: Option<&str>) -> Markup {
    html! { bdi { (server) } (under(name)) }
}

fn under(text: Option<&str>) -> Markup {
    html! { @if let Some(text) = text { small { bdi { (text) } } } }
}

fn left_out(count: usize) -> Markup {
    html! { @if count > MAX_FINDINGS { p.note { (count - MAX_FINDINGS) " more are in the JSON form." } } }
}
