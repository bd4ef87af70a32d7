//! A scan for a terminal.

use qshield_base::text::printable;
use qshield_findings::{Change, Finding, Outcome, Profile, Risk, Scan};

use crate::support::output::table;

/// The findings that get their reasons and advice. JSON and HTML have everyone's.
const EXPLAINED: usize = 10;
const EVIDENCE_WIDTH: usize = 48;

pub(super) fn render(scan: &Scan, changes: Option<&[Change]>, profile: Option<&Profile>) -> String {
    let mut parts = Vec::new();
    let (files, endpoints): (Vec<_>, Vec<_>) =
        scan.findings.iter().partition(|one| one.file().is_some());
    if !endpoints.is_empty() {
        let heading = [
            "RISK",
            "SERVER",
            "NAME",
            "PROTOCOL",
            "KEY EXCHANGE",
            "STATUS",
            "AUTHENTICATION",
            "",
            "",
        ];
        let mut rows = vec![heading.map(str::to_owned)];
        rows.extend(endpoints.iter().filter_map(|finding| row(finding, profile)));
        [rows[0][7], rows[0][8]] = optional_headings(&endpoints, profile);
        parts.push(table(&rows));
    }
    let at_risk = || endpoints.iter().copied().filter(|one| one.risk != Risk::None);
    parts.extend(at_risk().take(EXPLAINED).filter_map(explain));
    if at_risk().count() > EXPLAINED {
        parts.push("--format json and --format html say the same of the rest.\n".to_owned());
    }
    parts.extend(in_files(&files, profile));
    parts.extend(changes.map(changed));
    parts.extend(profile.map(|one| {
        format!("{} asks for {} ({}).\n{}.\n", one.title, one.asks, one.source, one.deadlines)
    }));
    parts.push(summary(scan));
    parts.join("\n")
}

pub(super) fn one_line(finding: &Finding) -> String {
    let kinds =
        finding.network().into_iter().flat_map(|one| &one.sensitive).map(|kind| printable(kind));
    row(finding, None)
        .into_iter()
        .flatten()
        .filter(|cell| !["", "-"].contains(&cell.as_str()))
        .take(6)
        .chain(kinds)
        .collect::<Vec<_>>()
        .join("  ")
}

fn row(finding: &Finding, profile: Option<&Profile>) -> Option<[String; 9]> {
    let network = finding.network()?;
    let or_dash =
        |text: Option<&str>| text.filter(|text| !text.is_empty()).unwrap_or("-").to_owned();
    let protocol = match (&network.version, &network.starttls) {
        (Some(version), Some(before)) => format!("{before}+{version}"),
        (Some(version), None) if network.protocol.as_deref() != Some("quic") => version.clone(),
        _ => network.full_protocol(),
    };
    let signature = network.signature.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let also = if network.accepts_cleartext() { " or cleartext" } else { "" };
    let cells = [
        finding.risk.name().to_owned(),
        network.server.clone(),
        or_dash(network.host_name()),
        or_dash(Some(&protocol)),
        or_dash(network.key_exchange.as_deref()),
        format!("{}{also}", network.status.name()),
        format!("{}{signature}", network.authentication.name()),
        verdict(finding, profile),
        finding.tenant.clone().unwrap_or_default(),
    ];
    Some(cells.map(|cell| printable(&cell)))
}

fn optional_headings(all: &[&Finding], profile: Option<&Profile>) -> [String; 2] {
    let tenant = if all.iter().any(|one| one.tenant.is_some()) { "TENANT" } else { "" };
    [profile.map(|profile| profile.title.to_uppercase()).unwrap_or_default(), tenant.to_owned()]
}

fn verdict(finding: &Finding, profile: Option<&Profile>) -> String {
    let Some(verdict) = profile.map(|profile| profile.check(finding)) else { return String::new() };
    match verdict.outcome {
        Outcome::Fails => format!("fails: {}", verdict.parts.join(", ").replace('_', " ")),
        other => other.name().to_owned(),
    }
}

