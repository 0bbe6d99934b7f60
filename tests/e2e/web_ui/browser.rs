//! Headless Chromium, controlled over WebDriver. Elements are located by their visible text or label.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Process, allocate_port, fetch_url, wait_until};

const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --window-size=1280,900";
/// WebDriver's name for the id of an element.
const ELEMENT_ID_KEY: &str = "element-6066-11e4-a52e-4f735466cecf";
/// Ctrl+A, and the release of Ctrl.
const SELECT_ALL: &str = "\u{e009}a\u{e000}";
pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";
pub const ARROW_LEFT: &str = "\u{e012}";

pub struct Browser {
    session: String,
    _driver: Process,
    directory: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (port, directory) = (allocate_port(), TempDir::new().unwrap());
        let mut command = Command::new("chromedriver");
        let driver = Process::spawn(command.arg(format!("--port={port}")), &directory.path().join("driver.log"));
        let url = format!("http://127.0.0.1:{port}");
        wait_until("ChromeDriver", || fetch_url("GET", &format!("{url}/status"), &[], ""));

        let path = std::env::var_os("PATH").unwrap();
        let binary =
            std::env::split_paths(&path).map(|directory| directory.join("chromium")).find(|file| file.exists());
        let profile = format!("--user-data-dir={}", directory.path().join("profile").display());
        // Chromium refuses to run as root inside its sandbox.
        let sandbox = nix::unistd::geteuid().is_root().then_some("--no-sandbox");
        let flags: Vec<&str> = CHROMIUM_FLAGS.split(' ').chain([&*profile]).chain(sandbox).collect();
        let preferences = json!({ "download.default_directory": directory.path() });
        let capabilities = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": { "binary": binary.expect("chromium on the PATH"), "args": flags, "prefs": preferences },
            "goog:loggingPrefs": { "browser": "ALL" },
        }}});
        let session = post_json(&format!("{url}/session"), &capabilities).unwrap();
        let session = format!("{url}/session/{}", session["sessionId"].as_str().unwrap());
        Self { session, _driver: driver, directory }
    }

    pub fn send_command(&self, path: &str, body: Value) -> Result<Value, Value> {
        post_json(&format!("{}/{path}", self.session), &body)
    }

    pub fn open(&self, url: &str) {
        self.send_command("url", json!({ "url": url })).unwrap();
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.send_command("execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).unwrap()
    }

    pub fn get_text(&self) -> String {
        self.evaluate("document.body.innerText").as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        wait_until(text, || self.get_text().contains(text).then_some(()));
    }

    /// Waits for a link or button whose text or label is `name`, and clicks it. An open dialog limits the search.
    #[track_caller]
    pub fn click(&self, name: &str) {
        self.click_element(&build_control_xpath(name));
    }

    #[track_caller]
    pub fn click_element(&self, xpath: &str) {
        self.send_element_command(xpath, "click", json!({}));
    }

    #[track_caller]
    pub fn select_option(&self, text: &str) {
        self.click_element(&format!("//option[. = '{text}']"));
    }

    /// Double-clicks the button `name`. The second click follows its removal, so it hits whatever has moved there.
    #[track_caller]
    pub fn double_click(&self, name: &str) {
        let element = format!("document.evaluate({:?}, document).iterateNext()", build_control_xpath(name));
        let get_bounds = || self.evaluate(&format!("{element}?.getBoundingClientRect()"));
        let bounds = wait_until(name, || Some(get_bounds()).filter(Value::is_object));
        let [x, y] = ["x", "y"].map(|axis| bounds[axis].as_f64().unwrap() + 10.0);
        for click_count in 1..=2 {
            for event_type in ["mousePressed", "mouseReleased"] {
                let event = json!({ "type": event_type, "x": x, "y": y, "button": "left", "clickCount": click_count });
                self.send_command("goog/cdp/execute", json!({ "cmd": "Input.dispatchMouseEvent", "params": event }))
                    .unwrap();
            }
            wait_until("the button's removal", || get_bounds().is_null().then_some(()));
        }
    }

    /// Sends `key` to the focused element.
    pub fn press_key(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|action| json!({ "type": action, "value": key }));
        self.send_command("actions", json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": actions }] }))
            .unwrap();
    }

    /// The text of each list item in the card `title`.
    pub fn list_items(&self, title: &str) -> Vec<String> {
        let card = format!(
            "[...document.querySelectorAll('.card')].find(card => card.querySelector('h2').textContent == '{title}')"
        );
        serde_json::from_value(
            self.evaluate(&format!("[...{card}?.querySelectorAll('li') ?? []].map(item => item.textContent)")),
        )
        .unwrap()
    }

    /// Waits until the card `title` has exactly one item for each of `texts`, which contains that text.
    #[track_caller]
    pub fn wait_for_items(&self, title: &str, texts: &[&str]) {
        wait_until(title, || {
            let items = self.list_items(title);
            (items.len() == texts.len() && items.iter().zip(texts).all(|(item, text)| item.contains(text)))
                .then_some(())
        });
    }

    /// Returns the content of the downloaded file.
    #[track_caller]
    pub fn wait_for_download(&self, file_name: &str) -> String {
        let path = self.directory.path().join(file_name);
        wait_until(file_name, || std::fs::read_to_string(&path).ok().filter(|content| !content.is_empty()))
    }

    /// Selects the content of the input `field`, and types `text` over it.
    #[track_caller]
    pub fn replace_input(&self, field: &str, text: &str) {
        self.type_into(field, &format!("{SELECT_ALL}{text}"));
    }

    /// Types `text` into the input whose name, type or label is `field`.
    #[track_caller]
    pub fn type_into(&self, field: &str, text: &str) {
        self.send_element_command(
            &format!("//input[@name = '{field}' or @type = '{field}' or @aria-label = '{field}']"),
            "value",
            json!({ "text": text }),
        );
    }

    #[track_caller]
    fn send_element_command(&self, xpath: &str, action: &str, body: Value) {
        wait_until(xpath, || {
            let element = self.send_command("element", json!({ "using": "xpath", "value": xpath })).ok()?;
            self.send_command(&format!("element/{}/{action}", element[ELEMENT_ID_KEY].as_str()?), body.clone()).ok()
        });
    }

    pub fn emulate_mobile_viewport(&self) {
        let size = json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false });
        self.send_command("goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size }))
            .unwrap();
    }

    /// Returns the console warnings and errors since the last call, including failed requests and CSP violations.
    pub fn take_console_errors(&self) -> Vec<String> {
        let log = self.send_command("se/log", json!({ "type": "browser" })).unwrap();
        let is_warning_or_error = |entry: &&Value| entry["level"] == "SEVERE" || entry["level"] == "WARNING";
        log.as_array().unwrap().iter().filter(is_warning_or_error).map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let text =
                self.send_command("execute/sync", json!({ "script": "return document.body.innerText", "args": [] }));
            eprintln!(
                "Document text: {text:?}\nConsole log: {:?}",
                self.send_command("se/log", json!({ "type": "browser" }))
            );
        }
        fetch_url("DELETE", &self.session, &[], "");
    }
}

fn build_control_xpath(name: &str) -> String {
    let interactable_condition = "(ancestor::dialog[@open] or (not(ancestor::dialog) and not(//dialog[@open])))";
    format!("(//a | //button)[(. = '{name}' or @aria-label = '{name}') and {interactable_condition}]")
}

fn post_json(url: &str, body: &Value) -> Result<Value, Value> {
    let (status, text) = fetch_url("POST", url, &[], body.to_string()).ok_or("no response from ChromeDriver")?;
    let value = serde_json::from_str::<Value>(&text).unwrap_or_default()["value"].take();
    if status == 200 { Ok(value) } else { Err(value) }
}
