//! Compares links with a TLS connection for each client: `cargo bench --workspace --bench links`.
//!
//! Each side of the comparison is the real program twice, as `connect` and `serve`. It needs Linux.
#![allow(clippy::unwrap_used, unreachable_pub)]

#[allow(dead_code)]
#[path = "../../tests/operator/support/pki.rs"]
mod pki;
#[path = "../../tests/support/mod.rs"]
mod support;

mod cpu;
mod latency;
mod pair;
mod pause;

fn main() {
    // `cargo test --all-targets` runs this too, but only `cargo bench` passes the flag.
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let parts: [(&str, fn()); 4] = [
        ("latency", latency::run),
        ("connections", cpu::per_connection),
        ("bytes", cpu::per_gib),
        ("pause", pause::run),
    ];
    let is_named = |part: &str| arguments.iter().any(|argument| argument == part);
    let runs_all = !parts.iter().any(|(name, _)| is_named(name));
    parts.iter().filter(|(name, _)| runs_all || is_named(name)).for_each(|(_, run)| run());
}

/// Prints a row as "median (least–most)", and gives the median.
fn row(name: &str, mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    let (median, most) = (samples[samples.len() / 2], samples[samples.len() - 1]);
    println!("  {name:<48} {median:.2} ({:.2}–{most:.2})", samples[0]);
    median
}

fn verdict(what: &str, figure: f64, limit: f64) {
    let word = if figure <= limit { "met" } else { "MISSED" };
    println!("  {what}: {figure:.2}, against at most {limit}: {word}");
}
