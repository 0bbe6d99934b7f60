//! The real time, for everything outside the engine.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::model::Now;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Now {
    Now { time: SystemTime::now().into(), monotonic_seconds: ORIGIN.elapsed().as_secs_f64() }
}
