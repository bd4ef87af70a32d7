//! A signed, numbered decision for the fleet, and what each step of it asks of a node.

mod flows;
mod trimming;

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use qshield_base::distinct;
use qshield_pki::{Certificate, CertifiedKey, NodeId, Signer};
use qshield_tls::{Policy, Session};
use serde::{Deserialize, Serialize};

use crate::clock::Millis;
use crate::flow::Undone;
use crate::intercept::Addresses;
use crate::keys::{KeyState, Phase, RevisionKey};
use crate::member::Member;
use crate::names::Labels;
use crate::rules::{Algorithms, NodePolicy, Rules, STANDBY};
use crate::sha256;

pub const FORMAT: u32 = 1;
const CONTEXT: &[u8] = b"qshield revision";

/// One signature covers every step, so a rollout costs a node one verification. The step itself isn't
/// signed: someone who broke the channel could only bring a signed step forward.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Revision {
    pub format: u32,
    pub number: u32,
    pub issued_at: Millis,
    pub actor: String,
    pub action: String,
    pub summary: String,
    /// The revision that set `rules`, and when they were chosen.
    pub rollout: u32,
    pub decided_at: Millis,
    pub rules: Rules,
    /// The last revision with other policies, for a rollback. Absent at first, and after a restore.
    pub earlier: Option<u32>,
    /// What nodes may still be on, preferred first.
    pub from: Vec<Rules>,
    pub first_step: Step,
    pub at_once: bool,
    /// Digests of the CAs to trust. Only a key rotation removes any: a policy bans a broken algorithm.
    pub roots: Vec<String>,
    /// The IDs of the nodes and join tokens that could still be used, and when each was removed.
    pub removed: BTreeMap<String, Millis>,
    /// The latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub undone: Vec<Undone>,
    #[serde(default, skip_serializing_if = "KeyState::is_first")]
    pub keys: KeyState,
    /// Another CA's certificates for the nodes' CAs, each with those above it, as PEM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chains: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// Trust the new CAs and get certificates from them, but show none yet.
    Certify,
    /// Accept old and new, and prefer new.
    Accept,
    /// Accept only new, and drain the rest.
    Require,
}

/// A revision and its step. A node's position never decreases.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Position {
    pub revision: u32,
    pub step: Step,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Signed {
    pub body: String,
    /// In base64.
    pub signature: String,
}

/// A revision whose signature has been verified.
#[derive(Debug)]
pub struct Verified {
    pub revision: Revision,
    pub signed: Signed,
    pub digest: String,
}

impl Revision {
    pub fn sign(self, key: &Signer) -> Result<Verified> {
        let body = serde_json::to_string(&self)?;
        let signature = crate::base64::encode(&key.sign_with_context(body.as_bytes(), CONTEXT)?);
        Ok(Verified { revision: self, digest: sha256(&body), signed: Signed { body, signature } })
    }

    /// When its rollout began. `decided_at` never goes back, so it stays ahead after a clock that was.
    pub fn began_at(&self) -> Millis {
        self.decided_at.min(self.issued_at)
    }

    /// Where its rollout begins.
    pub fn start(&self) -> Position {
        Position { revision: self.number, step: self.first_step }
    }

    /// The rules in force at a step, preferred first. There is at least one.
    pub fn in_force(&self, step: Step) -> Vec<&Rules> {
        match step {
            Step::Certify if !self.from.is_empty() => self.from.iter().collect(),
            Step::Accept => distinct([&self.rules].into_iter().chain(&self.from)),
            _ => vec![&self.rules],
        }
    }

    pub fn node_policy(&self, labels: &Labels, step: Step) -> NodePolicy {
        let in_force = self.in_force(step);
        let policies = distinct(in_force.iter().map(|rules| rules.policy_for(labels)));
        let mut certificates =
            distinct(in_force.iter().flat_map(|rules| rules.certificates_for(labels)));
        certificates.sort_by_key(|one| !one.is_quantum_safe());
        NodePolicy { policy: policies[0].bridging(policies[1..].iter().copied()), certificates }
    }

    /// With another CA's chain after it, unless that would expire first, or a policy would refuse it for that.
    pub fn chained(
        &self,
        credential: &CertifiedKey,
        step: Step,
        now: SystemTime,
    ) -> Option<CertifiedKey> {
        let mut chains =
            self.chains.iter().filter_map(|pem| Certificate::parse_all(pem.as_bytes()).ok());
        let chain = chains.find(|chain| chain[0].subject() == credential.leaf().issuer())?;
        let chained = credential.with_issuers(&chain).ok()?;
        let mut policies =
            self.in_force(step).into_iter().chain([&self.rules]).flat_map(Rules::policies);
        let is_refused = policies.any(|policy| {
            policy.forbidden_in(credential.algorithms()).is_none()
                && policy.forbidden_in(chained.algorithms()).is_some()
        });
        (!is_refused
            && chained.not_after() == credential.not_after()
            && chained.check_dates(now).is_ok())
        .then_some(chained)
    }

