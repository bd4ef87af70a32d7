//! What an emulated path does to packets, as people write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use qshield_base::units;

const MAX_ROUND_TRIP: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct EmulatedPath {
    name: String,
    pub(super) round_trip: Duration,
    /// The share of packets lost in each direction.
    pub(super) loss: f64,
    pub(super) bits_per_second: Option<f64>,
    pub(super) mtu: u16,
    /// Larger packets vanish, with no ICMP to say so.
    pub(super) drops_over: Option<u16>,
}

impl FromStr for EmulatedPath {
    type Err = String;

    /// A name, settings, or a name with changes: `wan,loss=1%`.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut path = Self {
            name: text.trim().to_owned(),
            round_trip: Duration::ZERO,
            loss: 0.0,
            bits_per_second: None,
            mtu: 1500,
            drops_over: None,
        };
        for (part, place) in
            text.split([',', ';']).map(str::trim).filter(|part| !part.is_empty()).zip(0..)
        {
            let (key, value) =
                part.split_once('=').map_or((part, ""), |(key, value)| (key.trim(), value.trim()));
            let mut named = |milliseconds, loss| {
                (path.round_trip, path.loss) = (Duration::from_millis(milliseconds), loss)
            };
            match (key.to_ascii_lowercase().as_str(), place, value) {
                ("lan", 0, "") => named(1, 0.0),
                ("wan", 0, "") => named(75, 0.001),
                ("edge", 0, "") => named(150, 0.01),
                ("delay" | "rtt", ..) => path.round_trip = round_trip(value)?,
                ("loss", ..) => path.loss = loss(value)?,
                ("bandwidth", ..) => path.bits_per_second = Some(bits_per_second(value)?),
                ("mtu", ..) => path.mtu = packet_size(value)?,
                ("drop-over", ..) => path.drops_over = Some(packet_size(value)?),
                _ => {
                    return Err(format!(
                        "{part:?} is unknown; start with lan, wan or edge if you like, and then give delay=75ms, \
                         loss=0.1%, bandwidth=10Mbit/s, mtu=1500 or drop-over=1300, with commas between"
                    ));
                }
            }
        }
        Ok(path)
    }
}

fn round_trip(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| *time <= MAX_ROUND_TRIP);
    time.ok_or("the delay is a round trip of up to 5s with its unit, such as 75ms")
}

/// A bare 1 could be all or a hundredth, so the sign is needed.
fn loss(text: &str) -> Result<f64, &'static str> {
    let percent = text
        .strip_suffix('%')
        .or((text == "0").then_some(text))
        .and_then(|it| it.trim().parse().ok());
    let percent = percent.filter(|percent: &f64| (0.0..=50.0).contains(percent));
    percent
        .map(|percent| percent / 100.0)
        .ok_or("the loss is from 0% to 50%, with the sign, such as 0.1%")
}

fn bits_per_second(text: &str) -> Result<f64, String> {
    let rate = Some(units::bits_per_second(text)?).filter(|rate| (1e4..=1e11).contains(rate));
    Ok(rate.ok_or("the bandwidth is from 10kbit/s to 100Gbit/s")?)
}

fn packet_size(text: &str) -> Result<u16, &'static str> {
    text.parse()
        .ok()
        .filter(|bytes| (576..=9000).contains(bytes))
        .ok_or("a packet's size is from 576 to 9000 bytes")
}

impl fmt::Display for EmulatedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_path_reads_as_people_type_it() {
        for text in [
            "wan,loss=1%,bandwidth=10Mbit/s",
            " WAN; Loss = 1 %; bandwidth=10 Mbps,",
            "bandwidth=0.01G,rtt=75ms,loss=1%",
        ] {
            let path: EmulatedPath = text.parse().unwrap();
            assert_eq!(
                (path.round_trip.as_millis(), path.loss, path.bits_per_second),
                (75, 0.01, Some(1e7))
            );
        }
        for (text, cause) in [
            ("loss=1", "with the sign"),
            ("loss=51%", "to 50%"),
            ("delay=75", "with its unit"),
            ("delay=6s", "up to 5s"),
            ("bandwidth=10MB/s", "in bytes"),
            ("bandwidth=1kbit/s", "from 10kbit/s"),
            ("mtu=575", "from 576"),
            ("loss=1%,wan", "\"wan\" is unknown"),
        ] {
            assert!(text.parse::<EmulatedPath>().unwrap_err().contains(cause), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_text_panics_or_passes_the_limits(text in "((delay|loss|bandwidth|mtu)=[-0-9.eé]{0,4}(%|ms|s|M|é|NaN|Gbps)?,){0,3}") {
            if let Ok(path) = text.parse::<EmulatedPath>() {
                prop_assert!((0.0..=0.5).contains(&path.loss) && path.round_trip <= MAX_ROUND_TRIP);
            }
        }
    }
}
