//! For the targets in fuzz/.

pub use crate::cluster::fuzzing::mesh;
pub use crate::policies::fuzz_resource as policy;
pub use crate::scan::ingress::fuzz_object as ingress;
