//! Judging traffic by watching it, in a file or on an interface.

mod assembly;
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
mod sensitive;
mod stream;
#[cfg(test)]
mod tests;
mod unrecognised;

pub use file::Captures;
pub use live::Live;
