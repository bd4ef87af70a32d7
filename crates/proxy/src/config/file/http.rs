//! The keys that a route has when its listener speaks HTTP.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::Duration;

use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};

use super::{label, locate, switch};
use crate::config::http::headers::HeaderEdits;
use crate::config::http::quota::Quota;
use crate::config::http::rule::{self, Admits, PathPattern, Prefix, Rule};
use crate::config::http::{Forwarding, Http, PathRoute, Tokens};
use crate::config::settings::{self, Forward};

const TOKEN_LIFETIME: Duration = Duration::from_mins(10);
const MAX_TOKEN_LIFETIME: Duration = Duration::from_hours(12);

/// What is left out comes from `inherited`, except for its paths: they are parts of another site.
pub(crate) fn read(
    table: &mut Table<'_>,
    inherited: Http,
    forward: &Forward,
    joined: bool,
) -> Result<Http, FileError> {
    let rules = table.tables("rule")?.into_iter().map(rule).collect::<Result<Vec<_>, _>>()?;
    let mut quotas = Vec::new();
    for table in table.tables("limit")? {
        quotas.push(quota(table, &quotas)?);
    }
    let tokens = table.table("tokens")?.map(|table| tokens(table, inherited.tokens.clone()));
    let trusted_proxy = table.list("trusted_proxy", qshield_base::network::parse)?;
    let forwarding = forwarding(table, inherited.forwarding)?;
    let mut paths = Vec::new();
    for table in table.tables("path")? {
        paths.push(path(table, (forward, &forwarding), &paths, joined)?);
    }
    paths.sort_by_key(|path| Reverse(path.prefix.depth()));
    Ok(Http {
        rules: if rules.is_empty() { inherited.rules } else { rules },
        quotas: if quotas.is_empty() { inherited.quotas } else { quotas },
        tokens: tokens.transpose()?.or(inherited.tokens),
        trusted_proxy: trusted_proxy.unwrap_or(inherited.trusted_proxy),
        forwarding,
        paths,
    })
}

fn forwarding(table: &mut Table<'_>, inherited: Forwarding) -> Result<Forwarding, FileError> {
    let mut edits = |set, remove| {
        let to_set = table.list(set, settings::header_to_set).map_err(|error| {
            let advice = "write a list such as [\"Name: value\"], and not a table";
            table.tables(set).map_or(error, |_| table.error_at(set, advice))
        });
        Ok::<_, FileError>(HeaderEdits::new(
            to_set?.unwrap_or_default(),
            table.list(remove, settings::header_to_remove)?.unwrap_or_default(),
        ))
    };
    let request = edits("set_request_header", "remove_request_header")?;
    let response = edits("set_response_header", "remove_response_header")?;
    let allow_upgrade = table.list("allow_upgrade", settings::upgrade_protocol)?;
    Ok(Forwarding {
        upstream_http: table.one("upstream_http", str::parse)?.or(inherited.upstream_http),
        reuse_after_body: table.one("reuse_after_body", switch)?.or(inherited.reuse_after_body),
        response_timeout: table.one("response_timeout", str::parse)?.or(inherited.response_timeout),
        allow_upgrade: allow_upgrade.unwrap_or(inherited.allow_upgrade),
        request_headers: request.over(inherited.request_headers),
        response_headers: response.over(inherited.response_headers),
    })
}

fn path(
    mut table: Table<'_>,
    of_route: (&Forward, &Forwarding),
    earlier: &[PathRoute],
    joined: bool,
) -> Result<PathRoute, FileError> {
    let prefix: Option<Prefix> = table.one("prefix", str::parse)?;
    let forward = super::forward(&mut table, of_route.0.clone(), joined)?;
    let mut inherited = of_route.1.clone();
    // It vouches for one service, and not for another.
    inherited.reuse_after_body.take_if(|_| forward.to != of_route.0.to);
    let forwarding = forwarding(&mut table, inherited)?;
    table.finish()?;
    let prefix =
        prefix.ok_or_else(|| table.error("`prefix` is missing; give one such as \"/api\""))?;
    if earlier.iter().any(|other| other.prefix == prefix) {
        return Err(table.error_at("prefix", "another path has this prefix"));
    }
    locate(&table, forwarding.check(&forward))?;
    Ok(PathRoute { prefix, forward, forwarding })
}

fn rule(mut table: Table<'_>) -> Result<Rule, FileError> {
    let roles = table.list("roles", rule::role)?;
    let is_public = table.one("public", switch)?.unwrap_or(false);
    let tenants = table.list("tenants", str::parse)?.unwrap_or_default();
    let methods = table.list("methods", rule::method)?;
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
