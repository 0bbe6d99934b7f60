//! Assigns masked labels, so that a series never combines the values of different keys, groups or consumers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{CheckedKey, KeyMetricSample};
use crate::model::masking::mask;

type Labels = BTreeMap<CheckedKey, Arc<str>>;

/// Masks the names of `keys`. Those that become equal are numbered in the order of `keys`, so that each has a series.
pub fn assign_labels(keys: Vec<CheckedKey>) -> Labels {
    let mut groups: BTreeMap<_, Vec<CheckedKey>> = BTreeMap::new();
    for key in keys {
        let group = groups.entry((key.db, key.is_stream_check, mask(&key.name))).or_default();
        if !group.contains(&key) {
            group.push(key);
        }
    }
    let mut labels = BTreeMap::new();
    for ((.., masked_name), group) in groups {
        let format_label =
            |number| if group.len() > 1 { format!("{masked_name}#{number}") } else { masked_name.clone() };
        labels.extend(group.iter().zip(1..).map(|(key, number): (_, u32)| (key.clone(), format_label(number).into())));
    }
    labels
}

pub fn get_label(key: &CheckedKey, listed_keys: &Labels) -> Arc<str> {
    listed_keys.get(key).cloned().unwrap_or_else(|| mask(&key.name).into())
}

/// Removes the unlisted `keys` that share a label with another key, and returns one such label. They are not numbered,
/// since a number would refer to another key whenever the matches of a pattern change.
pub fn remove_colliding_keys(keys: &mut BTreeSet<&CheckedKey>, listed_keys: &Labels) -> Option<Arc<str>> {
    let mut groups: BTreeMap<_, Vec<&CheckedKey>> = BTreeMap::new();
    for &key in keys.iter() {
        groups.entry((key.db, key.is_stream_check, get_label(key, listed_keys))).or_default().push(key);
    }
    groups.retain(|_, group| group.len() > 1);
    for key in groups.values().flatten().filter(|key| !listed_keys.contains_key(key)) {
        keys.remove(key);
    }
    groups.pop_first().map(|((.., label), _)| label)
}

/// Sorts `samples`, removes those that share a series, and returns the last label of one such series.
pub fn remove_colliding_samples(samples: &mut Vec<KeyMetricSample>) -> Option<Arc<str>> {
    let mut series: BTreeMap<_, Vec<KeyMetricSample>> = BTreeMap::new();
    for sample in samples.drain(..) {
        series.entry((sample.metric, sample.db, sample.names.clone())).or_default().push(sample);
    }
    let label = series.values().find(|group| group.len() > 1).and_then(|group| group[0].names.last().cloned());
    samples.extend(series.into_values().filter(|group| group.len() == 1).flatten());
    label
}

#[cfg(test)]
mod tests {
    use super::super::KeyMetric;
    use super::*;

    fn create_key(name: &str) -> CheckedKey {
        CheckedKey { db: 0, name: name.as_bytes().into(), is_stream_check: false }
    }

    #[test]
    fn listed_keys_with_equal_masked_names_are_numbered() {
        let keys = ["inbox:bob@example.com", "jobs", "inbox:ann@example.com", "jobs"].map(create_key);
        let labels = assign_labels(keys.to_vec());
        assert_eq!(keys.map(|key| labels[&key].to_string()), ["inbox:*#1", "jobs", "inbox:*#2", "jobs"]);
    }

    #[test]
    fn unlisted_keys_with_equal_labels_are_removed() {
        let all_keys = ["inbox:ann@example.com", "inbox:bob@example.com", "jobs"].map(create_key);
        for (listed_count, expected) in [(0, &[2][..]), (1, &[0, 2]), (2, &[0, 1, 2])] {
            let mut keys = all_keys.iter().collect();
            let label = remove_colliding_keys(&mut keys, &assign_labels(all_keys[..listed_count].to_vec()));
            assert_eq!(label.as_deref(), (listed_count < 2).then_some("inbox:*"));
            assert!(keys.into_iter().eq(expected.iter().map(|&index| &all_keys[index])), "{listed_count}");
        }
    }

    #[test]
    fn samples_of_one_series_are_removed() {
        let create_sample = |(group, value): (&str, f64)| KeyMetricSample {
            metric: KeyMetric::GroupLag,
            db: 0,
            names: vec!["events".into(), group.into()],
            value,
        };
        let mut samples = [("team:*", 2.0), ("mailers", 7.0), ("team:*", 3.0)].map(create_sample).to_vec();
        assert_eq!(remove_colliding_samples(&mut samples).as_deref(), Some("team:*"));
        assert_eq!(samples, [create_sample(("mailers", 7.0))]);
    }
}
