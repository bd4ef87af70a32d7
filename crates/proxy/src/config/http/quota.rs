//! The limits that an HTTP route sets for tenants.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use qshield_pki::Label;

#[derive(Clone, Debug)]
pub(crate) struct Quota {
    /// Empty for each tenant that no other names.
    pub(crate) tenants: Vec<Label>,
    pub(crate) rate: Option<Rate>,
    /// The rate's count if not given.
    pub(crate) burst: Option<NonZeroU32>,
    pub(crate) concurrent: Option<NonZeroU32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub(crate) count: NonZeroU32,
    pub(crate) period: Duration,
}

impl Quota {
    pub(crate) fn find<'a>(all: &'a [Self], tenant: Option<&Label>) -> Option<&'a Self> {
        let named = tenant.and_then(|tenant| all.iter().find(|one| one.tenants.contains(tenant)));
        named.or_else(|| all.iter().find(|one| one.tenants.is_empty()))
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (count, unit) = text.split_once('/')?;
            let period =
                humantime::parse_duration(&format!("1{}", unit.trim().to_lowercase())).ok();
            let period = period
                .filter(|period| [1, 60, 3600, 86_400].map(Duration::from_secs).contains(period));
            Some(Self { count: count.trim().parse().ok()?, period: period? })
        };
        parse().ok_or_else(|| {
            format!("{text:?} isn't a rate; write one such as \"100/s\", \"600/min\" or \"1000/h\"")
        })
    }
}
