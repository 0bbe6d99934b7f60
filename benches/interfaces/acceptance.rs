//! An incident that can be accepted. It has its own daemon at every scale, so that its traffic affects no other row.

use cachewarden::demo::{Scenario, Shop};

use crate::support::{Daemon, Redis};

/// Passes a daemon and the id of its open `penetration` incident to `measure`.
pub fn measure_with_incident(measure: impl FnOnce(&Daemon, &str) -> f64) -> f64 {
    let redis = Redis::start(&[]);
    let shop = Shop::start(&redis.url()).unwrap();
    let daemon = Daemon::start(&format!("[[cache]]\nname = 'shop'\nurl = '{}'", redis.url()));
    daemon.wait_for_baseline();
    shop.start_scenario(Scenario::Penetration);
    measure(&daemon, daemon.wait_for_alert("penetration")["id"].as_str().unwrap())
}
