//! The rolling key sample: one poll continues a SCAN, and the next sends PTTL and MEMORY USAGE for the returned keys.

mod scanner;

use redis::Value;

use super::batch::ProbeBatch;
use super::probe_counts::ProbeCounts;
use super::refused_sources::RefusedSources;
use crate::keyspace::Grouper;
use crate::model::{Key, Plan, Poll, ScanBatch, Source};
use crate::redis_io::{ReadCommand, as_bytes, as_integer};
use scanner::KeyScanner;

/// The type of a sampled key is read from this size up, since a large string implies a large write.
const MIN_TYPED_KEY_BYTES: f64 = 100_000.0;

pub enum KeySampleTag {
    /// With the key's index in the batch.
    SampledTtl(usize),
    SampledSize(usize),
    /// With the key's size.
    SampledType(f64),
    BigKeySize(Key),
    Scan,
}

#[derive(Default)]
pub struct KeySampler {
    scanner: KeyScanner,
    /// The result of the previous poll's SCAN.
    pending_batch: Option<ScanBatch>,
    /// The batch that the current poll probes.
    probed_batch: Option<ScanBatch>,
    /// The large keys of the last sample and their sizes, until their types have been read.
    untyped_keys: Vec<(Key, f64)>,
}

impl KeySampler {
    pub fn randomize_cursors(&mut self) {
        self.scanner.cursors.randomize();
        self.probed_batch = None;
    }

    pub fn add_probes<T: From<KeySampleTag>>(
        &mut self,
        batch: &mut ProbeBatch<T>,
        plan: &Plan,
        info: &[u8],
        refused_sources: &RefusedSources,
    ) {
        use KeySampleTag::{BigKeySize, SampledSize, SampledTtl, SampledType};
        use ReadCommand::{MemoryUsage, Pttl, Scan, Type};
        let is_allowed = |source| refused_sources.is_allowed(source);
        for (key, size) in self.untyped_keys.iter().filter(|_| is_allowed(Source::KeyTypes)) {
            batch.add_probe(Source::KeyTypes, key.db, T::from(SampledType(*size)), Type).arg(key.name());
        }
        for key in plan.key_scan.big_keys.iter().filter(|_| is_allowed(Source::KeySizes)) {
            batch.add_probe(Source::KeySizes, key.db, T::from(BigKeySize(key.clone())), MemoryUsage).arg(key.name());
        }
        self.probed_batch = self.pending_batch.take();
        for (index, scanned) in self.probed_batch.iter_mut().flat_map(|batch| &mut batch.keys).enumerate() {
            scanned.should_probe_size &= is_allowed(Source::KeySizes);
            let (db, name) = (scanned.key.db, scanned.key.name());
            if scanned.should_probe_ttl {
                batch.add_probe(Source::KeySample, db, T::from(SampledTtl(index)), Pttl).arg(name);
            }
            if scanned.should_probe_size {
                batch.add_probe(Source::KeySizes, db, T::from(SampledSize(index)), MemoryUsage).arg(name);
            }
        }
        if plan.key_scan.key_count > 0
            && let Some((db, cursor)) = self.scanner.start_scan(plan, info, !is_allowed(Source::OtherDatabases))
        {
            let probe = batch.add_probe(Source::KeySample, db, T::from(KeySampleTag::Scan), Scan);
            probe.arg(cursor).arg("COUNT").arg(plan.key_scan.key_count);
        }
    }

    pub fn process_reply(&mut self, tag: KeySampleTag, reply: &Value, probe_counts: &mut ProbeCounts, poll: &mut Poll) {
        let keys = self.probed_batch.as_mut().map_or(&mut [][..], |batch| &mut batch.keys[..]);
        let parse_size = || as_integer(reply).map(|size| size as f64);
        match tag {
            KeySampleTag::Scan => self.scanner.record_scan_reply(reply),
            KeySampleTag::SampledTtl(index) => keys[index].ttl = probe_counts.process_ttl_reply(reply),
            KeySampleTag::SampledType(size) => {
                probe_counts.record_lookup(as_bytes(reply) == Some(b"none"));
                if as_bytes(reply) == Some(b"string") {
                    poll.max_string_bytes = poll.max_string_bytes.max(size);
                }
            }
            KeySampleTag::SampledSize(index) => {
                probe_counts.size_probes += 1.0;
                keys[index].bytes = parse_size();
            }
            KeySampleTag::BigKeySize(key) => {
                probe_counts.size_probes += 1.0;
                poll.big_key_sizes.push((key, parse_size()));
            }
        }
    }

    /// Call after the last reply, once `poll.sample` is set.
    pub fn finish_poll(&mut self, poll: &mut Poll, grouper: &mut Grouper, refused_sources: &RefusedSources) {
        let untyped_keys = std::mem::take(&mut self.untyped_keys);
        if !refused_sources.is_allowed(Source::KeyTypes) {
            poll.max_string_bytes = untyped_keys.iter().map(|(_, size)| *size).fold(0.0, f64::max);
        }
        if let Some(batch) = self.probed_batch.take() {
            batch.add_to_poll(poll);
        }
        let large_keys = poll.sampled_keys.iter().filter(|sampled| sampled.bytes >= Some(MIN_TYPED_KEY_BYTES));
        self.untyped_keys.extend(large_keys.filter_map(|sampled| Some((sampled.key.clone(), sampled.bytes?))));
        self.pending_batch = self.scanner.take_batch(grouper);
    }
}
