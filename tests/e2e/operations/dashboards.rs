//! Every query of the dashboards, against a real Prometheus that scrapes the demo's shop during an incident.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::process::Command;

use cachewarden::demo::{Scenario, Shop};
use cachewarden::engine::calendar::{DEFAULT_LIMITS, PERIOD_LIMITS};
use cachewarden::model::Kind;
use serde_json::{Value, json};
use strum::VariantArray;
use tempfile::TempDir;

use super::rules::read_yaml_files;
use super::{get_project_path, list_files};
use crate::support::{Cluster, Daemon, MockServer, Process, Redis, allocate_port, fetch_url, get_stdout, wait_until};

const SETTINGS: &str = r#"
[[access_log]]
path = "access.log"
cache = "shop"
[[protect.whitelist]]
name = "products"
route = "/product/{id}"
ids = "ids"
[protect.export]
nginx_geo = "bans.conf"
[[threshold]]
caches = ["shop"]
signals = ["round_trip"]
watch = 4
alert = 8
"#;

struct Prometheus {
    url: String,
    _process: Process,
    _directory: TempDir,
}

impl Prometheus {
    /// Starts Prometheus with the Compose file's settings and the alert rules, at 1 s intervals.
    fn start(daemons: &[&Daemon]) -> Self {
        let directory = TempDir::new().unwrap();
        let targets: Vec<&str> = daemons.iter().map(|daemon| daemon.url.trim_start_matches("http://")).collect();
        let settings = read_to_string(get_project_path("deploy/compose/prometheus.yml")).unwrap();
        let settings = settings.replace("[\"cachewarden:19121\"]", &format!("{targets:?}")).replace(": 5s", ": 1s");
        assert!(settings.contains(targets[0]));
        std::fs::write(directory.path().join("prometheus.yml"), settings).unwrap();
        std::os::unix::fs::symlink(get_project_path("alerts"), directory.path().join("alerts")).unwrap();
        let listen = format!("127.0.0.1:{}", allocate_port());
        let options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address", &listen];
        let process = Process::spawn(
            Command::new("prometheus").args(options).current_dir(&directory),
            &directory.path().join("log"),
        );
        Self { url: format!("http://{listen}"), _process: process, _directory: directory }
    }

    /// Returns the series of `query`, or none while Prometheus starts. Panics if the query is rejected.
    fn query_series(&self, query: &str) -> Vec<Value> {
        let url = url::Url::parse_with_params(&format!("{}/api/v1/query", self.url), [("query", query)]).unwrap();
        let Some((status, body)) = fetch_url("GET", url.as_str(), &[], "").filter(|(status, _)| *status != 503) else {
            return Vec::new();
        };
        assert_eq!(status, 200, "{query}: {body}");
        let response: Value = serde_json::from_str(&body).unwrap();
        response["data"]["result"].as_array().unwrap().clone()
    }

    /// Returns the finite values of `query`.
    fn query_values(&self, query: &str) -> Vec<f64> {
        self.query_series(query)
            .iter()
            .filter_map(|row| row["value"][1].as_str()?.parse().ok())
            .filter(|value: &f64| value.is_finite())
            .collect()
    }

    /// Waits until `query` has one series, with the value `expected`.
    #[track_caller]
    fn wait_for_value(&self, query: &str, expected: f64) {
        wait_until(&format!("{query} == {expected}"), || (self.query_values(query) == [expected]).then_some(()));
    }
}

/// Returns the panel, annotation and variable queries, as Grafana sends them with every cache and node selected.
fn collect_queries(element: &Value) -> Vec<String> {
    let variable_query = element["query"].as_str().and_then(|query| {
        let (series, label) = query.strip_prefix("label_values(")?.strip_suffix(')')?.rsplit_once(", ")?;
        Some(format!("{series} and on ({label}) {{{label}!=\"\", __name__=\"redis_up\"}}"))
    });
    let variables = [("$cache", ".+"), ("$node", ".+"), ("$__rate_interval", "20s"), ("$__interval", "5s")];
    let substitute_variables =
        |query: String| variables.iter().fold(query, |query, (name, value)| query.replace(name, value));
    let query = element["expr"].as_str().map(str::to_owned).or(variable_query).map(substitute_variables);
    let children = element
        .as_array()
        .into_iter()
        .flatten()
        .chain(element.as_object().into_iter().flat_map(|object| object.values()));
    query.into_iter().chain(children.flat_map(collect_queries)).collect()
}

