//! The dashboard's tables. Each is defined once, and gets search, filters, sorting, paging and CSV from here.

pub(super) mod events;
pub(super) mod findings;
pub(super) mod flows;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(super) mod map;
pub(super) mod nodes;
pub(super) mod peers;
pub(super) mod preview;
mod query;
pub(super) mod rollouts;
pub(super) mod traffic;

use anyhow::Result;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use maud::{Markup, html};
use qshield_base::csv_export;

use self::query::{Facet, Query};
use super::html::frame::{Controls, Page, hidden};
use super::html::parts::{count, name, panel};
use super::html::table::{self, Cell, Column, Kind, Row};
use super::scope::Scope;
use super::view::Link;
use crate::error::refuse;

const ROWS_PER_PAGE: usize = 50;
/// As many as the inventory can hold.
const MAX_EXPORTED: usize = 200_000;
/// A list that the database searches is read in parts of this many rows.
const ROWS_AT_ONCE: usize = 100;

pub(super) const ALL: [&List; 14] = [
    &traffic::SERVICES,
    &traffic::TENANTS,
    &traffic::ALGORITHMS,
    &map::MAP,
    &nodes::NODES,
    &peers::PEERS,
    &peers::PEER,
    &findings::FINDINGS,
    &findings::INVENTORY,
    &flows::FLOWS,
    &rollouts::ROLLOUTS,
    &events::ALERTS,
    &events::GAPS,
    &preview::PREVIEW,
];

pub(crate) struct List {
    pub(super) path: &'static str,
    title: &'static str,
    note: &'static str,
    controls: Controls,
    columns: &'static [Column],
    facets: &'static [Facet],
    read: for<'a> fn(&'a Scope, &'a Query) -> BoxFuture<'a, Result<Listing>>,
}

/// The part of a list that a query asked for.
struct Listing {
    rows: BoxStream<'static, Result<Vec<Row>>>,
    /// That match the query.
    total: usize,
    /// What to say if the list itself is empty. Absent if there is no list to show.
    empty: Option<String>,
    /// Goes above the table.
    intro: Markup,
    /// Of the rows. A panel shows it in place of the table.
    picture: Option<Markup>,
}

impl Listing {
    fn of((rows, total): (Vec<Row>, usize), empty: String) -> Self {
        Self {
            rows: stream::iter([Ok(rows)]).boxed(),
            total,
            empty: Some(empty),
            intro: html! {},
            picture: None,
        }
    }

    /// Turns `keys` into rows only as they are sent.
    fn in_parts<K: Send + 'static, F: Future<Output = Result<Vec<Row>>> + Send + 'static>(
        (keys, total): (Vec<K>, usize),
        empty: String,
        rows: impl FnMut(Vec<K>) -> F + Send + 'static,
    ) -> Self {
        let rows = stream::iter(keys).chunks(ROWS_AT_ONCE).then(rows).boxed();
        Self { rows, total, empty: Some(empty), intro: html! {}, picture: None }
    }
}

