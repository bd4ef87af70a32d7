//! The control plane. Internal to qshield, with no stable API.

pub mod plane;
