//! Times every route, command and view at a typical size and at ten times that: `cargo bench --bench interfaces`.
//! Prints Markdown. With `-- SCALE`, from 1 to 10, it only logs the times at that size. Linux only.

#[path = "../../tests/e2e/web_ui/browser.rs"]
pub mod browser;
#[path = "../../tests/e2e/support/mod.rs"]
pub mod support;

mod acceptance;
mod commands;
mod delivery;
mod exporter;
mod files;
mod fixture;
mod http_client;
mod routes;
mod sizing;
mod state;
mod table;
mod views;

use fixture::Fixture;
use table::Table;

fn measure_interfaces(scale: usize) -> Vec<Table> {
    let mut fixture = Fixture::start(scale);
    let delivery = delivery::measure_latency(&mut fixture);
    state::create_runtime_state(&fixture);
    let (routes, views) = (routes::measure_latency(&fixture), views::measure_cpu(&fixture));
    vec![routes, commands::measure_latency(&mut fixture), views, delivery]
}

fn main() {
    rlimit::increase_nofile_limit(1 << 20).unwrap();
    if let Some(scale) = std::env::args().find_map(|argument| argument.parse().ok()) {
        return drop(measure_interfaces(scale));
    }
    let [typical, tenfold] = [1, 10].map(measure_interfaces);
    typical.iter().zip(&tenfold).for_each(|(typical, tenfold)| table::print_comparison(typical, tenfold));
}
