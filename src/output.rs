//! Printing a result as a table or as JSON.

use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

#[derive(Args)]
pub(crate) struct Output {
    /// How to print the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
}

impl Output {
    /// `fields` is a JSON object, and gets the schema's version put first.
    pub(crate) fn print<const N: usize>(
        &self,
        rows: impl IntoIterator<Item = [String; N]>,
        fields: Value,
    ) -> Result<()> {
        let text = match self.format {
            Format::Table => table(&rows.into_iter().collect::<Vec<_>>()),
            Format::Json => {
                let mut object = Map::from_iter([("schema".to_owned(), 1.into())]);
                object.extend(serde_json::from_value::<Map<_, _>>(fields)?);
                serde_json::to_string_pretty(&object)? + "\n"
            }
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
