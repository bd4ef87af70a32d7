//! Who may do what. A rule only ever allows, so their order doesn't matter.

use std::borrow::Cow;
use std::str::FromStr;

use hyper::Method;
use qshield_pki::{Claims, Label};

use super::{ambiguity, path};

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(crate) admits: Admits,
    /// Empty for every tenant, and for clients with none.
    pub(crate) tenants: Vec<Label>,
    /// `None` stands for any.
    pub(crate) methods: Vec<Option<Method>>,
    pub(crate) paths: Vec<PathPattern>,
    /// Whether it also holds for a client that proved itself with classical cryptography.
    pub(crate) legacy: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Admits {
    Anyone,
    /// `None` stands for every verified client.
    Roles(Vec<Option<Label>>),
}

#[derive(Clone, Debug)]
pub(crate) struct PathPattern(Vec<Part>);

/// A path and all below it, by whole segments.
#[derive(Clone, Debug)]
pub(crate) struct Prefix {
    pub(crate) text: String,
    pattern: PathPattern,
}

/// Which paths some segments stand for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    Exact,
    /// A pattern must match every path that starts with them.
    AllBelow,
    /// A pattern must match some path that starts with them.
    AnyBelow,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Literal(String),
    One,
    Tenant,
    Rest,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Verdict {
    Denied,
    /// A rule fits, but not a legacy client.
    OnlyQuantumSafe,
    /// The backend isn't told who it is.
    Anonymous,
    Identified,
}

