//! Joining two findings that have the same key.

use crate::finding::{Finding, Found, MAX_CLIENTS, NetworkFinding, Status};

impl Finding {
    /// `count` joins their counts of connections. Says whether `other` showed new sensitive data.
    pub(super) fn merge_from(&mut self, other: Self, count: fn(u64, u64) -> u64) -> bool {
        let is_earlier = other.first_seen.is_some()
            && (self.first_seen.is_none() || other.first_seen < self.first_seen);
        if is_earlier {
            self.first_seen = other.first_seen;
        }
        self.last_seen = self.last_seen.max(other.last_seen);
        if other.risk > self.risk {
            (self.risk, self.risk_reasons, self.advice) =
                (other.risk, other.risk_reasons, other.advice);
            self.data_lifetime_years = other.data_lifetime_years;
        }
        let (Found::Network(known), Found::Network(other)) = (&mut self.found, other.found) else {
            return false;
        };
        let is_update = !other.sensitive.is_subset(&known.sensitive);
        known.connections = count(known.connections, other.connections);
        known.client = other.client.filter(|_| is_earlier).or(known.client);
        known.merge_from(*other);
        is_update
    }
}

impl NetworkFinding {
    fn merge_from(&mut self, mut other: Self) {
        let knows_more = |one: &Self| {
            (
                one.authentication != Status::Unknown,
                one.authentication,
                !one.chain.is_empty(),
                one.signature.is_some(),
            )
        };
        if knows_more(&other) > knows_more(self) {
            (self.authentication, self.signature) = (other.authentication, other.signature);
            (self.chain, self.weakest_link) = (other.chain, other.weakest_link);
        }
        self.name = self.name.take().or(other.name);
        self.transport = self.transport.or(other.transport);
        self.supported = self.supported.take().or(other.supported);
        (self.hello_retry, self.resumed) =
            (self.hello_retry.max(other.hello_retry), self.resumed.max(other.resumed));
        self.sensitive.append(&mut other.sensitive);
        self.sources.append(&mut other.sources);
        other.notes.into_iter().for_each(|note| self.note(note));
        self.clients.append(&mut other.clients);
        while self.clients.len() > MAX_CLIENTS {
            self.clients.pop_last();
        }
    }
}
