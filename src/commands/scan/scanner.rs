//! Naming who made a scan of the network, so that their next scan can replace it.

use clap::Args;
use qshield_findings::{Found, Inventory, Scan, Sites};
use qshield_pki::Label;

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub(super) struct ScannerFlag {
    /// Only a rescan under the same name clears a closed port or changes a tenant [default: the host's name]
    #[arg(long, value_name = "NAME")]
    scanner: Option<Label>,
}

impl ScannerFlag {
    pub(super) fn assess(&self, mut inventory: Inventory, sites: &Sites) -> Scan {
        // Many unrelated machines are called localhost.
        let host = || whoami::hostname().ok().filter(|name| !name.starts_with("localhost"));
        let scanner = self.scanner.as_ref().map(Label::to_string).or_else(host);
        for range in &mut inventory.probed {
            (range.scanner, range.tenants) = (scanner.clone(), sites.tenants().cloned().collect());
        }
        inventory.into_scan(|finding| {
            if let (Found::Network(one), None) = (&mut finding.found, &finding.tenant) {
                one.scanner.clone_from(&scanner);
            }
            sites.assess(finding);
        })
    }
}
