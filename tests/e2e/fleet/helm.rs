//! Renders the Helm chart, and runs its pods' command, environment and probes as local processes.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::pod::{Container, write_volume};
use crate::support::{Redis, TOKEN, allocate_port, create_command, fetch_url, get_stdout, run_command, wait_until};

const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Passes `values` through a file in `directory`.
fn create_template_command(directory: &Path, values: &Value) -> Command {
    std::fs::write(directory.join("values.json"), values.to_string()).unwrap();
    let mut command = Command::new("helm");
    command.args(["template", "shop", &format!("{PROJECT_ROOT}/deploy/helm/cachewarden"), "--values", "values.json"]);
    command.current_dir(directory);
    command
}

fn render_objects(values: &Value) -> Vec<Value> {
    let directory = TempDir::new().unwrap();
    serde_saphyr::from_multiple(&get_stdout(&mut create_template_command(directory.path(), values))).unwrap()
}

fn find_object<'a>(objects: &'a [Value], kind: &str, name_suffix: &str) -> &'a Value {
    let name = format!("shop-cachewarden{name_suffix}");
    objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name).expect(kind)
}

fn find_by_name<'a>(list: &'a Value, name: &Value) -> Option<&'a Value> {
    list.as_array().unwrap().iter().find(|item| item["name"] == *name)
}

/// One pod of the StatefulSet, whose absolute paths are moved below `root`.
struct Pod {
    root: TempDir,
    ordinal: usize,
    port: u16,
    objects: Vec<Value>,
}

impl Pod {
    fn new(ordinal: usize) -> Self {
        Self { root: TempDir::new().unwrap(), ordinal, port: allocate_port(), objects: Vec::new() }
    }

    fn get_spec(&self) -> &Value {
        &find_object(&self.objects, "StatefulSet", "")["spec"]["template"]["spec"]
    }

    /// Renders the chart, and updates the volumes. Every Secret has the files `secret_files`.
    fn apply_release(&mut self, settings: &str, secret_files: &[(&str, &str)]) {
        self.objects = render_objects(&json!({
            "settings": settings, "shards": 2, "listenHost": "127.0.0.1", "port": self.port,
            "secrets": ["redis"], "tokenSecret": {"name": "api"},
        }));
        for mount in self.get_spec()["containers"][0]["volumeMounts"].as_array().unwrap() {
            match find_by_name(&self.get_spec()["volumes"], &mount["name"]) {
                Some(volume) if volume["configMap"]["name"] == "shop-cachewarden" => {
                    let text =
                        find_object(&self.objects, "ConfigMap", "")["data"]["cachewarden.toml"].as_str().unwrap();
                    let text = text.replace("'/", &format!("'{}/", self.root.path().display()));
                    write_volume(self.expand_value(&mount["mountPath"]).as_ref(), &[("cachewarden.toml", &text)]);
                }
                Some(volume) if volume["secret"].is_object() => {
                    write_volume(self.expand_value(&mount["mountPath"]).as_ref(), secret_files)
                }
                _ => std::fs::create_dir_all(self.expand_value(&mount["mountPath"])).unwrap(),
            }
        }
    }

    fn expand_value(&self, value: &Value) -> String {
        let text = value.as_str().unwrap();
        if text.starts_with('/') { format!("{}{text}", self.root.path().display()) } else { text.to_owned() }
    }

    /// As in Kubernetes, `$(NAME)` in `arguments` refers to the container's variables.
    fn create_exec_command(&self, arguments: &Value) -> Command {
        let mut arguments: Vec<String> = serde_json::from_value(arguments.clone()).unwrap();
        let mut command = create_command();
        for variable in self.get_spec()["containers"][0]["env"].as_array().unwrap() {
            let (name, source) = (variable["name"].as_str().unwrap(), &variable["valueFrom"]);
            let value = match source {
                _ if source["fieldRef"]["fieldPath"] == "metadata.name" => format!("shop-cachewarden-{}", self.ordinal),
                _ if source["secretKeyRef"] == json!({"name": "api", "key": "token"}) => TOKEN.to_owned(),
                _ => self.expand_value(&variable["value"]),
            };
            arguments.iter_mut().for_each(|argument| *argument = argument.replace(&format!("$({name})"), &value));
            command.env(name, value);
        }
        command.args(arguments);
        command
    }

