//! Classifying traffic by watching it, in a file or on an interface.

mod buffers;
mod file;
mod filter;
mod flow;
mod flows;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod live;
mod packet;
mod protocols;
#[cfg(test)]
mod tests;

pub use file::Captures;
pub use filter::Filter;
pub use live::Live;
