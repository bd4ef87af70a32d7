//! Keys and encrypted files.

mod age_files;
mod keys;