    fn start_container(&self) -> Container {
        let spec = &self.get_spec()["containers"][0];
        assert_eq!(spec["command"], json!(["cachewarden"]));
        let container = Container::start(&mut self.create_exec_command(&spec["args"]), self.port);
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            let request = &spec[probe]["httpGet"];
            let port = &find_by_name(&spec["ports"], &request["port"]).unwrap()["containerPort"];
            let url = format!(
                "{}://127.0.0.1:{port}{}",
                request["scheme"].as_str().unwrap(),
                request["path"].as_str().unwrap()
            );
            wait_until(probe, || fetch_url("GET", &url, &[], "").filter(|(status, _)| *status == 200));
        }
        container
    }
}

#[test]
fn rendered_pods_share_the_caches_and_reload_their_volumes() {
    let redis = Redis::start(&["--requirepass", "shared"]);
    let format_settings = |cache_count: usize, password_file: &str| -> String {
        let password = format!("password = {{ file = '/etc/secrets/redis/{password_file}' }}");
        (0..cache_count)
            .map(|index| format!("[[cache]]\nname = \"cache-{index}\"\nurl = '{}'\n{password}\n", redis.url()))
            .collect()
    };
    let mut pods = [0, 1].map(Pod::new);
    pods.iter_mut().for_each(|pod| pod.apply_release(&format_settings(6, "old"), &[("old", "shared")]));
    let containers = pods.each_ref().map(Pod::start_container);
    let wait_for_caches = |cache_count: usize| {
        let count_pods = |index| {
            let is_up =
                |container: &&Container| container.find_metric("redis_up", &format!("\"cache-{index}\"")) == Some(1.0);
            containers.iter().filter(is_up).count()
        };
        wait_until("one pod per cache", || (0..cache_count).all(|index| count_pods(index) == 1).then_some(()));
    };
    wait_for_caches(6);
    assert!(get_stdout(&mut pods[0].create_exec_command(&json!(["status"]))).contains("cache-"));
    get_stdout(&mut pods[1].create_exec_command(&json!(["reload"])));

    // The ConfigMap arrives before the Secret that it needs.
    pods.iter_mut().for_each(|pod| pod.apply_release(&format_settings(8, "new"), &[("old", "shared")]));
    containers.iter().for_each(|container| container.wait_for_value("cachewarden_reload_failed", "", Some(1.0)));
    wait_for_caches(6);
    pods.iter().for_each(|pod| write_volume(&pod.root.path().join("etc/secrets/redis"), &[("new", "shared")]));
    wait_for_caches(8);
    assert!(
        containers[0]
            .read_log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).unwrap()["message"].is_string())
    );
}

#[test]
fn rules_and_dashboards_are_the_repositorys_files() {
    let objects = render_objects(&json!({
        "rules": {"enabled": true, "incidents": true}, "dashboards": {"enabled": true}, "serviceMonitor": {"enabled": true},
    }));
    let read_file = |path: String| std::fs::read_to_string(format!("{PROJECT_ROOT}/{path}")).unwrap();
    for name in ["health", "incidents"] {
        let expected: Value = serde_saphyr::from_str(&read_file(format!("alerts/{name}.yml"))).unwrap();
        assert_eq!(find_object(&objects, "PrometheusRule", &format!("-{name}"))["spec"], expected);
    }
    for name in ["cache", "fleet", "protection"] {
        let text = &find_object(&objects, "ConfigMap", &format!("-dashboard-{name}"))["data"]
            [format!("cachewarden-{name}.json")];
        assert!(text.as_str().unwrap().trim_end() == read_file(format!("dashboards/{name}.json")).trim_end(), "{name}");
    }
    let [monitor, service, stateful_set] =
        ["ServiceMonitor", "Service", "StatefulSet"].map(|kind| find_object(&objects, kind, ""));
    let pod = &stateful_set["spec"]["template"];
    for (selector, object) in
        [(&monitor["spec"]["selector"]["matchLabels"], service), (&service["spec"]["selector"], pod)]
    {
        assert!(selector.as_object().unwrap().iter().all(|(name, value)| object["metadata"]["labels"][name] == *value));
    }
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    assert_eq!(pod["spec"]["securityContext"]["runAsNonRoot"], true);
    assert_eq!(pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
}

#[test]
fn invalid_values_are_rejected_by_name() {
    let directory = TempDir::new().unwrap();
    for (values, expected) in [
        (json!({"shards": 0}), "shards"),
        (json!({"replicaCount": 2}), "replicaCount"),
        (json!({"settings": "capture = false", "existingConfigMap": "mine"}), "cannot be combined"),
    ] {
        let (status, output) = run_command(&mut create_template_command(directory.path(), &values));
        assert!(status != 0 && output.contains(expected), "{output}");
    }
}
