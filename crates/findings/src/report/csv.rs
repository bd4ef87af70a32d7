//! One row for each finding, for a spreadsheet.

use crate::assess::Profile;
use crate::finding::{Finding, Found};
use crate::inventory::Scan;

const COLUMNS: &str = "risk status place name tenant kind algorithm version authentication weak evidence \
    layer sources connections first_seen last_seen reasons advice";

pub fn csv(scan: &Scan) -> anyhow::Result<String> {
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    let profiles =
        Profile::ALL.iter().flat_map(|one| [one.id.to_owned(), format!("{}_deadline", one.id)]);
    writer.write_record(COLUMNS.split_whitespace().map(str::to_owned).chain(profiles))?;
    for finding in &scan.findings {
        let verdicts = Profile::ALL.iter().map(|profile| profile.check(finding));
        let verdicts = verdicts.flat_map(|one| [Some(one.outcome.name().to_owned()), one.deadline]);
        writer.write_record(row(finding).into_iter().chain(verdicts).map(as_text))?;
    }
    // Without the mark, Excel reads a name that isn't ASCII in the wrong encoding.
    Ok(format!("\u{feff}{}", String::from_utf8(writer.into_inner()?)?))
}

fn row(finding: &Finding) -> Vec<Option<String>> {
    let word = |word: &str| Some(word.to_owned());
    let mut cells = vec![
        word(finding.risk.name()),
        word(finding.status().name()),
        Some(finding.place()),
        finding.name().and_then(word),
        finding.tenant.clone(),
    ];
    cells.extend(match &finding.found {
        Found::Network(one) => [
            Some(one.full_protocol()),
            one.key_exchange.clone(),
            one.version.clone(),
            word(one.authentication.name()),
            Some(one.weakness().is_some().to_string()),
            one.cipher.clone(),
            None,
            Some(Vec::from_iter(one.sources.iter().map(|source| source.name())).join(" ")),
            Some(one.connections.to_string()),
        ],
        Found::File(one) => [
            word(one.kind.name()),
            one.sized_algorithm(),
            None,
            None,
            Some(one.weak.to_string()),
            word(&one.evidence),
            one.layer.clone(),
            word(if one.is_in_cluster { "kubernetes" } else { "files" }),
            None,
        ],
    });
    cells.extend([finding.first_seen, finding.last_seen].map(|time| Some(time?.to_string())));
    let reasons = Vec::from_iter(finding.reasons_and_notes().map(String::as_str));
    cells.extend([Some(reasons.join("; ")), Some(finding.advice.join(" "))]);
    cells
}

/// A spreadsheet runs a cell that starts with one of these. It may also split a row at semicolons,
/// whatever the quotes.
fn as_text(cell: Option<String>) -> String {
    let cell = qshield_base::text::printable(&cell.unwrap_or_default());
    let guarded = cell.split(';').map(|part| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    });
    Vec::from_iter(guarded).join(";")
}
