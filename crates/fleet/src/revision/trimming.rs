//! Making room in a revision that someone with stolen keys has filled.

use anyhow::Result;
use serde::Serialize;

use super::{Revision, Step};
use crate::rules::first_policy;

/// Its size, its name, and how to drop from it.
type Part = (usize, &'static str, fn(&mut Revision) -> Result<()>);

impl Revision {
    /// Drops from its largest part until its parts take at most `bytes`, and names what it dropped. A thief could have
    /// dropped the same, and what they added can't be told from the rest.
    pub fn trim_to(&mut self, bytes: usize) -> Result<Vec<&'static str>> {
        let mut dropped = Vec::new();
        loop {
            let parts: [Part; 7] = [
                (size(&self.removed)?, "the latest removals", Self::drop_latest_removals),
                (size(&self.from)?, "the steps of the unfinished rollout", |revision| {
                    (revision.from, revision.first_step) = (Vec::new(), Step::Require);
                    Ok(())
                }),
                (size(&self.undone)?, "the list of undone flows", |revision| {
                    revision.undone.clear();
                    Ok(())
                }),
                (size(&self.chains)?, "the imported chains", |revision| {
                    revision.chains.clear();
                    Ok(())
                }),
                (size(&self.rules.flows)?, "the protected flows", |revision| {
                    revision.rules.flows.clear();
                    Ok(())
                }),
                (size(&self.rules.labelled)?, "the label rules", |revision| {
                    revision.rules.labelled.clear();
                    Ok(())
                }),
                (
                    size(&self.rules.fleet)?,
                    "the fleet's policy, which is now post-quantum",
                    |revision| first_policy().map(|policy| revision.rules.fleet = policy),
                ),
            ];
            let is_too_large = parts.iter().map(|part| part.0).sum::<usize>() > bytes;
            match parts.into_iter().max_by_key(|part| part.0) {
                Some((_, name, drop_from)) if is_too_large => {
                    drop_from(self)?;
                    dropped.push(name);
                }
                _ => return Ok(qshield_base::distinct(dropped)),
            }
        }
    }

    /// Half of them. Those that a node brings are dated no earlier than their arrival, so they go first.
    fn drop_latest_removals(&mut self) -> Result<()> {
        let mut all = Vec::from_iter(std::mem::take(&mut self.removed));
        all.sort_by_key(|(id, time)| (*time, id.len()));
        all.truncate(all.len() / 2);
        self.removed = all.into_iter().collect();
        Ok(())
    }
}

/// In a signed revision, whose body is a string.
fn size(part: &impl Serialize) -> Result<usize> {
    Ok(serde_json::to_string(&serde_json::to_string(part)?)?.len())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::flow::{Flow, Protection, Undone};
    use crate::rollout::planning::{ChangeInfo, first};
    use crate::rules::Rules;

    #[test]
    fn only_the_part_that_was_filled_is_dropped() {
        let (policy, junk) = (first_policy().unwrap(), "\\".repeat(3000));
        let change = ChangeInfo { actor: "", action: "", summary: String::new(), now: 0 };
        let mut honest = first(Rules::of(policy.clone()), Vec::new(), change);
        honest.removed.insert("a".to_owned(), 1);
        let flow = Flow {
            client: junk.clone(),
            server: String::new(),
            address: ([10, 0, 0, 1], 1).into(),
        };
        let labelled = honest.rules.with([("a".to_owned(), junk.clone())].into(), policy);
        let fills: [&dyn Fn(&mut Revision); 6] = [
            &|revision| revision.removed.extend([(junk.clone(), 2)]),
            &|revision| revision.from.push(labelled.clone()),
            &|revision| revision.undone.push(Undone { flow: flow.clone(), at: 0 }),
            &|revision| revision.chains.push(junk.clone()),
            &|revision| {
                revision.rules.flows.push(Protection {
                    flow: flow.clone(),
                    from: Vec::new(),
                    ordered_at: 0,
                })
            },
            &|revision| revision.rules = labelled.clone(),
        ];
        for fill in fills {
            let mut planted = honest.clone();
            assert!(planted.trim_to(10_000).unwrap().is_empty());
            fill(&mut planted);
            assert_eq!(planted.trim_to(10_000).unwrap().len(), 1);
            assert_eq!(json!(planted), json!(honest));
        }
    }
}
