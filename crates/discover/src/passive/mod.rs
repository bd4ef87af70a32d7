//! Classifying traffic by watching it, in a file or on an interface.

mod buffers;
mod file;
mod filter;
mod flow;
mod flows;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
#[cfg(target_os = "linux")]
mod live;
mod packet;
mod protocols;
#[cfg(test)]
mod tests;

pub use file::Captures;
pub use filter::Filter;
#[cfg(target_os = "linux")]
pub use live::Live;
