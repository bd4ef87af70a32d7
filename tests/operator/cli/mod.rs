//! The command line, packaging, and files from earlier releases.

mod commands;
mod docs;
mod packaging;
mod stored_formats;
