//! Numbers and their units, as people type them.

use crate::page::figure;

const PREFIXES: [(&str, f64); 5] = [("", 1.0), ("k", 1e3), ("M", 1e6), ("G", 1e9), ("T", 1e12)];

/// Zero or more. It may have thousands set apart, and a decimal comma.
pub fn number(text: &str) -> Result<f64, String> {
    let wrong = || format!("{text:?} isn't a number; write one such as 1500 or 2.5");
    if may_be_thousands(text, ',') {
        let (whole, fraction) = (text.replace(',', ""), text.replace(',', "."));
        return Err(format!("{text:?} could be {whole} or {fraction}; write it without the comma"));
    }
    let is_decimal = |mark: &str| text.matches(mark).count() == 1;
    let mark = text.rfind([',', '.']).filter(|at| is_decimal(&text[*at..=*at]));
    let (whole, fraction) = mark.map_or((text, ""), |at| (&text[..at], &text[at + 1..]));
    let groups = Vec::from_iter(whole.split([',', '.', '_', '\'', '’', ' ', '\u{a0}', '\u{202f}']));
    if groups[1..].iter().any(|group| group.len() != 3) {
        return Err(wrong());
    }
    let plain = groups.concat() + mark.map_or("", |_| ".") + fraction;
    match plain.parse::<f64>() {
        Ok(value) if value < 0.0 => Err(format!("{text} is negative; give zero or more")),
        Ok(value) if value.is_finite() => Ok(value.abs()),
        _ => Err(wrong()),
    }
}

/// Whether a lone `mark` has before and after it what a thousands separator would.
pub fn may_be_thousands(text: &str, mark: char) -> bool {
    text.split_once(mark).is_some_and(|(before, after)| {
        let are_digits = before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_digit());
        are_digits
            && (1..=3).contains(&before.len())
            && !before.starts_with('0')
            && after.len() == 3
    })
}

/// `10 Mbit/s`, `10Mbps` or `1.5G`.
pub fn bits_per_second(text: &str) -> Result<f64, String> {
    let (value, unit) = scaled(text, "10Mbit/s")?;
    let (stem, lower) = (unit.trim_end_matches(['/', 'p', 'P', 's', 'S']), unit.to_lowercase());
    if stem == "B" || stem == "iB" || lower.starts_with("byte") {
        return Err(format!(
            "{text:?} is in bytes; give bits, such as 10Mbit/s, which is eight times the number"
        ));
    }
    let known = ["", "b", "bps", "b/s", "bit", "bits", "bit/s", "bits/s", "bit/sec", "b/sec"];
    known.contains(&&*lower).then_some(value).ok_or_else(|| unknown_unit(text, "10Mbit/s"))
}

/// `3.2GHz`.
pub fn hertz(text: &str) -> Result<f64, String> {
    let (value, unit) = scaled(text, "3.2GHz")?;
    ["", "hz"]
        .contains(&&*unit.to_lowercase())
        .then_some(value)
        .ok_or_else(|| unknown_unit(text, "3.2GHz"))
}

/// `1500`, `16kB` or `16 KiB`.
pub fn bytes(text: &str) -> Result<f64, String> {
    let (digits, unit) = split(text);
    let binary = [("kib", 1024.0), ("mib", 1_048_576.0), ("gib", 1_073_741_824.0), ("", 1.0)];
    if let Some((_, scale)) = binary.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name)) {
        return Ok(number(digits)? * scale);
    }
    let (value, unit) = scaled(text, "16kB")?;
    ["", "B", "byte", "bytes"]
        .contains(&unit)
        .then_some(value)
        .ok_or_else(|| unknown_unit(text, "16kB"))
}

/// `1500`, `1500/s`, `1.5k` or `90000/min`.
pub fn per_second(text: &str) -> Result<f64, String> {
    let (amount, period) = text.split_once('/').unwrap_or((text, "s"));
    let seconds = match period.trim().to_lowercase().as_str() {
        "s" | "sec" | "second" => Some(1.0),
        "min" | "minute" => Some(60.0),
        "h" | "hour" => Some(3600.0),
        _ => None,
    };
    let (digits, prefix) = split(amount);
    let value = number(if digits.is_empty() { text } else { digits })?;
    let scale = PREFIXES.iter().find(|(name, _)| prefix.replace('K', "k") == *name);
    let rate = scale.zip(seconds).map(|((_, scale), seconds)| value * scale / seconds);
    rate.ok_or_else(|| unknown_unit(text, "1500 or 1500/s"))
}

/// `0.25` or `25%`, from none to all.
pub fn share(text: &str) -> Result<f64, String> {
    let value = ratio(text)?;
    (value <= 1.0).then_some(value).ok_or_else(|| {
        format!("{text} is more than all; give a share such as 0.25, or a percentage such as 25%")
    })
}

