//! Time as it is stored and sent: milliseconds since 1970.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub type Millis = i64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;
/// The end of the year 9999, past which no date can be written.
const LATEST: Millis = 253_402_300_799_999;

pub fn now() -> Millis {
    of(SystemTime::now())
}

pub fn of(time: SystemTime) -> Millis {
    span(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub fn span(duration: Duration) -> Millis {
    duration.as_millis().try_into().unwrap_or(LATEST).min(LATEST)
}

pub fn system_time(time: Millis) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(time.clamp(0, LATEST).cast_unsigned())
}

pub fn date(time: Millis) -> String {
    humantime::format_rfc3339_seconds(system_time(time)).to_string()
}
