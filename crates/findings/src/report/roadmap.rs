//! Sorting findings into the three phases of a migration.

use crate::finding::{Finding, Risk, Status, Use};

pub(super) struct Phase {
    pub(super) title: &'static str,
    pub(super) goal: &'static str,
    pub(super) when_done: &'static str,
    /// Each finding is in at most one phase: that of its next step.
    pub(super) has: fn(&Finding) -> bool,
}

pub(super) const PHASES: [Phase; 3] = [
    Phase {
        title: "Inventory",
        goal: "Judge what is still unknown. Then give each endpoint an owner and its data a lifetime.",
        when_done: "Everything that was found has been judged.",
        has: |finding| finding.status() == Status::Unknown,
    },
    Phase {
        title: "Hybrid",
        goal: "Stop the recording: add a post-quantum key exchange beside the classical one, the critical first.",
        when_done: "Nothing was found that could be recorded and read.",
        has: |finding| finding.status() >= Status::Classical && !can_wait(finding),
    },
    Phase {
        title: "Post-quantum only",
        goal: "Move the signatures, and then refuse classical algorithms, before a quantum computer exists.",
        when_done: "Nothing is waiting for this step.",
        has: |finding| {
            (finding.status() == Status::QuantumSafe || can_wait(finding))
                && finding.risk != Risk::None
        },
    },
];

/// A signature in a file, or anything else there that a recording gains nothing from.
fn can_wait(finding: &Finding) -> bool {
    finding.file().is_some_and(|file| finding.risk == Risk::Low && file.purpose != Use::Library)
}
