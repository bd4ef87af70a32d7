//! Folding the many findings of a trust store, a vendored library or an archive's unread files into one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use qshield_findings::{FileFinding, Kind, Status, Use, text};

use super::baseline;
use crate::files::scope;

/// More roots than a company has of its own.
const LEAST_ROOTS: usize = 20;
const LEAST_UNKNOWN: usize = 3;
const ALGORITHMS_NAMED: usize = 8;

/// Nothing is folded into a library that is one of the `roots`, or above one, since the user asked for it.
pub(in crate::files) fn fold(mut all: Vec<FileFinding>, roots: &[PathBuf]) -> Vec<FileFinding> {
    mark_ca_keys(&mut all);
    let mut stores =
        take_groups(&mut all, LEAST_ROOTS, |one| is_root(one).then(|| one.path.clone()));
    stores.extend(take_groups(&mut all, LEAST_ROOTS, |one| {
        is_root(one).then(|| one.path.rsplit_once('/').map_or(".", |(folder, _)| folder).to_owned())
    }));
    // What is unknown stays apart, so that it still fails --fail-on.
    let libraries = take_groups(&mut all, 2, |one| {
        let stays =
            matches!(one.kind, Kind::Program | Kind::Dependency) || one.removed_in.is_some();
        let class = (one.status == Status::Unknown, one.kind == Kind::PrivateKey);
        Some((library_of(&one.path, roots).filter(|_| !stays)?.to_owned(), class))
    });
    let unknown = take_groups(&mut all, LEAST_UNKNOWN, |one| {
        let reason = one.reason.clone().filter(|_| one.kind != Kind::Program)?;
        Some((one.archive.clone()?, one.kind.name(), reason))
    });
    all.extend(trust_stores(stores));
    all.extend(libraries.into_iter().filter_map(|((path, _), members)| library(path, members)));
    all.extend(unknown.into_iter().filter_map(|((path, ..), members)| alike(path, members)));
    all
}

fn mark_ca_keys(all: &mut [FileFinding]) {
    let of_cas = all.iter().filter(|one| one.kind == Kind::Certificate);
    let of_cas: HashSet<_> = of_cas.filter_map(|one| one.key_id).collect();
    for key in all.iter_mut().filter(|one| one.kind == Kind::PrivateKey) {
        key.is_ca_key = key.key_id.is_some_and(|id| of_cas.contains(&id));
    }
}

/// Moves out the groups that have `least` members or more, each in the order of its places.
fn take_groups<K: Ord>(
    all: &mut Vec<FileFinding>,
    least: usize,
    group_of: impl Fn(&FileFinding) -> Option<K>,
) -> Vec<(K, Vec<FileFinding>)> {
    let mut groups = BTreeMap::<K, Vec<FileFinding>>::new();
    for one in std::mem::take(all) {
        match group_of(&one) {
            Some(key) => groups.entry(key).or_default().push(one),
            None => all.push(one),
        }
    }
    groups.retain(|_, members| {
        members.sort_by_cached_key(|one| (one.path.clone(), one.line, one.fingerprint.clone()));
        if members.len() < least {
            all.append(members);
        }
        !members.is_empty()
    });
    groups.into_iter().collect()
}

fn is_root(one: &FileFinding) -> bool {
    let link = one.certificate.as_ref().filter(|_| one.status != Status::Unknown);
    // A server's self-signed certificate is no root, unless it says that it is a CA.
    link.is_some_and(|link| link.subject == link.issuer && one.key_id.is_some())
}

fn library_of<'a>(path: &'a str, roots: &[PathBuf]) -> Option<&'a str> {
    let library = &path[..scope::library_in(path)?];
    (!roots.iter().any(|root| root.starts_with(library))).then_some(library)
}

