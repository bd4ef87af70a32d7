//! The rows of a table, as spreadsheets save it.

pub const SEPARATORS: [u8; 4] = *b"\t;,|";
/// How far down a header may be, under titles.
pub const MAX_TITLE_ROWS: usize = 20;

/// A line's number, and its cells.
pub type Row = (u64, Vec<String>);

/// Without a byte order mark, and with one kind of line end.
pub fn normalised(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Those that are neither empty nor comments.
pub fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let mut builder = csv::ReaderBuilder::new();
    let reader =
        builder.has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
    let rows = reader.into_records().flatten().map(move |record| {
        // A record's position is before the empty lines above it.
        let line = record.position().map_or(0, |at| {
            at.line()
                + text.as_bytes()[at.byte() as usize..]
                    .iter()
                    .take_while(|byte| **byte == b'\n')
                    .count() as u64
        });
        (
            line,
            record.iter().map(|cell| cell.trim().trim_matches('"').to_owned()).collect::<Vec<_>>(),
        )
    });
    rows.filter(|(_, cells)| {
        cells.iter().find(|cell| !cell.is_empty()).is_some_and(|first| !is_comment(first))
    })
}

/// A spreadsheet's `#N/A` and `#REF!` are values, as are `#12` and `#`.
fn is_comment(cell: &str) -> bool {
    cell.strip_prefix('#').is_some_and(|rest| {
        !["", "N/A"].contains(&rest) && !rest.ends_with('!') && rest.parse::<u64>().is_err()
    })
}

/// In lower case, and letters and digits alone.
pub fn heading(cell: &str) -> String {
    cell.to_ascii_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "")
}
