//! The keys that a route has when its listener speaks HTTP.

use std::path::PathBuf;
use std::time::Duration;

use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};

use super::{label, switch};
use crate::config::http::{Http, Tokens};
use crate::config::http_quota::Quota;
use crate::config::http_rule::{self, Admits, PathPattern, Rule};

const TOKEN_LIFETIME: Duration = Duration::from_mins(10);
const MAX_TOKEN_LIFETIME: Duration = Duration::from_hours(12);

/// What is left out comes from `inherited`.
pub(crate) fn read(table: &mut Table<'_>, inherited: Http) -> Result<Http, FileError> {
    let rules = table.tables("rule")?.into_iter().map(rule).collect::<Result<Vec<_>, _>>()?;
    let mut quotas = Vec::new();
    for table in table.tables("limit")? {
        quotas.push(quota(table, &quotas)?);
    }
    let tokens = table.table("tokens")?.map(|table| tokens(table, inherited.tokens.clone()));
    Ok(Http {
        rules: if rules.is_empty() { inherited.rules } else { rules },
        quotas: if quotas.is_empty() { inherited.quotas } else { quotas },
        tokens: tokens.transpose()?.or(inherited.tokens),
        upstream_http: table.one("upstream_http", str::parse)?.or(inherited.upstream_http),
        reuse_after_body: table.one("reuse_after_body", switch)?.or(inherited.reuse_after_body),
        response_timeout: table.one("response_timeout", str::parse)?.or(inherited.response_timeout),
    })
}

fn rule(mut table: Table<'_>) -> Result<Rule, FileError> {
    let roles = table.list("roles", http_rule::role)?;
    let is_public = table.one("public", switch)?.unwrap_or(false);
    let tenants = table.list("tenants", str::parse)?.unwrap_or_default();
    let methods = table.list("methods", http_rule::method)?;
    let paths: Option<Vec<PathPattern>> = table.list("paths", str::parse)?;
    let legacy = table.one("legacy", switch)?.unwrap_or(false);
    table.finish()?;

    let methods = methods
        .ok_or_else(|| table.error("`methods` is missing; list them, or write \"*\" for all"))?;
    let paths = paths
        .ok_or_else(|| table.error("`paths` is missing; list them, or write \"/**\" for all"))?;
    let names_tenant = !tenants.is_empty() || paths.iter().any(PathPattern::names_tenant);
    let admits = match (roles, is_public) {
        (Some(roles), false) => Admits::Roles(roles),
        (None, true) if !names_tenant => Admits::Anyone,
        (None, false) => {
            return Err(table.error("`roles` is missing; list them, or write \"*\" for every verified client, or public = true"));
        }
        _ => {
            return Err(table
                .error_at("public", "a public rule is for anyone, so it has no roles or tenant"));
        }
    };
    Ok(Rule { admits, tenants, methods, paths, legacy })
}

fn quota(mut table: Table<'_>, earlier: &[Quota]) -> Result<Quota, FileError> {
    let count =
        |text: &str| text.parse().map_err(|_| format!("{text:?} isn't a whole number above zero"));
    let quota = Quota {
        tenants: table.list("tenants", str::parse)?.unwrap_or_default(),
        rate: table.one("rate", str::parse)?,
        burst: table.one("burst", count)?,
        concurrent: table.one("concurrent", count)?,
    };
    table.finish()?;
    let overlaps = |other: &Quota| {
        other.tenants == quota.tenants
            || other.tenants.iter().any(|one| quota.tenants.contains(one))
    };
    if quota.rate.is_none() && (quota.burst.is_some() || quota.concurrent.is_none()) {
        Err(table.error("`rate` is missing; give one such as \"100/s\", or `concurrent` alone"))
    } else if earlier.iter().any(overlaps) {
        Err(table.error(
            "another limit is for the same tenants; keep one for each, and one with no `tenants`",
        ))
    } else {
        Ok(quota)
    }
}

fn tokens(mut table: Table<'_>, inherited: Option<Tokens>) -> Result<Tokens, FileError> {
    let keys = table.one("keys", str::parse::<PathBuf>)?.map(|path| table.resolve(&path));
    let audience = table.one("audience", label)?;
    let lifetime = table.one("lifetime", |text| {
        let fits = |time: &Duration| (Duration::from_secs(1)..=MAX_TOKEN_LIFETIME).contains(time);
        Some(toml_file::duration(text)?)
            .filter(fits)
            .ok_or_else(|| "a token lasts from 1s to 12h".to_owned())
    })?;
    table.finish()?;
    let inherited = inherited.as_ref();
    Ok(Tokens {
        keys: keys.or(inherited.map(|old| old.keys.clone())).ok_or_else(|| {
            table.error("`keys` is missing; name a file made with `qshield token rotate FILE`")
        })?,
        audience: audience.or(inherited.map(|old| old.audience.clone())).ok_or_else(|| {
            table.error("`audience` is missing; name the service that its tokens are for")
        })?,
        lifetime: lifetime.or(inherited.map(|old| old.lifetime)).unwrap_or(TOKEN_LIFETIME),
    })
}
