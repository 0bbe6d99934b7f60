//! Versioning of stored data: the error for a newer version, and the encoding of binary values.
//!
//! A binary value is [`MAGIC`], a version byte, and MessagePack with named fields and variants, which preserves NaN
//! and infinity. A new `#[serde(default)]` field or variant needs no new version. Version 1 is postcard with no header.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// No version 1 value starts with these bytes: in postcard they are an invalid tag, or a length of over 100 million.
const MAGIC: &[u8] = b"\xff\xff\xffCW";

#[derive(Debug, thiserror::Error)]
#[error(
    "it was written by a later version of cachewarden (format {version}; this build reads up to {max_version}) and is \
     left unchanged; upgrade cachewarden to read it"
)]
pub struct NewerVersionError {
    version: u32,
    max_version: u32,
}

pub fn check_version(version: u32, max_version: u32) -> Result<(), NewerVersionError> {
    if version > max_version { Err(NewerVersionError { version, max_version }) } else { Ok(()) }
}

/// Converts a payload, without its header, to the next version.
pub type Upgrade = fn(&[u8]) -> anyhow::Result<Vec<u8>>;

pub struct BinaryFormat {
    /// The step at index `n` converts version `n + 1` to `n + 2`. Appending one raises the current version.
    pub upgrades: &'static [Upgrade],
}

impl BinaryFormat {
    fn get_version(&self) -> u8 {
        self.upgrades.len() as u8 + 1
    }

    /// Headers sort bytewise in version order.
    pub fn get_header(&self) -> Vec<u8> {
        [MAGIC, &[self.get_version()]].concat()
    }

    pub fn encode(&self, value: &impl Serialize) -> anyhow::Result<Vec<u8>> {
        let mut bytes = self.get_header();
        rmp_serde::encode::write_named(&mut bytes, value)?;
        Ok(bytes)
    }

    /// Fails with [`NewerVersionError`] if the version of `bytes` is above the current one.
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> anyhow::Result<T> {
        Ok(rmp_serde::from_slice(&self.upgrade_payload(bytes)?)?)
    }

    /// Returns `bytes` in the current version.
    pub fn upgrade(&self, bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
        Ok([&self.get_header()[..], &self.upgrade_payload(bytes)?].concat())
    }

    fn upgrade_payload<'a>(&self, bytes: &'a [u8]) -> anyhow::Result<Cow<'a, [u8]>> {
        let (&version, payload) = match bytes.strip_prefix(MAGIC) {
            Some(rest) => rest.split_first().context("the header has no version byte")?,
            None => (&1, bytes),
        };
        ensure!(version > 0, "the header has the invalid version 0");
        check_version(version.into(), self.get_version().into())?;
        let mut upgrades = self.upgrades[usize::from(version) - 1..].iter();
        upgrades.try_fold(Cow::Borrowed(payload), |payload, upgrade| upgrade(&payload).map(Cow::Owned))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    const VERSION_2: BinaryFormat =
        BinaryFormat { upgrades: &[|bytes| Ok(rmp_serde::to_vec(&postcard::from_bytes::<u32>(bytes)?)?)] };
    const VERSION_3: BinaryFormat = BinaryFormat {
        upgrades: &[VERSION_2.upgrades[0], |bytes| Ok(rmp_serde::to_vec(&[rmp_serde::from_slice::<u32>(bytes)?])?)],
    };

    #[test]
    fn older_versions_are_upgraded_and_newer_versions_are_refused() {
        for bytes in [postcard::to_stdvec(&300_u32).unwrap(), VERSION_2.encode(&300).unwrap()] {
            assert_eq!(VERSION_3.decode::<Vec<u32>>(&bytes).unwrap(), [300]);
        }
        let error = VERSION_2.decode::<u32>(&VERSION_3.encode(&[300]).unwrap()).unwrap_err();
        assert!(error.is::<NewerVersionError>() && error.to_string().contains("format 3"), "{error}");
        for bytes in [&[][..], MAGIC, &[MAGIC, &[0, 1]].concat(), &VERSION_2.get_header()] {
            assert!(!VERSION_2.decode::<u32>(bytes).unwrap_err().is::<NewerVersionError>());
        }
    }

    #[test]
    fn added_fields_reordered_variants_and_non_finite_numbers_need_no_upgrade() {
        #[derive(Serialize)]
        enum OldRole {
            Replica,
        }
        #[derive(Serialize)]
        struct OldRecord {
            role: OldRole,
            values: [f64; 3],
        }
        #[derive(Debug, PartialEq, Deserialize)]
        enum NewRole {
            Primary,
            Replica,
        }
        #[derive(Deserialize)]
        struct NewRecord {
            #[serde(default)]
            count: u32,
            values: [f64; 3],
            role: NewRole,
        }
        let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
        let bytes = VERSION_2.encode(&OldRecord { role: OldRole::Replica, values }).unwrap();
        let record: NewRecord = VERSION_2.decode(&bytes).unwrap();
        assert_eq!((record.count, record.role), (0, NewRole::Replica));
        assert_eq!(record.values.map(f64::to_bits), values.map(f64::to_bits));
    }
}