/// The best that any rule offers. `claims` is absent if the client didn't prove itself.
pub(crate) fn decide(
    rules: &[Rule],
    claims: Option<&Claims>,
    is_legacy: bool,
    method: &Method,
    path: &[Cow<'_, str>],
    extent: Extent,
) -> Verdict {
    let tenant = claims.and_then(|claims| claims.tenant.as_ref());
    let verdict = |rule: &Rule| {
        let counts = claims.is_some() && (rule.legacy || !is_legacy);
        match &rule.admits {
            Admits::Anyone if counts => Verdict::Identified,
            Admits::Anyone => Verdict::Anonymous,
            Admits::Roles(roles) if !claims.is_some_and(|claims| rule.is_for(roles, claims)) => {
                Verdict::Denied
            }
            Admits::Roles(_) if counts => Verdict::Identified,
            Admits::Roles(_) => Verdict::OnlyQuantumSafe,
        }
    };
    let covers = |rule: &&Rule| {
        let is_head_of = |allowed: &Method| allowed == Method::GET && method == Method::HEAD;
        rule.methods
            .iter()
            .any(|one| one.as_ref().is_none_or(|one| one == method || is_head_of(one)))
            && rule.paths.iter().any(|pattern| pattern.matches(path, extent, tenant))
    };
    rules.iter().filter(covers).map(verdict).max().unwrap_or(Verdict::Denied)
}

impl Rule {
    /// Every method and path, for every client that the route's policy accepts.
    pub(crate) fn for_everything(admits: Admits) -> Self {
        let (methods, paths) = (vec![None], vec![PathPattern(vec![Part::Rest])]);
        Self { admits, tenants: Vec::new(), methods, paths, legacy: true }
    }

    fn is_for(&self, roles: &[Option<Label>], claims: &Claims) -> bool {
        roles.iter().any(|role| role.as_ref().is_none_or(|role| claims.roles.contains(role)))
            && (self.tenants.is_empty()
                || claims.tenant.as_ref().is_some_and(|own| self.tenants.contains(own)))
    }
}

impl PathPattern {
    pub(crate) fn names_tenant(&self) -> bool {
        self.0.contains(&Part::Tenant)
    }

    fn matches(&self, path: &[Cow<'_, str>], extent: Extent, tenant: Option<&Label>) -> bool {
        let mut segments = path.iter();
        for part in &self.0 {
            let fits = match (part, segments.next()) {
                (Part::Rest, _) => return true,
                (_, None) => return extent == Extent::AnyBelow,
                (Part::Literal(text), Some(segment)) => text == segment,
                (Part::One, Some(segment)) => !segment.is_empty(),
                (Part::Tenant, Some(segment)) => tenant.is_some_and(|own| own.as_str() == segment),
            };
            if !fits {
                return false;
            }
        }
        segments.next().is_none() && extent != Extent::AllBelow
    }
}

impl Prefix {
    pub(crate) fn matches(&self, path: &[Cow<'_, str>], extent: Extent) -> bool {
        self.pattern.matches(path, extent, None)
    }

    pub(crate) fn depth(&self) -> usize {
        self.pattern.0.len()
    }
}

impl PartialEq for Prefix {
    fn eq(&self, other: &Self) -> bool {
        self.pattern.0 == other.pattern.0
    }
}

impl FromStr for Prefix {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let text = given.strip_suffix("/**").or(given.strip_suffix('/')).unwrap_or(given);
        if text.is_empty() {
            return Err("this is every path; put these keys on the listener or route itself".into());
        }
        let segments = path::segments(text).map_err(|why| format!("{given:?}: {why}"))?;
        let is_plain = |segment: &Cow<'_, str>| {
            !segment.is_empty()
                && !segment.contains(['*', '{', '}'])
                && ambiguity::is_certain(segment)
        };
        if !segments.iter().all(is_plain) {
            return Err(format!("{given:?}: a prefix is plain segments, such as /api/v2"));
        }
        let parts = segments.into_iter().map(|segment| Part::Literal(segment.into_owned()));
        Ok(Self {
            text: text.to_owned(),
            pattern: PathPattern(parts.chain([Part::Rest]).collect()),
        })
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let segments = path::segments(text).map_err(|why| format!("{text:?}: {why}"))?;
        let part = |(index, segment): (usize, &Cow<'_, str>)| match segment.as_ref() {
            "*" => Ok(Part::One),
            "**" if index + 1 == segments.len() => Ok(Part::Rest),
            "{tenant}" => Ok(Part::Tenant),
            plain if !plain.contains(['*', '{', '}', '?', '#']) => {
                Ok(Part::Literal(plain.to_owned()))
            }
            _ => Err(format!(
                "{text:?}: a segment is plain text, * for any one, {{tenant}} for the caller's, or a \
                 final ** for all below; the query plays no part"
            )),
        };
        segments.iter().enumerate().map(part).collect::<Result<_, _>>().map(Self)
    }
}

/// One method in any letter case, or `*`.
pub(crate) fn method(text: &str) -> Result<Option<Method>, String> {
    let is_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
    match text.to_ascii_uppercase().parse() {
        _ if text == "*" => Ok(None),
        Ok(method) if is_word => Ok(Some(method)),
        _ => Err(format!(
            "{text:?} isn't one method; write a list such as [\"GET\", \"POST\"], or \"*\""
        )),
    }
}

/// One role, or `*`.
pub(crate) fn role(text: &str) -> Result<Option<Label>, String> {
    (text != "*").then(|| text.parse()).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_no_more_than_they_say() {
        for (pattern, path, expected) in [
            ("/", "/", true),
            ("/", "/a", false),
            ("/a", "/a/", false),
            ("/a", "/A", false),
            ("/a", "/ab", false),
            ("/a/*", "/a/b", true),
            ("/a/*", "/a/", false),
            ("/a/*", "/a/b/c", false),
            ("/a/**", "/a", true),
            ("/a/**", "/a/b/c/", true),
            ("/a/**", "/a;x/b", false),
            ("/t/{tenant}/*", "/t/acme/1", true),
            ("/t/{tenant}/*", "/t/other/1", false),
            ("/t/{tenant}/*", "/t/%7Btenant%7D/1", false),
            ("/café", "/caf%C3%A9", true),
        ] {
            let (parsed, segments) =
                (pattern.parse::<PathPattern>().unwrap(), path::segments(path).unwrap());
            assert_eq!(
                parsed.matches(&segments, Extent::Exact, "acme".parse().ok().as_ref()),
                expected,
                "{pattern} against {path}"
            );
        }
        for bad in ["", "a", "/a*", "/**/a", "/a/../b", "/{id}", "/a?b=c"] {
            assert!(bad.parse::<PathPattern>().is_err(), "{bad}");
        }
    }
}
