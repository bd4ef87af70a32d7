//! The frame of a report that stands alone.

use maud::{DOCTYPE, Markup, PreEscaped, html};

/// One page, that runs no script and loads nothing.
pub fn standalone(title: &str, style: &'static str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(style)) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// Three digits that matter, and all of a larger number's.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value.abs() < **limit).count();
    format!("{value:.*}", if value != 0.0 && value.abs() < 0.1 { 4 } else { decimals })
}
