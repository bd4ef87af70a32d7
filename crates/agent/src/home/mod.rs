//! What a node stores in its home.

pub(crate) mod certificates;
pub(crate) mod folder;
pub(crate) mod revisions;
