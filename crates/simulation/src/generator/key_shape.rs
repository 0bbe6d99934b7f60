//! Converts between row ids and key names, so that no key has to be stored.

use std::fmt::Write;

use crate::random::mix_bits;

#[rustfmt::skip]
pub const NOUNS: [&str; 45] = [
    "product", "order", "article", "price", "review", "seller", "author", "invoice", "recipe", "flight", "hotel",
    "coupon", "basket", "banner", "brand", "catalog", "channel", "comment", "contact", "country", "course", "device",
    "folder", "gallery", "group", "label", "ledger", "lesson", "listing", "member", "message", "module", "offer",
    "parcel", "partner", "policy", "project", "rating", "region", "route", "schedule", "station", "ticket", "topic",
    "video",
];
/// A key change replaces `{version}`, or else prepends a version.
pub const TEMPLATES: [&str; 10] = [
    "{noun}:{id}",
    "v{version}:{noun}:{id}",
    "app:v{version}:{noun}:{id}:view",
    ":{version}:{noun}_{id}",
    "{noun}Cache::{id}",
    "/api/v{version}/{noun}s/{id}",
    "cache.v{version}.{noun}.{id}",
    "keyv::keyv:{noun}:{id}",
    "shop:{noun}:{id}:en-us",
    "{noun}-{id}-v{version}",
];
/// Multiplication by an odd number is a bijection, and these two are inverses modulo 2^64.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
const INVERSE_MULTIPLIER: u64 = 0xf1de_83e1_9937_733d;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IdFormat {
    Decimal,
    Hexadecimal,
    Uuid,
    /// A decimal id after one of 2,000 names, each of which makes a prefix.
    Namespaced,
}

#[derive(Clone, Debug)]
pub struct KeyShape {
    head: String,
    tail: String,
    id_format: IdFormat,
}

impl KeyShape {
    pub fn new(template: &str, noun: &str, version: u32, id_format: IdFormat) -> Self {
        let version_prefix = if version > 1 && !template.contains("{version}") { "v{version}:" } else { "" };
        let text = [version_prefix, template].concat().replace("{noun}", noun);
        let text = text.replace("{version}", &version.to_string());
        let (head, tail) = text.split_once("{id}").unwrap_or((&text, ""));
        Self { head: head.into(), tail: tail.into(), id_format }
    }

    pub fn format_key(&self, row: u64) -> String {
        let mut key = String::with_capacity(self.head.len() + self.tail.len() + 36);
        key += &self.head;
        let (high, low) = (row.wrapping_mul(MULTIPLIER), mix_bits(row));
        match self.id_format {
            IdFormat::Decimal => write!(key, "{row}"),
            IdFormat::Hexadecimal | IdFormat::Uuid => write!(key, "{high:016x}{low:016x}"),
            IdFormat::Namespaced => {
                let index = (low % 2000) as usize;
                write!(key, "{}:{}:{row}", NOUNS[index / NOUNS.len()], NOUNS[index % NOUNS.len()])
            }
        }
        .expect("writing to a String cannot fail");
        if self.id_format == IdFormat::Uuid {
            [20, 16, 12, 8].into_iter().for_each(|offset| key.insert(self.head.len() + offset, '-'));
        }
        key + &self.tail
    }

    /// `None` if `name` has another shape.
    pub fn parse_row(&self, name: &[u8]) -> Option<u64> {
        let id = name.strip_prefix(self.head.as_bytes())?.strip_suffix(self.tail.as_bytes())?;
        match self.id_format {
            IdFormat::Decimal | IdFormat::Namespaced => {
                str::from_utf8(id.rsplit(|byte| *byte == b':').next()?).ok()?.parse().ok()
            }
            IdFormat::Hexadecimal | IdFormat::Uuid => {
                let digits = id.iter().filter_map(|byte| char::from(*byte).to_digit(16)).take(16);
                Some(digits.fold(0, |high, digit| high << 4 | u64::from(digit)).wrapping_mul(INVERSE_MULTIPLIER))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_name_parses_to_its_row_in_its_own_version_only() {
        for template in TEMPLATES {
            for id_format in [IdFormat::Decimal, IdFormat::Hexadecimal, IdFormat::Uuid, IdFormat::Namespaced] {
                let [old, new] = [1, 2].map(|version| KeyShape::new(template, "order", version, id_format));
                for row in [0, 7, 8_999_999_999] {
                    let key = old.format_key(row);
                    assert_eq!((old.parse_row(key.as_bytes()), new.parse_row(key.as_bytes())), (Some(row), None));
                }
            }
        }
    }
}
