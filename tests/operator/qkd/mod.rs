//! Key managers: the client, `qkd status` and `qkd simulate`.

mod client;
mod simulate;
mod status;

const SAES: [&str; 2] = ["site-a", "site-b"];

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} in:\n{text}");
}