/// A store whose roots are all in a larger one, as in Debian's bundle and its folder, is a note on that one.
fn trust_stores(mut stores: Vec<(String, Vec<FileFinding>)>) -> Vec<FileFinding> {
    let hashes = |members: &[FileFinding]| -> BTreeSet<String> {
        members.iter().filter_map(|one| Some(one.certificate.as_ref()?.sha256.clone())).collect()
    };
    stores.sort_by_cached_key(|(_, members)| std::cmp::Reverse(hashes(members).len()));
    let mut kept = Vec::<(BTreeSet<String>, FileFinding)>::new();
    for (path, members) in stores {
        let (roots, archive) =
            (hashes(&members), members.first().and_then(|one| one.archive.clone()));
        let larger =
            kept.iter_mut().find(|(all, one)| one.archive == archive && roots.is_subset(all));
        if let Some((_, store)) = larger {
            store.count = store.count.map(|count| count + members.len() as u64);
            if store.notes.len() < ALGORITHMS_NAMED {
                store.notes.insert(format!("{} of them are also in {path}", roots.len()));
            }
            continue;
        }
        let evidence = format!("{} roots: {}", roots.len(), algorithms(&members));
        let store = merged(path, Kind::TrustStore, evidence, members, |store| {
            store.purpose = Use::Signature;
            store.replacement = (store.status == Status::Classical)
                .then(|| "its vendor's updates, which will add ML-DSA roots".to_owned());
        });
        kept.extend(store.map(|store| (roots, store)));
    }
    kept.into_iter().map(|(_, store)| store).collect()
}

fn library(path: String, members: Vec<FileFinding>) -> Option<FileFinding> {
    let what = if members.first()?.kind == Kind::PrivateKey { "private keys" } else { "findings" };
    let evidence = format!("{} {what}: {}", members.len(), algorithms(&members));
    merged(path, Kind::Vendored, evidence, members, |library| {
        library.replacement = (library.status == Status::Classical)
            .then(|| "a release of it with ML-KEM and ML-DSA, if you use these".to_owned());
        library.notes.insert("scan it by itself to list each one".to_owned());
    })
}

fn alike(archive: String, members: Vec<FileFinding>) -> Option<FileFinding> {
    let first = members.first()?;
    let example = first.path.strip_prefix(&archive).unwrap_or(&first.path).trim_start_matches('/');
    let evidence = format!("{} such as {example}", members.len());
    merged(archive, first.kind, evidence, members, |_| {})
}

fn algorithms(members: &[FileFinding]) -> String {
    let names = members.iter().map(|one| one.algorithm.as_deref().unwrap_or("unknown"));
    let names: BTreeSet<&str> = names.collect();
    let more = if names.len() > ALGORITHMS_NAMED { " and more" } else { "" };
    Vec::from_iter(names.into_iter().take(ALGORITHMS_NAMED)).join(", ") + more
}

/// It is as bad as its worst member.
fn merged(
    path: String,
    kind: Kind,
    evidence: String,
    members: Vec<FileFinding>,
    adjust: impl FnOnce(&mut FileFinding),
) -> Option<FileFinding> {
    let (count, weak) = (members.len() as u64, members.iter().any(|one| one.weak));
    let worst = members.into_iter().max_by_key(|one| (one.status, one.may_guard_secrets()))?;
    let mut folded = FileFinding {
        path,
        kind,
        weak,
        evidence: text(evidence.as_bytes()),
        count: Some(count),
        line: None,
        algorithm: worst.algorithm.filter(|_| worst.status == Status::QuantumSafe),
        key_bits: None,
        scope: None,
        notes: BTreeSet::new(),
        certificate: None,
        is_ca_key: false,
        removed_in: None,
        ..worst
    };
    adjust(&mut folded);
    // Two entries for one archive may differ only in their reasons.
    let identity = format!("{}\0{}", folded.path, folded.reason.as_deref().unwrap_or_default());
    baseline::fingerprint(identity.as_bytes(), std::slice::from_mut(&mut folded));
    Some(folded)
}