    /// The certificates that a node must have.
    pub fn needs(&self, member: &Member, step: Step) -> Algorithms {
        let coming = self.rules.certificates_for(&member.labels);
        let present = self.node_policy(&member.labels, step).certificates;
        // A replica can get a standby certificate at any time, and the control channel takes no classical one.
        let needs_standby =
            !member.is_replica() || !present.iter().any(|one| one.is_quantum_safe());
        distinct(present.into_iter().chain(coming).chain(needs_standby.then_some(STANDBY)))
    }

    /// Whether it revokes this node, or the join token that it enrolled with.
    pub fn has_removed(&self, node_id: NodeId) -> bool {
        node_id.prefixes().iter().any(|prefix| self.removed.contains_key(&prefix.to_string()))
    }

    pub fn orders(&self, node: &str, step: Step) -> Result<Addresses> {
        flows::orders(node, &self.in_force(step))
    }

    /// Compares with each of the earlier rules, and not with their union: a node that hasn't confirmed
    /// an interrupted rollout is still on the older ones alone.
    pub fn affects(&self, node: &str, labels: &Labels) -> bool {
        let orders = |step| self.orders(node, step).ok();
        let target = self.rules.node_policy(labels);
        self.from.iter().any(|rules| rules.node_policy(labels) != target)
            || orders(Step::Certify) != orders(Step::Require)
            // Any policy may change which chains it shows.
            || !self.chains.is_empty()
            // A rotation's next phase goes by every node having confirmed the latest revision.
            || self.keys.phase != Phase::Done
    }

    /// What the control plane accepts on its channel.
    pub fn channel(&self, step: Step) -> Policy {
        Policy::control_channel(self.in_force(step).into_iter().flat_map(Rules::policies))
    }

    /// Whether every node's policy permits this connection. A banned algorithm mustn't be usable to
    /// lift its own ban.
    pub fn permits_everywhere(&self, session: &Session) -> bool {
        self.rules.policies().all(|policy| fits(session, &Policy::control_channel([policy])))
    }

    /// What one node offers there.
    pub fn channel_for(&self, labels: &Labels, step: Step) -> Policy {
        Policy::control_channel([&self.node_policy(labels, step).policy])
    }
}

pub fn fits(session: &Session, policy: &Policy) -> bool {
    let chain = session.peer.as_ref().map_or(&[][..], |peer| &peer.chain_summary.algorithms);
    session.check_against(policy).is_ok() && policy.forbidden_in(chain).is_none()
}

impl Signed {
    /// `keys` has one for each generation, and it says which of them signed it.
    pub fn verify(self, keys: &[RevisionKey]) -> Result<Verified> {
        #[derive(Default, Deserialize)]
        struct SignedWith {
            keys: KeyState,
        }
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }
        let signature = crate::base64::decode(&self.signature).unwrap_or_default();
        let SignedWith { keys: claimed } = serde_json::from_str(&self.body).unwrap_or_default();
        let key = (claimed.generation as usize).checked_sub(1).and_then(|index| keys.get(index));
        key.filter(|key| {
            qshield_crypto::verify(STANDBY, &key.0, self.body.as_bytes(), CONTEXT, &signature)
                .is_ok()
        })
        .context("its signature isn't the fleet's revision key's")?;
        let Format { format } = serde_json::from_str(&self.body)?;
        ensure!(format == FORMAT, "it has format {format}; upgrade qshield");
        let revision =
            serde_json::from_str(&self.body).context("this qshield can't use it; upgrade it")?;
        Ok(Verified { revision, digest: sha256(&self.body), signed: self })
    }
}

impl Step {
    const ALL: [Self; 3] = [Self::Certify, Self::Accept, Self::Require];

    pub fn name(self) -> &'static str {
        match self {
            Self::Certify => "certify",
            Self::Accept => "accept",
            Self::Require => "require",
        }
    }

    pub fn next(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied()
    }
}

impl Position {
    /// One number in the same order, for a database.
    pub fn rank(self) -> i64 {
        i64::from(self.revision) * 10 + self.step as i64
    }

    /// Absent for 0, which stands for a node that has confirmed nothing.
    pub fn of_rank(rank: i64) -> Option<Self> {
        let step = *Step::ALL.get(usize::try_from(rank % 10).ok()?)?;
        Some(Self { revision: u32::try_from(rank / 10).ok().filter(|number| *number > 0)?, step })
    }
}
