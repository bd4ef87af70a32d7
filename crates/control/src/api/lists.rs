//! Answers with long lists. They are read and sent a part at a time, so their size doesn't matter.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use crate::state::ControlPlane;
use crate::store::Page;

/// With the largest findings, this is 2 MiB.
const ITEMS_PER_PART: i64 = 64;

/// Takes the cursor to start after, which is empty at first, and the most items to give.
type Fetch =
    Box<dyn Fn(Arc<ControlPlane>, String, i64) -> BoxFuture<'static, Result<Page<String>>> + Send>;

pub(super) struct List {
    field: &'static str,
    fetch: Fetch,
    after: String,
    /// How many items it may still have. A list with a limit is followed by `next`.
    left: Option<i64>,
    has_items: bool,
}

impl List {
    pub(super) fn new<T: Serialize, F: Future<Output = Result<Page<T>>> + Send + 'static>(
        field: &'static str,
        fetch: impl Fn(Arc<ControlPlane>, String, i64) -> F + Send + 'static,
    ) -> Self {
        let fetch: Fetch = Box::new(move |plane, after, count| {
            let page = fetch(plane, after, count);
            Box::pin(async move {
                page.await?
                    .into_iter()
                    .map(|(cursor, item)| Ok((cursor, serde_json::to_string(&item)?)))
                    .collect()
            })
        });
        Self { field, fetch, after: String::new(), left: None, has_items: false }
    }

    pub(super) fn page(self, after: Option<String>, limit: i64) -> Self {
        Self { after: after.unwrap_or_default(), left: Some(limit), ..self }
    }

    /// Also says whether it is the last.
    async fn next_part(&mut self, plane: Arc<ControlPlane>) -> Result<(String, bool)> {
        let count = self.left.unwrap_or(i64::MAX).min(ITEMS_PER_PART);
        // One more, to see whether the list goes on.
        let mut page = (self.fetch)(plane, self.after.clone(), count + 1).await?;
        let has_more = page.len() as i64 > count;
        page.truncate(count as usize);
        let mut text =
            if self.has_items { String::new() } else { format!(",\"{}\":[", self.field) };
        for (cursor, item) in page {
            text.extend([if self.has_items { "," } else { "" }, &item]);
            (self.after, self.has_items) = (cursor, true);
        }
        self.left = self.left.map(|left| left - count);
        let is_last = !has_more || self.left == Some(0);
        if is_last {
            text.push(']');
            text.extend(
                self.left.map(|_| format!(",\"next\":{}", json!(has_more.then_some(&self.after)))),
            );
        }
        Ok((text, is_last))
    }
}

/// A JSON object with `fields`, and then the lists. A failure after the first part cuts the answer short.
pub(super) async fn answer(
    plane: Arc<ControlPlane>,
    fields: Value,
    lists: Vec<List>,
) -> Result<Response> {
    let mut start = serde_json::to_string(&super::Versioned { schema: 1, body: fields })?;
    start.pop();
    let parts = stream::try_unfold(VecDeque::from(lists), move |mut lists| {
        let plane = plane.clone();
        async move {
            let Some(list) = lists.front_mut() else { return anyhow::Ok(None) };
            let (mut text, is_last) = list.next_part(plane).await?;
            if is_last {
                lists.pop_front();
                text.extend(lists.is_empty().then_some('}'));
            }
            Ok(Some((text, lists)))
        }
    });
    let mut parts = Box::pin(parts);
    start.extend(parts.next().await.transpose()?);
    let body = Body::from_stream(stream::iter([Ok(start)]).chain(parts));
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}
