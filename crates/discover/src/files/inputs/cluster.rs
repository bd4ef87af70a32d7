//! Findings in a Kubernetes cluster's objects, by the readers that files get.

use std::path::Path;

use qshield_findings::{ClusterItem, Exposure, Inventory, Kind, Use};

use crate::files::contents::Contents;
use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::files::{Files, keys, settings};

impl Files<'_> {
    pub fn read_cluster_item(&self, item: ClusterItem) {
        let mut found = Detections::default();
        let (path, text) = match item {
            ClusterItem::Certificates { path, bytes } => {
                if !keys::in_binary(&bytes, None, &mut found) {
                    keys::in_text(&bytes, None, &mut found);
                }
                if found.kept.is_empty() {
                    let reason = "it has no certificate that qshield can read";
                    found.push(Detection::unknown(Kind::Certificate, "TLS secret", reason));
                }
                (path, bytes)
            }
            ClusterItem::Settings { path, text } => {
                let rules = &self.rules.settings;
                settings::read(Path::new("nginx.conf"), text.as_bytes(), rules, &mut found);
                (path, text.into_bytes())
            }
            ClusterItem::Exposure(exposure) => {
                let Exposure { path, kind, status, evidence, reason, replacement } = exposure;
                let purpose = Use::Protocol;
                let info = AlgorithmInfo { status, purpose, replacement, ..AlgorithmInfo::UNKNOWN };
                found.push(Detection::new(kind, info, evidence).with_note(reason));
                (path, Vec::new())
            }
        };
        let mut contents = Contents::of(&text, found);
        contents.findings.iter_mut().for_each(|(_, one)| one.is_in_cluster = true);
        self.record_at(Path::new(&path), contents, None);
    }

    /// An unnamed cluster gets no tree ID, so its findings go by the time of their scan.
    pub fn finish_cluster(self, objects: u64) -> Inventory {
        let mut results = self.results.into_inner();
        results.tree.objects = Some(objects);
        results.inventory.tree = Some(results.tree);
        results.inventory
    }
}
