//! For the targets in fuzz/.

use qshield_fleet::api::Role;

use super::query::Query;
use super::{ALL, preview};
use crate::dashboard::html::frame::{self, Controls, Page};
use crate::dashboard::{Reader, View, paths};

/// A page's query, or a form.
pub fn page(query: &[u8]) {
    let Ok(view) = View::parse(query) else { return };
    let link = view.again("").to_string();
    let again = View::parse(link.trim_start_matches('?').as_bytes());
    assert_eq!(again.map(|view| view.again("").to_string()), Ok(link));
    ALL.iter().for_each(|list| drop(Query::parse(&view, list.columns, list.facets, 0..1)));
    let _ = preview::typed_change(&view);

    let page = Page {
        path: paths::PREVIEW,
        title: String::new(),
        controls: Controls::Both,
        body: preview::form(&view),
    };
    let reader =
        Reader { name: String::new(), role: Role::ReadOnly, form_token: Some(String::new()) };
    assert!(!frame::render(page, &view, &reader, 0..1).contains("<script"));
}
