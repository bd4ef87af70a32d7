//! Helpers that are not particular to qshield. Internal, with no stable API.

pub mod backoff;
pub mod csv_export;
pub mod csv_file;
pub mod files;
pub mod network;
pub mod page;
pub mod text;
pub mod token_bucket;
pub mod toml_file;
pub mod units;

pub use files::read_text;

/// Keeps the first of each, in order. For short lists.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
