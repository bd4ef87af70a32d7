//! The rows of a table, as spreadsheets save it.

const SEPARATORS: [u8; 4] = *b"\t;,|";
/// How far down a header may be, under titles.
pub const MAX_TITLE_ROWS: usize = 20;

/// A line's number, and its cells.
pub type Row = (u64, Vec<String>);

/// A table whose header has been found.
pub struct Sheet<'a> {
    text: &'a str,
    pub separator: u8,
    pub header_line: u64,
    pub header: Vec<String>,
}

impl<'a> Sheet<'a> {
    /// `score` counts a row's known headings, and gives 0 if it is no header. The search stops at a
    /// row with a cell that `is_data`. The separator that gives the most columns wins.
    pub fn find(
        text: &'a str,
        score: impl Fn(&[String]) -> usize,
        is_data: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let with_separator = |separator| {
            let top = rows(text, separator).take(MAX_TITLE_ROWS);
            let top = top.take_while(|(_, cells)| !cells.iter().any(|cell| is_data(cell)));
            let scored = top.enumerate().map(|(index, row)| (index, score(&row.1), row));
            // A title just above the header may look like one too.
            let best = scored.filter(|(_, score, _)| *score > 0).reduce(|above, below| {
                if below.1 + usize::from(below.0 == above.0 + 1) > above.1 { below } else { above }
            });
            best.map(|(.., (header_line, header))| Self { text, separator, header_line, header })
        };
        let sheets = SEPARATORS.into_iter().filter_map(with_separator);
        sheets.max_by_key(|sheet| (sheet.header.len(), sheet.separator == b','))
    }

    /// Those under the header, without its repeats.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let is_entry = |(line, cells): &Row| *line > self.header_line && *cells != self.header;
        rows(self.text, self.separator).filter(is_entry)
    }
}

/// With one kind of line end.
pub fn normalised(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Those that are neither empty nor comments.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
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
