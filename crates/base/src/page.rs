//! What HTML reports share: a frame, a stylesheet and tables.

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub enum Column<'a> {
    Text(&'a str),
    /// Aligned to the right.
    Figure(&'a str),
}

/// One page, that runs no script and loads nothing. `style` follows the shared stylesheet.
pub fn standalone(title: &str, style: &'static str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) (PreEscaped(style)) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// Each of `rows` is a row's cells.
pub fn table(columns: &[Column<'_>], rows: impl IntoIterator<Item = Markup>) -> Markup {
    html! { div.scroll { table {
        thead { tr { @for column in columns { @match column {
            Column::Text(title) => th scope="col" { (title) },
            Column::Figure(title) => th.figure scope="col" { (title) },
        } } } }
        tbody { @for cells in rows { tr { (cells) } } }
    } } }
}

/// The first row has the headings.
pub fn text_table(cells: &[Vec<String>]) -> Markup {
    let columns = Vec::from_iter(cells.iter().take(1).flatten().map(|title| Column::Text(title)));
    let rows = cells.iter().skip(1).map(|row| html! { @for cell in row { td { (cell) } } });
    html! { div.cells { (table(&columns, rows)) } }
}

/// Three digits that matter, and all of a larger number's.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value.abs() < **limit).count();
    format!("{value:.*}", if value != 0.0 && value.abs() < 0.1 { 4 } else { decimals })
}