fn load_dashboards() -> Vec<Value> {
    list_files("dashboards", "json").iter().map(|path| read_to_string(path).unwrap().parse().unwrap()).collect()
}

fn load_panels() -> Vec<Value> {
    load_dashboards().into_iter().flat_map(|dashboard| dashboard["panels"].as_array().unwrap().clone()).collect()
}

/// Returns the first query of a panel named `title` that has `legend`, or no legend if it is `None`.
fn find_panel_query(title: &str, legend: Option<&str>) -> String {
    let panels = load_panels().into_iter().filter(|panel| panel["title"] == title);
    let mut targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap().clone());
    collect_queries(&targets.find(|target| target["legendFormat"].as_str() == legend).expect(title)).remove(0)
}

/// `scripts/dashboards/tests/tables.js` takes a table query's labels from its first `by` clause.
fn assert_table_labels(prometheus: &Prometheus) {
    for query in load_panels().iter().filter(|panel| panel["type"] == "table").flat_map(collect_queries) {
        let clause = query.split_once("by (").and_then(|(_, suffix)| suffix.split(')').next()).unwrap();
        let expected_labels: BTreeSet<_> = clause.split(", ").collect();
        for series in prometheus.query_series(&query) {
            let labels: BTreeSet<_> = series["metric"].as_object().unwrap().keys().map(String::as_str).collect();
            assert_eq!(labels, expected_labels, "{query}");
        }
    }
}

fn assert_bands_follow_thresholds_and_periods(prometheus: &Prometheus, daemons: [&Daemon; 2]) {
    let wait_for_multiples = |title: &str, signal: &str, cache: &str, watch: f64, alert: f64| {
        let baseline = find_panel_query(title, Some("baseline"));
        let fluctuation =
            format!("max by (cache, node) (cachewarden_signal_fluctuation{{cache={cache:?}, signal={signal:?}}})");
        for (legend, expected) in [("upper", watch), ("alert threshold", alert)] {
            let threshold = find_panel_query(title, Some(legend));
            prometheus.wait_for_value(&format!("avg(round((({threshold}) - {baseline}) / {fluctuation}))"), expected);
        }
    };
    wait_for_multiples("Round-trip time", "round_trip", "shop", 4.0, 8.0);
    wait_for_multiples("Round-trip time", "round_trip", "cluster", DEFAULT_LIMITS.watch, DEFAULT_LIMITS.alert);
    wait_for_multiples("Clients", "clients", "shop", DEFAULT_LIMITS.watch, DEFAULT_LIMITS.alert);
    wait_for_multiples("Clients", "clients", "idle", PERIOD_LIMITS.watch, PERIOD_LIMITS.alert);
    prometheus.wait_for_value("count(cachewarden_period_active{cache=\"idle\", period=\"sale\"})", 2.0);
    prometheus.wait_for_value("count(cachewarden_period_active)", 2.0);

    for daemon in daemons {
        get_stdout(&mut daemon.build_command(&["period", "end", "sale"]));
    }
    wait_for_multiples("Clients", "clients", "idle", DEFAULT_LIMITS.watch, DEFAULT_LIMITS.alert);
    prometheus.wait_for_value("absent(cachewarden_period_active)", 1.0);
}

/// Each daemon estimates the memory on both nodes of `shop`, and the panel must not add up these four estimates.
fn assert_prefix_memory_is_counted_once(prometheus: &Prometheus, primary: &Redis) {
    let selector = format!("prefix=\"product:*\", node=\"127.0.0.1:{}\"", primary.port);
    let primary_bytes = format!("max by (cache, prefix) (cachewarden_prefix_memory_bytes{{{selector}}})");
    prometheus.wait_for_value(&format!("({}) / {primary_bytes}", find_panel_query("Prefixes", None)), 1.0);
}

