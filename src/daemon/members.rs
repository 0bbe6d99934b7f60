//! Stores discovered nodes in the state directory. After a restart they are found even if every seed is down, and
//! their baselines and incidents can be restored.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::collect::discovery::Member;
use crate::config::Cache;
use crate::store::format::{NewerVersionError, check_version};
use crate::store::state_directory::StateDirectory;

const FILE_NAME: &str = "members.json";
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct DiscoveredMembers {
    /// The seeds of the discovery. With other seeds, the same name denotes another cache.
    seeds: Vec<String>,
    members: Vec<Member>,
}

/// The default value stores nothing.
#[derive(Default)]
pub struct MemberStore {
    /// `None` also if the file is in a newer format, and must not be replaced.
    directory: Option<StateDirectory>,
    caches: BTreeMap<Arc<str>, DiscoveredMembers>,
}

fn read_caches(directory: &StateDirectory) -> anyhow::Result<BTreeMap<Arc<str>, DiscoveredMembers>> {
    let Some(text) = directory.read_file(FILE_NAME)? else { return Ok(BTreeMap::new()) };
    let document: Value = serde_json::from_str(&text)?;
    // Version 1 is the bare map of caches, in which a cache named `version` has an object as its value.
    let version = u32::deserialize(&document["version"]).unwrap_or(1);
    check_version(version, FORMAT_VERSION)?;
    Ok(Deserialize::deserialize(if version == 1 { &document } else { &document["caches"] })?)
}

fn list_seeds(cache: &Cache) -> Vec<String> {
    let master = cache.sentinel.as_ref().map(|sentinel| sentinel.master.clone());
    let dns_marker = cache.dns_sd.then(|| "dns_sd".to_owned());
    cache.nodes.iter().map(|node| node.endpoint.to_string()).chain(master).chain(dns_marker).collect()
}

impl MemberStore {
    /// If the file cannot be read, discovery starts from the seeds.
    pub fn load(directory: StateDirectory) -> Self {
        let caches = read_caches(&directory)
            .inspect_err(|error| tracing::warn!("cannot read {FILE_NAME}, so nodes are discovered again: {error:#}"));
        let is_read_only = caches.as_ref().is_err_and(|error| error.is::<NewerVersionError>());
        Self { directory: (!is_read_only).then_some(directory), caches: caches.unwrap_or_default() }
    }

    pub fn get(&self, cache: &Cache) -> Option<&[Member]> {
        self.caches
            .get(&cache.name)
            .filter(|entry| cache.discover && entry.seeds == list_seeds(cache))
            .map(|entry| &entry.members[..])
    }

    /// Returns whether `members` differ from the stored members. Entries that are not in `caches` are removed.
    pub fn set(&mut self, cache: &Cache, members: Vec<Member>, caches: &[Cache]) -> bool {
        if self.get(cache).unwrap_or_default() == members {
            return false;
        }
        self.caches.insert(cache.name.clone(), DiscoveredMembers { seeds: list_seeds(cache), members });
        self.caches.retain(|name, entry| !entry.members.is_empty() && caches.iter().any(|cache| cache.name == *name));
        if let Err(error) = self.save_caches() {
            tracing::warn!("cannot save the discovered nodes: {error:#}");
        }
        true
    }

    fn save_caches(&self) -> anyhow::Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        directory.write_file(FILE_NAME, &json!({ "version": FORMAT_VERSION, "caches": self.caches }).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_members_are_loaded_and_survive_a_save() {
        let directory = crate::testing::unpack_released_state();
        let members = MemberStore::load(StateDirectory::new(directory.path()));
        assert_eq!(members.caches["orders"].members.len(), 2);
        members.save_caches().unwrap();
        assert!(std::fs::read_to_string(directory.path().join(FILE_NAME)).unwrap().contains("\"version\":"));
        assert!(MemberStore::load(StateDirectory::new(directory.path())).caches == members.caches);
    }

    #[test]
    fn only_a_file_in_a_newer_format_is_never_replaced() {
        let directory = tempfile::TempDir::new().unwrap();
        let path = directory.path().join(FILE_NAME);
        for (text, is_kept) in [
            (r#"{"version":1000,"caches":[]}"#, true),
            (r#"{"version":{"seeds":[],"members":[]}}"#, false),
            ("[", false),
        ] {
            std::fs::write(&path, text).unwrap();
            MemberStore::load(StateDirectory::new(directory.path())).save_caches().unwrap();
            assert_eq!(std::fs::read_to_string(&path).unwrap() == text, is_kept, "{text}");
        }
    }
}
