//! The services behind the routes. A handler extracts only the ones that it uses, through `FromRef`.

use std::sync::Arc;

use axum::extract::FromRef;

use crate::config::SettingsReceiver;
use crate::engine_handle::EngineHandle;
use crate::history::History;
use crate::metrics::MetricSources;
use crate::notify::Notifier;
use crate::protect::ProtectionService;
use crate::remedy::Remedies;
use crate::sizing::SizingStore;
use crate::store::Store;

#[derive(Clone, FromRef)]
pub struct ApiState {
    pub engine: EngineHandle,
    pub settings: SettingsReceiver,
    pub store: Store,
    pub metrics: MetricSources,
    pub history: Arc<History>,
    pub notifier: Arc<Notifier>,
    pub protector: Arc<ProtectionService>,
    pub remedies: Arc<Remedies>,
    pub sizing: Arc<SizingStore>,
}
