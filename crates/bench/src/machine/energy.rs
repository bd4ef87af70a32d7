//! The processors' own energy counters (RAPL).

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const COUNTERS: &str = "/sys/class/powercap";

/// Each package's folder, and its count in microjoules.
pub(crate) struct EnergyReading(Vec<(PathBuf, u64)>);

impl EnergyReading {
    /// Gives none where there are no counters, or only root may read them.
    pub(crate) fn take(counters: &Path) -> Option<Self> {
        // The other zones are parts of a package, or hold them all, or are the same one again.
        let is_package = |zone: &PathBuf| {
            zone.file_name().is_some_and(|name| name.to_string_lossy().starts_with("intel-rapl:"))
                && fs::read_to_string(zone.join("name"))
                    .is_ok_and(|name| name.starts_with("package"))
        };
        let packages =
            fs::read_dir(counters).ok()?.flatten().map(|entry| entry.path()).filter(is_package);
        let counts = packages.map(|zone| number(&zone, "energy_uj").map(|count| (zone, count)));
        counts.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()).map(Self)
    }

    /// A counter starts again from zero every few minutes at the soonest, so read it before then.
    pub(crate) fn joules_since(&self) -> Option<f64> {
        let used = |(zone, before): &(PathBuf, u64)| {
            let now = number(zone, "energy_uj")?;
            now.checked_sub(*before)
                .or_else(|| Some(number(zone, "max_energy_range_uj")?.checked_sub(*before)? + now))
        };
        Some(self.0.iter().map(used).sum::<Option<u64>>()? as f64 / 1e6)
    }
}

fn number(zone: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(zone.join(name)).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_are_added_up_across_a_wrap_and_their_parts_are_not() {
        let folder = tempfile::tempdir().unwrap();
        let set = |counts: [u64; 3]| {
            for ((zone, name), count) in
                [("0", "package-0"), ("1", "package-1"), ("0:0", "core")].into_iter().zip(counts)
            {
                let zone = folder.path().join(format!("intel-rapl:{zone}"));
                fs::create_dir_all(&zone).unwrap();
                for (file, text) in [
                    ("name", name),
                    ("energy_uj", &count.to_string()),
                    ("max_energy_range_uj", "10000000"),
                ] {
                    fs::write(zone.join(file), format!("{text}\n")).unwrap();
                }
            }
        };
        assert!(EnergyReading::take(folder.path()).is_none());
        set([1_000_000, 9_000_000, 0]);
        let before = EnergyReading::take(folder.path()).unwrap();
        set([3_000_000, 500_000, 7_000_000]);
        assert_eq!(before.joules_since(), Some(3.5));
    }
}
