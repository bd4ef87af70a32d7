//! Classifying traffic by watching it, in a file or on an interface.

pub(crate) mod cleartext;
mod datagram;
mod dns;
mod dtls;
mod file;
mod flow;
mod flows;
mod fragments;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod generations;
mod live;
mod logins;
mod packet;
mod quic;
mod reassembly;
mod sensitive;
mod stream;
#[cfg(test)]
mod tests;
mod unrecognised;

pub use file::Captures;
pub use live::Live;