/// Those that no baseline has.
fn in_files(all: &[&Finding], profile: Option<&Profile>) -> Option<String> {
    let first_tree = all.first()?.tree();
    let has_several_trees = all.iter().any(|one| one.tree() != first_tree);
    let row = |finding: &&Finding| {
        let file = finding.file().filter(|_| !finding.is_in_baseline())?;
        let next_step = file.replacement.as_ref().or(file.reason.as_ref());
        let strength = if file.weak { " (weak)" } else { "" };
        let algorithm = file.sized_algorithm().unwrap_or("-".to_owned());
        let cells = [
            finding.risk.name(),
            &finding.place(),
            file.kind.name(),
            &format!("{algorithm}{strength}"),
            &shortened(&file.evidence),
            next_step.map_or("-", String::as_str),
            &verdict(finding, profile),
            finding.tenant.as_deref().unwrap_or_default(),
            &finding.tree().filter(|_| has_several_trees).unwrap_or_default(),
        ];
        Some(cells.map(printable))
    };
    let [guidance, tenant] = optional_headings(all, profile);
    let tree = if has_several_trees { "SCAN" } else { "" };
    let heading =
        ["RISK", "PLACE", "KIND", "ALGORITHM", "EVIDENCE", "MOVE TO", &guidance, &tenant, tree];
    let rows: Vec<_> =
        [heading.map(str::to_owned)].into_iter().chain(all.iter().filter_map(row)).collect();
    (rows.len() > 1).then(|| table(&rows))
}

/// Both ends of a long name say more than its middle.
fn shortened(text: &str) -> String {
    if text.len() <= EVIDENCE_WIDTH {
        return text.to_owned();
    }
    let tail = text.ceil_char_boundary(text.len() - EVIDENCE_WIDTH * 2 / 3);
    format!("{}…{}", &text[..text.floor_char_boundary(EVIDENCE_WIDTH / 3 - 1)], &text[tail..])
}

fn explain(finding: &Finding) -> Option<String> {
    let network = finding.network()?;
    let supported = network.supported.iter().map(|all| {
        format!("supports {} with {}", all.versions.join(", "), all.key_exchanges.join(", "))
    });
    let weakest =
        network.weakest_link.iter().map(|link| format!("the weakest link in its chain is {link}"));
    let facts = finding.reasons_and_notes().cloned().chain(supported).chain(weakest);
    let steps =
        finding.advice.iter().cloned().chain(network.commands().map(|line| format!("  {line}")));
    let lines = facts
        .map(|fact| format!("- {fact}"))
        .chain(steps)
        .map(|line| format!("  {}\n", printable(&line)));
    let name = network.host_name().map(|name| format!(" ({name})")).unwrap_or_default();
    Some(format!(
        "{}\n{}",
        printable(&format!("{}{name}: {}", network.server, finding.risk.name())),
        lines.collect::<String>()
    ))
}

fn changed(changes: &[Change]) -> String {
    if changes.is_empty() {
        return "Nothing has changed since the earlier scan.\n".to_owned();
    }
    let rows = changes.iter().map(|Change { server, name, change, before, after }| {
        let [before, after] =
            [before, after].map(|state| state.as_ref().map_or("-".to_owned(), ToString::to_string));
        [change.name(), server, name.as_deref().unwrap_or("-"), &before, &after].map(printable)
    });
    table(
        &[["CHANGE", "SERVER", "NAME", "BEFORE", "NOW"].map(str::to_owned)]
            .into_iter()
            .chain(rows)
            .collect::<Vec<_>>(),
    )
}

fn summary(scan: &Scan) -> String {
    let counts =
        Risk::ALL.map(|risk| (risk, scan.findings.iter().filter(|one| one.risk == risk).count()));
    let counts = counts
        .iter()
        .filter(|(_, count)| *count > 0)
        .map(|(risk, count)| format!("{count} {}", risk.name()));
    let found = match scan.findings.len() {
        0 => "Nothing was found.".to_owned(),
        _ => format!("Findings by risk: {}.", counts.collect::<Vec<_>>().join(", ")),
    };
    let known = scan.findings.iter().filter(|one| one.is_in_baseline()).count();
    let known = (known > 0).then(|| format!(" In the baseline, and not listed: {known}."));
    let closed = (scan.closed_ports > 0).then(|| format!(" Closed ports: {}.", scan.closed_ports));
    let files = scan.files.as_ref().map(|tree| format!("\n{tree}"));
    format!("{found}{}\n", [known, closed, files].into_iter().flatten().collect::<String>())
}