/// `1.5` or `150%`.
pub fn ratio(text: &str) -> Result<f64, String> {
    text.strip_suffix('%')
        .map_or_else(|| number(text), |percent| Ok(number(percent.trim())? / 100.0))
}

/// Such as `39.2 Mbit/s`.
pub fn with_prefix(value: f64, unit: &str) -> String {
    let (prefix, scale) =
        PREFIXES.iter().rfind(|(_, scale)| value >= *scale).unwrap_or(&PREFIXES[0]);
    format!("{} {prefix}{unit}", figure(value / scale))
}

/// The number, and what follows it. An exponent belongs to the number.
fn split(text: &str) -> (&str, &str) {
    let (digits, unit) =
        text.split_at(text.rfind(|letter: char| letter.is_ascii_digit()).map_or(0, |at| at + 1));
    (digits.trim(), unit.trim())
}

/// The value with its prefix applied, and the rest of its unit.
fn scaled<'a>(text: &'a str, example: &str) -> Result<(f64, &'a str), String> {
    let (digits, unit) = split(text);
    if digits.is_empty() || unit.is_empty() {
        return Err(format!("{text:?} needs a number and its unit, such as {example}"));
    }
    let prefixed = PREFIXES[1..].iter().find_map(|(name, scale)| {
        let (prefix, rest) = unit.split_at_checked(1)?;
        prefix.eq_ignore_ascii_case(name).then_some((*scale, rest))
    });
    let (scale, rest) = prefixed.unwrap_or((1.0, unit));
    Ok((number(digits)? * scale, rest))
}

fn unknown_unit(text: &str, example: &str) -> String {
    format!("{text:?} has an unknown unit; write it like {example}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Reader = fn(&str) -> Result<f64, String>;

    #[test]
    fn each_way_of_typing_gives_the_same_value() {
        let cases: [(Reader, f64, &[&str]); 7] = [
            (
                bits_per_second,
                1e7,
                &[
                    "10 Mbit/s",
                    "10Mbps",
                    "10mbps",
                    "10M",
                    "0.01G",
                    "0,01 Gb/s",
                    "10 MBit/s",
                    "1e7 bps",
                    "10 000 kbit/s",
                ],
            ),
            (hertz, 3.25e9, &["3.25GHz", "3250 MHz", "3,25 ghz", "3.25G"]),
            (bytes, 16_384.0, &["16384", "16 KiB", "16.384kB", "16384 bytes"]),
            (
                per_second,
                1500.0,
                &["1500", "1500/s", "1.5k", "1.5K / sec", "90000/min", "1.5E+03", "1 500"],
            ),
            (share, 0.001, &["0.001", "0.1%", "0,1 %", "1e-3", "0,001"]),
            (number, 1_234_567.5, &["1,234,567.5", "1.234.567,5", "1'234'567.5", "+1234567.50"]),
            (number, 1_234_567.0, &["1,234,567", "1.234.567", "1_234_567"]),
        ];
        for (read, expected, texts) in cases {
            for text in texts {
                assert!((read(text).unwrap() / expected - 1.0).abs() < 1e-12, "{text}");
            }
        }
    }

    #[test]
    fn what_is_ambiguous_or_wrong_is_refused_with_the_cause() {
        let cases: [(Reader, &str, &[&str]); 9] = [
            (
                bits_per_second,
                "in bytes",
                &["10MB/s", "10MBps", "10 MB", "10MBPS", "10 MiB/s", "10 Mbyte/s"],
            ),
            (bits_per_second, "its unit", &["10", "fast", ""]),
            (bits_per_second, "unknown unit", &["10 GHz", "10 Mibit/s", "10 Mpps"]),
            (bytes, "unknown unit", &["16kb", "16 kbit"]),
            (per_second, "negative", &["-5", "-1k"]),
            (per_second, "unknown unit", &["5/day", "5m", "5 Mbps"]),
            (number, "could be 1500 or 1.500", &["1,500"]),
            (number, "isn't a number", &["NaN", "inf", "1e999", "1.2.3", "1 5", "", "#N/A"]),
            (share, "more than all", &["25", "101%"]),
        ];
        for (read, cause, texts) in cases {
            for text in texts {
                assert!(read(text).unwrap_err().contains(cause), "{text}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_text_panics_or_gives_a_negative(text in "[-0-9.,e é%/kMBbps]{0,8}") {
            for read in [bits_per_second, hertz, bytes, per_second, share] {
                prop_assert!(read(&text).ok().is_none_or(|value| value >= 0.0));
            }
        }
    }
}