impl List {
    pub(super) fn id(&self) -> &'static str {
        &self.path[1..]
    }

    pub(super) async fn page(&self, scope: &Scope) -> Result<Page> {
        let view = &scope.view;
        let Some(number) =
            view.get("page").unwrap_or("1").parse::<u32>().ok().filter(|number| *number > 0)
        else {
            return refuse("`page` is a number from 1");
        };
        let offset = (number as usize - 1) * ROWS_PER_PAGE;
        let query = Query::parse(view, self.columns, self.facets, offset..offset + ROWS_PER_PAGE)?;
        let Listing { rows, total, empty, intro, picture } = (self.read)(scope, &query).await?;
        let (rows, again) = (rows.try_concat().await?, view.again(self.path));
        let body = html! {
            section.panel id=(self.id()) {
                p.note { (self.note) }
                (intro)
                @if let Some(empty) = empty {
                    (self.search_form(scope, &again))
                    @if !rows.is_empty() {
                        @if let Some(picture) = picture { (picture) }
                        (table::render(self.columns, &rows, Some((&again, view.get("sort").unwrap_or_default()))))
                        (pager(&again, number, offset + rows.len(), total))
                    } @else if offset > 0 {
                        p.empty { "The list doesn't reach this page. " a href=(again) { "Go to its start" } }
                    } @else if query.narrows() {
                        p.empty { "Nothing matches. " a href=(self.cleared(&again)) { "Show all" } }
                    } @else {
                        p.empty { (name(&empty)) }
                    }
                }
            }
        };
        Ok(Page { path: self.path, title: self.title.to_owned(), controls: self.controls, body })
    }

    /// Its first rows, for another page, and how many it has.
    pub(super) async fn panel(
        &self,
        scope: &Scope,
        shown: usize,
        only: Option<(&'static str, &str)>,
    ) -> Result<(Markup, usize)> {
        let (query, mut link) =
            (Query::first(shown, only.map(|only| only.0)), scope.view.link(self.path));
        let Listing { rows, total, empty, intro, picture } = (self.read)(scope, &query).await?;
        if let Some((state, _)) = only {
            link = link.with("state", state);
        }
        let rows = rows.try_concat().await?;
        let body = html! {
            (intro)
            @if rows.is_empty() { p.empty { (name(&empty.unwrap_or_default())) } }
            @else if let Some(picture) = picture { (picture) }
            @else { (table::render(self.columns, &rows, None)) }
            @if total > rows.len() { p.more { a href=(link) { "All " (count(total)) } } }
        };
        let title = html! { a href=(link) { (only.map_or(self.title, |only| only.1)) } };
        Ok((panel(self.id(), title, self.note, body), total))
    }

    /// One row, as a title and a value for each column but the first.
    pub(super) fn facts(&self, cells: &[Cell]) -> Vec<(&'static str, Markup)> {
        self.columns
            .iter()
            .zip(cells)
            .skip(1)
            .map(|(column, cell)| (column.title, cell.markup()))
            .collect()
    }

    /// Every row that matches.
    pub(super) async fn csv(&self, scope: &Scope) -> Result<BoxStream<'static, Result<String>>> {
        let query = Query::parse(&scope.view, self.columns, self.facets, 0..MAX_EXPORTED)?
            .without_pictures();
        let Listing { rows, total, empty, .. } = (self.read)(scope, &query).await?;
        if empty.is_none() {
            return refuse("there is nothing to download; open the page, and follow its link");
        } else if total > MAX_EXPORTED {
            return refuse(format!(
                "a download holds {} rows, and this has {}; filter it",
                count(MAX_EXPORTED),
                count(total)
            ));
        }
        let columns = self.columns;
        let header = csv_export::header(
            columns.iter().filter(|column| column.kind != Kind::Picture).map(|column| column.title),
        )?;
        let lines = rows.map(move |rows| {
            Ok(csv_export::rows(rows?.iter().map(|row| {
                let cells = columns
                    .iter()
                    .zip(&row.cells)
                    .filter(|(column, _)| column.kind != Kind::Picture);
                cells.map(|(_, cell)| cell.exported())
            }))?)
        });
        Ok(stream::iter([Ok(header)]).chain(lines).boxed())
    }

    fn search_form(&self, scope: &Scope, again: &Link) -> Markup {
        html! {
            form.search action=(self.path) {
                (hidden(&self.cleared(again)))
                input type="search" name="q" value=[scope.view.get("q")] placeholder="Search" aria-label="Search" autocapitalize="none";
                @for facet in self.facets {
                    select name=(facet.key) aria-label=(facet.key) {
                        option value="" { "Any " (facet.key) }
                        @for value in facet.values {
                            option value=(value) selected[scope.view.get(facet.key) == Some(value)] { (value.replace('-', " ")) }
                        }
                    }
                }
                button { "Search" }
                a.download href=(again.clone().with("format", "csv")) { "Download CSV" }
            }
            @let chosen = Vec::from_iter(["q", "state", "risk", "status"].into_iter().filter_map(|key| scope.view.get(key)));
            @if !chosen.is_empty() { p.printed { "Only those that match: " (name(&chosen.join(", "))) } }
        }
    }

    fn cleared(&self, again: &Link) -> Link {
        self.facets.iter().fold(again.clone().without("q"), |link, facet| link.without(facet.key))
    }
}

fn pager(again: &Link, number: u32, last_row: usize, total: usize) -> Markup {
    let (first_row, pages) =
        ((number as usize - 1) * ROWS_PER_PAGE + 1, total.div_ceil(ROWS_PER_PAGE));
    html! {
        nav.pager aria-label="Pages" {
            span { (count(first_row)) " to " (count(last_row)) " of " (count(total)) }
            @if number > 1 {
                a href=(again) { "First" }
                a rel="prev" href=(again.clone().with("page", number - 1)) { "Previous" }
            }
            @if (number as usize) < pages {
                a rel="next" href=(again.clone().with("page", number + 1)) { "Next" }
                a href=(again.clone().with("page", pages)) { "Last" }
            }
        }
    }
}
