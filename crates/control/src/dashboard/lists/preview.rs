//! Whom a policy would cut off, and rolling it out.

use anyhow::Result;
use maud::{Markup, html};
use qshield_fleet::api::{AffectedPeer, Preview, Role};
use qshield_fleet::names::{self, describe};
use qshield_tls::Policy;

use super::query::{Facet, Query};
use super::{List, Listing};
use crate::dashboard::html::frame::{Controls, post_form};
use crate::dashboard::html::parts::{Tone, badge, bullets, count, counted, facts, name};
use crate::dashboard::html::table::{Cell, Row, figure, text};
use crate::dashboard::paths;
use crate::dashboard::scope::Scope;
use crate::dashboard::view::{Link, View};
use crate::error::{Refused, refusal, refuse};
use crate::policy::change::Change;
use crate::policy::preview::preview;
use crate::policy::rollback::rollback_target;
use crate::rollout::RolloutOptions;
use crate::state::ControlPlane;

/// What a policy is called if its text was typed in.
const TYPED: &str = "custom.toml";

pub(crate) const PREVIEW: List = List {
    path: paths::PREVIEW,
    title: "Preview a policy",
    note: "Checks a policy against every peer that the nodes have seen, whatever the filters. A preview changes nothing.",
    controls: Controls::None,
    columns: &[
        text("Peer", "peer"),
        text("Effect", "effect"),
        text("Node", "node"),
        text("Asked for", "sni"),
        text("Why", "reason"),
        figure("Connections", "connections"),
        text("Last seen", "last-seen"),
    ],
    facets: &[Facet { key: "state", values: &["cut-off", "may-fail", "already-refused"] }],
    read: |scope, query| Box::pin(read(scope, query)),
};

/// Absent until the form has been filled in.
async fn asked_change(plane: &ControlPlane, view: &View) -> Result<Option<Change>> {
    let Some(number) = view.get("revision") else { return typed_change(view) };
    let number = number.parse().map_err(|_| refusal("`revision` is a number"))?;
    Ok(Some(Change::back_to(rollback_target(plane, Some(number)).await?)))
}

pub(super) fn typed_change(view: &View) -> Result<Option<Change>> {
    let policy = match (view.get("policy"), view.get("text").filter(|text| !text.trim().is_empty()))
    {
        (None, None) => return Ok(None),
        (Some(name), None) => Policy::named(name).map_err(refusal)?,
        (None, Some(text)) => Policy::from_toml(TYPED, text).map_err(refusal)?,
        (Some(_), Some(_)) => {
            return refuse(
                "give a built-in policy or the text of a file, and leave the other empty",
            );
        }
    };
    let pairs =
        view.get("labels").unwrap_or_default().split(',').filter(|pair| !pair.trim().is_empty());
    let pairs: Vec<_> = pairs.map(names::label).collect::<Result<_, _>>().map_err(refusal)?;
    let picked = names::labels(pairs).map_err(refusal)?;
    Change::to_policy(policy, picked, view.get("keep").is_some()).map(Some).map_err(refusal)
}

/// Refuses if it would cut anyone off. Gives the page to show next.
pub(crate) async fn roll_out(plane: &ControlPlane, view: &View, actor: &str) -> Result<String> {
    let Some(change) = asked_change(plane, view).await? else {
        return refuse("choose a policy first");
    };
    let applied = change.apply(plane, actor, RolloutOptions::default()).await?;
    Ok(Link::to(paths::ROLLOUT).with("revision", applied.rollout).to_string())
}

