//! A plan as one page.

mod curves;
mod map;

use maud::{Markup, html};
use qshield_base::page::{self, figure};

use crate::plan::{Needs, Plan};

const MAX_ROWS: usize = 500;
const MAX_COMPARED: usize = 20;

impl Plan {
    pub fn to_html(&self) -> String {
        let body = html! {
            p.summary { (self.summary()) }
            @for note in &self.notes { p.quiet { (note) } }
            (curves::draw(&self.demands))
            (self.compared())
            (map::draw(self))
            @for table in self.tables(MAX_ROWS) {
                h2 { (table.title) }
                div.wide { table {
                    tr { @for heading in &table.cells[0] { th scope="col" { (heading) } } }
                    @for row in &table.cells[1..] { tr { @for cell in row { td { (cell) } } } }
                } }
            }
        };
        page::standalone("qshield plan", include_str!("style.css"), body)
    }

    fn compared(&self) -> Markup {
        let suites = &self.suites[..self.suites.len().min(MAX_COMPARED)];
        let columns = |needs: Needs| {
            [needs.server_cpus, needs.client_cpus, needs.server_memory, needs.bandwidth]
        };
        let largest = suites
            .iter()
            .flat_map(|suite| columns(suite.ratios))
            .filter(|ratio| ratio.is_finite())
            .fold(1.0, f64::max);
        html! {
            @if let [first, _, ..] = suites {
                h2 { "The suites compared" }
                p.quiet { "What one connection needs, as a ratio to " (first.name) "." }
                table.bars {
                    tr { @for heading in ["Suite", "Server CPU", "Client CPU", "Server memory", "Bandwidth"] { th scope="col" { (heading) } } }
                    @for suite in suites {
                        tr {
                            th scope="row" title=(suite.algorithms) { (suite.name) }
                            @for ratio in columns(suite.ratios) {
                                td { @if ratio.is_finite() { div { b style={ "width: " (format!("{:.1}", 70.0 * ratio / largest)) "%" } {} (figure(ratio)) } } }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// A coordinate, to a tenth of a pixel.
fn px(value: f64) -> String {
    format!("{value:.1}")
}
