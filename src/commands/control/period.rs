//! Times as operators type them.

use clap::Args;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use qshield_fleet::api::PeriodQuery;

#[derive(Args)]
pub(super) struct Period {
    /// The start: a time with its zone, a day in UTC, or how long ago, such as 7d
    #[arg(long, visible_alias = "since", value_name = "TIME", value_parser = start)]
    from: Option<String>,
    /// The end, in the same forms; a day counts whole [default: now]
    #[arg(long, value_name = "TIME", value_parser = end)]
    to: Option<String>,
}

impl Period {
    pub(super) fn query(self) -> PeriodQuery {
        PeriodQuery { from: self.from, to: self.to }
    }
}

pub(super) fn start(text: &str) -> Result<String, &'static str> {
    time(text, Some)
}

fn end(text: &str) -> Result<String, &'static str> {
    time(text, |day| day.tomorrow().ok())
}

fn time(text: &str, edge: fn(Date) -> Option<Date>) -> Result<String, &'static str> {
    let day = || TimeZone::UTC.to_timestamp(edge(Date::strptime("%F", text).ok()?)?.into()).ok();
    let ago = || {
        Timestamp::now()
            .checked_sub(SignedDuration::try_from(humantime::parse_duration(text).ok()?).ok()?)
            .ok()
    };
    let time = text.parse().ok().or_else(day).or_else(ago).filter(|time| time.as_second() >= 0);
    time.map(|time| time.to_string())
        .ok_or("write a time after 1970, such as 2027-01-31T12:00:00Z, 2027-01-31 or 7d")
}
