//! The binary under the name `redis_exporter`. It watches one node at every scale.

use std::os::unix::process::CommandExt;

use crate::fixture::Fixture;
use crate::http_client::{self, HttpClient};
use crate::support::{Process, allocate_port, create_command, fetch_url, find_metric, wait_until};
use crate::table::{ROUNDS, Table, measure_min, measure_seconds};

pub fn time_scrapes(table: &mut Table, fixture: &Fixture) {
    let (listen, mut command) = (format!("127.0.0.1:{}", allocate_port()), create_command());
    command.arg0("redis_exporter").args(["--redis.addr", &fixture.node, "--web.listen-address", &listen]);
    let _process = Process::spawn(&mut command, &fixture.daemon.resolve_path("exporter.log"));
    let url = format!("http://{listen}");
    wait_until("the exporter's first poll", || {
        find_metric(&fetch_url("GET", &format!("{url}/metrics"), &[], "")?.1, "redis_keyspace_hits_total", "")
    });
    let (mut client, mut response) = (HttpClient::connect(&url), Vec::new());
    for (name, path) in [("/metrics", "/metrics".to_owned()), ("/scrape", format!("/scrape?target={}", fixture.node))] {
        let request = format!("GET {path}");
        let seconds = measure_min(ROUNDS, |_| measure_seconds(|| response = client.send_request(&request, "")));
        let baseline = http_client::measure_baseline("", response.len());
        table.add_row(&format!("As `redis_exporter`: `GET {name}`"), seconds, baseline);
    }
}
