//! A report as one page, that runs no script and loads nothing.

use maud::{Markup, html};
use qshield_base::page;
use serde_json::Value;

use crate::report::{Plot, Report, text};

const STYLE: &str = "
body { margin: 0 auto; padding: 2rem 1.5rem; max-width: 82rem; color: #1b2026; font: 15px/1.45 system-ui, sans-serif; }
h1 { margin: 0; } figcaption { margin: 1.8rem 0 .4rem; font-size: 1.1rem; font-weight: 600; } figure { margin: 0; }
small, .machine { color: #59636e; font-weight: 400; } small b { padding: 0 .45em; margin: 0 .3em 0 .8em; }
.wide { overflow-x: auto; margin-top: 2rem; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.wide td, .wide th { padding: .25rem .6rem; border-bottom: 1px solid #dde1e6; text-align: left; white-space: nowrap; }
figure table { width: 100%; } figure th { width: 30rem; padding-right: 1rem; font-weight: 400; text-align: right; }
figure td { padding: .15rem 0; } figure td div { display: flex; gap: .4rem; align-items: center; font-size: .8rem; line-height: 1.2; }
figure td b { height: .8rem; min-width: 1px; } .s0 { background: #2563a8; } .s1 { background: #d98a1f; }
";

impl Report {
    pub fn to_html(&self) -> String {
        let (title, cells) = (format!("qshield bench {}", self.benchmark), self.cells());
        let facts = self
            .machine
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| format!("{name}: {}", text(value)));
        let body = html! {
            p.machine { (facts.collect::<Vec<_>>().join(" · ")) }
            ul { @for note in self.notes() { li { (note) } } }
            @for plot in self.plots { (self.plot(plot)) }
            div.wide { table {
                tr { @for heading in &cells[0] { th scope="col" { (heading) } } }
                @for row in &cells[1..] { tr { @for cell in row { td { (cell) } } } }
            } }
        };
        page::standalone(&title, STYLE, body)
    }

    fn plot(&self, plot: &Plot) -> Markup {
        let length = |value: &Value| {
            let figure = value.as_f64().unwrap_or_default().abs();
            if plot.is_logarithmic { figure.ln_1p() } else { figure }
        };
        let all = self
            .rows
            .iter()
            .flat_map(|row| plot.series.iter().map(|(_, field)| length(&row[field])));
        let longest = all.fold(f64::MIN_POSITIVE, f64::max);
        let name = |row: &Value| {
            self.label.iter().map(|field| text(&row[field])).collect::<Vec<_>>().join(" · ")
        };
        html! {
            figure {
                figcaption {
                    (plot.title)
                    small {
                        @if plot.is_logarithmic { " (logarithmic)" }
                        @for (index, (legend, _)) in plot.series.iter().enumerate().filter(|_| plot.series.len() > 1) {
                            b class={ "s" (index) } {} (legend)
                        }
                    }
                }
                table { @for row in &self.rows { tr {
                    th scope="row" { (name(row)) }
                    td { @for (index, (_, field)) in plot.series.iter().enumerate() { div {
                        b class={ "s" (index) } style=(format!("width: {:.1}%", 90.0 * length(&row[field]) / longest)) {}
                        (text(&row[field]))
                    } } }
                } } }
            }
        }
    }
}