#[test]
fn every_incident_kind_is_named_in_a_panel_description() {
    let descriptions: String = load_panels().iter().filter_map(|panel| panel["description"].as_str()).collect();
    for kind in Kind::VARIANTS.iter().map(|kind| kind.name()) {
        assert!(descriptions.contains(&format!("`{kind}`")), "no panel description names {kind}");
    }
}

#[test]
fn every_panel_has_data_and_an_incident_fires_its_rule() {
    let (redis, idle, mock_server) = (Redis::start(&["--maxmemory", "100mb"]), Redis::start(&[]), MockServer::start());
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &redis.port.to_string()]);
    let (sentinel, cluster_node) = (Redis::start(&["--sentinel"]), Cluster::start_node());
    sentinel.call::<()>(&format!("SENTINEL MONITOR idle 127.0.0.1 {} 1", idle.port));
    let slots: Vec<u16> = (0..16_384).collect();
    redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(&mut cluster_node.connect()).unwrap();
    // An error reply makes the daemon export `redis_errors_total`, and a queued message the outbox metrics.
    redis::cmd("GET").exec(&mut redis.connect()).unwrap_err();
    mock_server.set_status(503);
    let shop = Shop::start(&redis.url()).unwrap();
    let [primary_url, replica_url, sentinel_url, cluster_url] =
        [&redis, &replica, &sentinel, &cluster_node].map(Redis::url);
    let settings = format!(
        "[[cache]]\nname = 'shop'\nurls = ['{primary_url}', '{replica_url}']\n\
         [[cache]]\nurl = '{sentinel_url}'\nsentinel_master = 'idle'\n\
         [[cache]]\nname = 'cluster'\nurl = '{cluster_url}'\n\
         [[webhook]]\nurl = '{}'{SETTINGS}",
        mock_server.url
    );
    let [daemon, second_daemon] = [(); 2].map(|()| {
        let directory = TempDir::new().unwrap();
        std::fs::write(directory.path().join("access.log"), "").unwrap();
        std::fs::write(directory.path().join("ids"), "1\n2\n").unwrap();
        let daemon = Daemon::start_in(directory, &settings, &[]);
        let period = json!({ "name": "sale", "duration": "1h", "caches": ["idle"] });
        assert_eq!(daemon.call_api("POST", "periods", period).0, 201);
        daemon
    });
    let prometheus = Prometheus::start(&[&daemon, &second_daemon]);
    daemon.wait_for_metric("cachewarden_signal_usual", "null_ratio", |_| true);
    daemon.wait_for_baseline();
    second_daemon.wait_for_baseline();
    shop.start_scenario(Scenario::Penetration);

    // Two daemons monitor the same five nodes, and nothing is counted twice.
    prometheus.wait_for_value("count(cachewarden_incidents_open{kind=\"penetration\"})", 2.0);
    prometheus.wait_for_value(&find_panel_query("Nodes", None), 5.0);
    prometheus.wait_for_value(&find_panel_query("Paging incidents", None), 1.0);
    prometheus.wait_for_value(&format!("sum({})", find_panel_query("Unavailable hash slots", Some("{{cache}}"))), 0.0);
    prometheus
        .wait_for_value("count(ALERTS{alertname=\"CachePenetration\", alertstate=\"firing\", cache=\"shop\"})", 1.0);
    assert_eq!(prometheus.query_values("ALERTS{alertname=~\"Cachewarden.*\", alertstate=\"firing\"}"), [0.0; 0]);

    for query in load_dashboards().iter().flat_map(collect_queries) {
        wait_until(&query, || prometheus.query_values(&query).pop());
    }
    assert_table_labels(&prometheus);
    assert_prefix_memory_is_counted_once(&prometheus, &redis);
    assert_bands_follow_thresholds_and_periods(&prometheus, [&daemon, &second_daemon]);

    let (rules, exported) = (read_yaml_files("alerts"), daemon.get_metrics());
    for name in
        rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|token| token.starts_with("cachewarden_"))
    {
        assert!(exported.contains(&format!("# TYPE {name} ")), "a rule uses {name}, which is not exported");
    }
}
