//! Who belongs to the fleet, and who may call its API.

pub(crate) mod admission;
pub(crate) mod certificates;
pub(crate) mod grants;
pub(crate) mod invites;
pub(crate) mod join_tokens;
pub(crate) mod pods;
pub(crate) mod removal;
pub(crate) mod replicas;
