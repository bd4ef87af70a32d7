//! For the targets in fuzz/.

use serde::de::DeserializeOwned;

use super::objects::{PodSummary, ServiceSummary, SliceSummary};
use super::table;
use super::watch::Objects;

/// Each is a JSON list.
pub fn mesh([pods, services, slices]: [&[u8]; 3]) {
    table::build(
        &summaries(pods, PodSummary::of),
        &summaries(services, ServiceSummary::of),
        &summaries(slices, SliceSummary::of),
    );
}

/// An object's UID is its place in the list.
fn summaries<K: DeserializeOwned, T>(json: &[u8], summarize: fn(K) -> T) -> Objects<T> {
    let all: Vec<K> = serde_json::from_slice(json).unwrap_or_default();
    all.into_iter().enumerate().map(|(index, one)| (index.to_string(), summarize(one))).collect()
}
