//! A log, a list of targets or an earlier scan, through to the reports.

use qshield_discover::hosts;
use qshield_discover::logs::Logs;
use qshield_findings::{Inventory, Profile, Scan, report};

use crate::{assess, first_line, saved};

pub fn run(input: &[u8]) {
    match first_line(input) {
        ("log", lines) => {
            let mut logs = Logs::new(Vec::new());
            let _ = logs.read("log", lines);
            report_on(&assess(logs.finish()));
        }
        ("targets", list) => drop(hosts::read_targets(&saved("targets", list))),
        ("scan", json) => {
            if let Ok(scan) = Scan::load(&saved("scan.json", json)) {
                report_on(&scan);
                report_on(&assess(Inventory::merged(vec![scan])));
            }
        }
        _ => {}
    }
}

fn report_on(scan: &Scan) {
    let changes = scan.changes_since(&assess(Inventory::default()));
    let page = report::html(scan, &scan.scanned, Some(&changes), Profile::ALL.first());
    // Its own is there if it has findings.
    assert_eq!(page.matches("<script").count(), usize::from(!scan.findings.is_empty()));
    let _ = (report::cbom_1_7(scan), report::sarif(scan), report::csv(scan));
    let json = report::json(scan, &scan.scanned, Some(&changes)).unwrap();
    Scan::load(&saved("again.json", json.as_bytes())).unwrap();
}
