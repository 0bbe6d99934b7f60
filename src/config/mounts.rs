//! Detects updates of mounted ConfigMaps and Secrets.
//!
//! The kubelet writes a volume's new files to a new directory, and then atomically replaces the `..data` symlink. Only
//! that symlink is watched, so a partially written file never causes a reload.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const DATA_LINK: &str = "..data";

/// The last target of each watched symlink.
#[derive(Default)]
pub struct MountWatcher(BTreeMap<PathBuf, Option<PathBuf>>);

/// The `..data` symlink of the volume that contains `path`.
pub(super) fn find_data_link(path: &Path) -> Option<PathBuf> {
    path.ancestors().map(|directory| directory.join(DATA_LINK)).find(|link| link.is_symlink())
}

impl MountWatcher {
    /// Adds the volumes that contain `paths`. Call it before reading the files, so that no update is missed.
    pub fn watch_paths(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        for link in paths.into_iter().filter_map(|path| find_data_link(path.as_ref())) {
            self.0.entry(link).or_insert_with_key(|link| link.read_link().ok());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a volume was updated since the previous call.
    pub fn detect_change(&mut self) -> bool {
        let changed_links =
            self.0.iter_mut().map(|(link, target)| std::mem::replace(target, link.read_link().ok()) != *target);
        changed_links.filter(|is_changed| *is_changed).count() > 0
    }
}