async fn read(scope: &Scope, query: &Query) -> Result<Listing> {
    let view = &scope.view;
    let checked = async {
        let Some(change) = asked_change(&scope.plane, view).await? else {
            return anyhow::Ok(None);
        };
        let (found, old) =
            preview(&scope.plane, &|old| change.decide(old), &change.picked, None).await?;
        Ok(Some((found, change.decide(&old) != old)))
    };
    // What was typed stays in the form.
    let only_form = |problem: Option<String>| Listing {
        empty: None,
        intro: html! { (form(view)) @if let Some(problem) = problem { p.problem role="alert" { (name(&problem)) } } },
        ..Listing::of(Default::default(), String::new())
    };
    let (found, is_change) = match checked.await.map_err(anyhow::Error::downcast) {
        Ok(Some(checked)) => checked,
        Ok(None) => return Ok(only_form(None)),
        Err(Ok(Refused(why))) => return Ok(only_form(Some(why))),
        Err(Err(error)) => return Err(error),
    };
    let kinds = [
        (&found.clients, ("cut-off", Tone::Bad, "Cut off")),
        (&found.servers, ("may-fail", Tone::Doubtful, "Server may fail")),
        (&found.already_refused, ("already-refused", Tone::Unknown, "Already refused")),
    ];
    let rows =
        kinds.into_iter().flat_map(|(peers, kind)| peers.iter().map(move |peer| row(peer, kind)));
    let intro = html! { (form(view)) (summary(scope, &found, is_change)) };
    Ok(Listing {
        intro,
        ..Listing::of(query.select(rows), "No known peer would be cut off.".to_owned())
    })
}

fn row(peer: &AffectedPeer, (state, tone, words): (&'static str, Tone, &str)) -> Row {
    let page = Link::to(paths::PEER).with("period", "1y").with("name", &peer.peer);
    let cells = [
        Cell::text(&peer.peer).link(page.clone()),
        Cell::badge(tone, words),
        Cell::text(&peer.node)
            .link(Link::to(paths::NODES).with("q", &peer.node))
            .note(&peer.listener),
        peer.sni.as_ref().map_or_else(|| Cell::absent("no name"), Cell::text),
        Cell::text(&peer.reason),
        Cell::count(peer.connections, page),
        Cell::time(&peer.last_seen),
    ];
    Row::with_states(cells, [(state, true)])
}

pub(super) fn form(view: &View) -> Markup {
    html! {
        form #policy-form action=(paths::PREVIEW) {
            label { "Built-in policy" select name="policy" {
                option value="" { "None: use the text" }
                @for policy in Policy::built_in() {
                    option value=(policy.name()) selected[view.get("policy") == Some(policy.name())] { (policy.name()) }
                }
            } }
            label { "Only for nodes with these labels" input name="labels" value=[view.get("labels")] placeholder="tenant=acme" autocapitalize="none"; }
            label.wide { "Or the text of a policy file" textarea name="text" rows="3" placeholder="extends = \"post-quantum\"" { (view.get("text").unwrap_or_default()) } }
            label.check { input type="checkbox" name="keep" checked[view.get("keep").is_some()]; "Keep the present label rules" }
            button { "Preview" }
        }
    }
}

fn summary(scope: &Scope, found: &Preview, is_change: bool) -> Markup {
    let again = scope.view.again(paths::PREVIEW).without("q").without("sort").without("state");
    let affected = found.clients.len() + found.servers.len();
    let verdict = match () {
        () if !is_change => badge(Tone::Unknown, "The fleet has this policy already"),
        () if !found.nodes.is_empty() => badge(Tone::Bad, "Some nodes couldn't work with it"),
        () if affected > 0 => {
            html! { a href=(again) { (badge(Tone::Bad, format!("It would cut off {}", counted(affected, "peer")))) } }
        }
        () => badge(Tone::Good, "It would cut off no known peer"),
    };
    let problems = found
        .nodes
        .iter()
        .map(|one| format!("{}: {}", one.node.as_deref().unwrap_or("the fleet"), one.reason));
    let ended = found
        .ended_label_rules
        .iter()
        .map(|rule| format!("{} for {}", rule.policy, describe(&rule.labels)));
    html! {
        div #verdict {
            (facts([
                ("Result", verdict),
                ("Policy afterwards", name(&found.policy)),
                ("Nodes that would change", html! { a href=(paths::NODES) { (count(found.affected_nodes)) } }),
                ("Clients that would still connect", html! { a href=(paths::PEERS) { (count(found.admitted_clients)) } }),
                ("Problems", bullets(problems)),
                ("Label rules that would end", bullets(ended)),
                ("What this can't see", bullets(&found.unseen)),
            ]))
            @if is_change && found.nodes.is_empty() && affected == 0 && scope.reader.role == Role::Administrator {
                (post_form(&scope.reader, &again, "Roll it out"))
            }
        }
    }
}
