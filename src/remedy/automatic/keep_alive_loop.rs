//! Runs keep-alive for one cache's hot keys, and persists its pins.

use std::rc::Rc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use super::{RemediationWorker, is_enforced};
use crate::clock;
use crate::config::{CacheRemedy, Settings};
use crate::keyspace::mask;
use crate::model::Key;
use crate::remedy::DEFAULT_RATE;
use crate::remedy::keep_alive::{KeepAlive, KeepAlivePolicy, TtlAction};
use crate::remedy::rate_limiter::AdaptiveRateLimiter;
use crate::remedy::routing_client::{AccessMode, RoutingClient};
use crate::store::Store;
use crate::store::pins::{self, Pins};

const RETRY_DELAY: Duration = Duration::from_secs(10);
/// Keys are pinned this long before a period starts, so that none expires at its start.
const PIN_LEAD_SECONDS: f64 = 15.0;

/// Loads the pins of `cache` into `loaded_pins`, then saves each change. Runs separately from the TTL updates, which
/// must not wait for disk I/O.
async fn persist_pins(
    store: &Store,
    cache: &str,
    loaded_pins: oneshot::Sender<Pins>,
    mut changes: watch::Receiver<Pins>,
) {
    let load_pins = || {
        let cache = cache.to_owned();
        store.run_job(move |db| pins::load_pins(db, &cache))
    };
    let backoff = ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times();
    let Ok(stored_pins) = load_pins.retry(backoff).await else { return };
    let _ = loaded_pins.send(stored_pins);
    while changes.changed().await.is_ok() {
        let (cache, pins, time) = (cache.to_owned(), changes.borrow_and_update().clone(), clock::now().time);
        if store.run_job(move |db| pins::save_pins(db, &cache, &pins, time)).await.is_err() {
            sleep(RETRY_DELAY).await;
            changes.mark_changed();
        }
    }
}

impl RemediationWorker {
    pub(super) async fn run_keep_alive(&self, store: &Store) {
        let (loaded_sender, loaded_receiver) = oneshot::channel();
        let (pin_sender, pin_receiver) = watch::channel(Pins::new());
        tokio::join!(
            persist_pins(store, &self.context.cache, loaded_sender, pin_receiver),
            self.run_ttl_update_loop(loaded_receiver, pin_sender)
        );
    }

    async fn run_ttl_update_loop(&self, mut loaded_pins: oneshot::Receiver<Pins>, pin_sender: watch::Sender<Pins>) {
        let (mut keep_alive, mut client, mut is_failing) = (KeepAlive::default(), None, false);
        // Saving before the stored pins are restored would overwrite them.
        let save_pins = |is_restored: bool, pins: Pins| {
            pin_sender.send_if_modified(|stored| is_restored && std::mem::replace(stored, pins) != *stored);
        };
        loop {
            let is_restored = loaded_pins.is_terminated();
            save_pins(is_restored, keep_alive.export_pins());
            // Pins are reverted even after their rule has been removed.
            let has_pins = keep_alive.has_pins();
            let has_rules =
                |remedy: Option<&CacheRemedy>| has_pins || remedy.is_some_and(|remedy| !remedy.keep_alive.is_empty());
            let settings = tokio::select! {
                Ok(pins) = &mut loaded_pins, if !loaded_pins.is_terminated() => {
                    keep_alive.restore_pins(pins);
                    continue;
                }
                settings = self.wait_for_tick(has_rules) => settings,
            };
            let Some(settings) = settings else { return };
            match self.update_ttls(&settings, &mut keep_alive, &mut client, |pins| save_pins(is_restored, pins)).await {
                Ok(None) => {}
                Ok(Some(actions)) => {
                    is_failing = false;
                    self.record_ttl_actions(&actions, is_enforced(&settings));
                }
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        let reason = format!("Hot keys cannot be kept alive: {error:#}.");
                        self.record_action("extend", "failed", &self.context.cache, reason);
                    }
                    client = None;
                    keep_alive.reset_scan();
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Returns `None` if no key was due.
    async fn update_ttls(
        &self,
        settings: &Settings,
        keep_alive: &mut KeepAlive,
        client: &mut Option<RoutingClient>,
        save_pins: impl FnOnce(Pins),
    ) -> anyhow::Result<Option<Vec<(Key, TtlAction)>>> {
        let (now, remedy) = (clock::now(), settings.remedy.get(&self.context.cache));
        let rules = remedy.map_or(&[][..], |remedy| &remedy.keep_alive);
        let mut periods =
            if rules.iter().all(|rule| rule.pin.is_empty()) { Vec::new() } else { self.context.list_periods(now.time) };
        periods.retain(|(name, span)| {
            span.start <= now.time.add_seconds(PIN_LEAD_SECONDS) && rules.iter().any(|rule| rule.pin.contains(name))
        });
        let hot_keys = self.context.list_hot_keys(now.time).into_iter().map(|hot_key| hot_key.key);
        let hot_keys: Vec<Key> = hot_keys.filter(|key| remedy.is_some_and(|remedy| key.db == remedy.db)).collect();
        let roles = self.context.get_prefix_roles();
        for key in keep_alive.collect_skipped_keys(&hot_keys, rules, &roles) {
            let reason = format!(
                "A hot key on {} is a lock, session or rate-limit counter that no pattern names.",
                self.context.cache
            );
            self.record_action("extend", "skipped", &mask(key.name()), reason);
        }
        let get_period_end = |name: &str| periods.iter().find(|(other, _)| other == name).map(|(_, span)| span.end);
        let due_keys = keep_alive.collect_due_keys(now, &hot_keys, |key| {
            KeepAlivePolicy::from_rules(key, rules, &roles, now.time, get_period_end)
        });
        let pinned_until = periods.iter().map(|(_, span)| span.end).max().unwrap_or(now.time);
        if keep_alive.needs_scan(pinned_until) {
            keep_alive.scan_for_pinned_keys(self.ensure_connected(settings, client).await?, pinned_until).await?;
        }
        if due_keys.is_empty() {
            return Ok(None);
        }
        keep_alive
            .update_ttls(
                self.ensure_connected(settings, client).await?,
                now,
                &due_keys,
                is_enforced(settings),
                save_pins,
            )
            .await
            .map(Some)
    }

    /// Returns `cached_client`, after reconnecting if the target database has changed.
    async fn ensure_connected<'a>(
        &self,
        settings: &Settings,
        cached_client: &'a mut Option<RoutingClient>,
    ) -> anyhow::Result<&'a mut RoutingClient> {
        if settings.remedy.contains_key(&self.context.cache) || cached_client.is_none() {
            let target = self.context.get_write_target(settings)?;
            if cached_client.as_ref().is_none_or(|client| client.database != target) {
                *cached_client = Some(
                    RoutingClient::connect(&target, AccessMode::Write, Rc::new(AdaptiveRateLimiter::new(DEFAULT_RATE)))
                        .await?,
                );
            }
        }
        cached_client.as_mut().ok_or_else(|| anyhow::anyhow!("the cache is no longer watched"))
    }

    fn record_ttl_actions(&self, actions: &[(Key, TtlAction)], is_enforced: bool) {
        for (key, action) in actions {
            let status = if is_enforced || *action == TtlAction::Restore { "done" } else { "proposed" };
            let reason = match action {
                TtlAction::Extend => "A hot key is about to expire",
                TtlAction::Pin => "A hot key would expire during the period",
                TtlAction::Restore => "The period is over",
            };
            self.record_action(
                action.into(),
                status,
                &mask(key.name()),
                format!("{reason} on {}.", self.context.cache),
            );
        }
    }
}
