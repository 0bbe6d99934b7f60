//! Text search and pagination for the list endpoints.

use rusqlite::Connection;

use crate::store::Store;

/// The rows that one store job reads, so that a search never delays a notification's write for long.
const ROWS_PER_JOB: u32 = 500;

/// Case-insensitive terms, all of which must occur in an item.
pub struct SearchTerms(Vec<String>);

impl SearchTerms {
    pub fn parse(search: &str) -> Self {
        Self(search.split_whitespace().map(str::to_lowercase).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether each term is a substring of one of `fields`.
    pub fn matches<'a>(&self, fields: impl IntoIterator<Item = &'a str>) -> bool {
        self.list_unmatched(fields).next().is_none()
    }

    /// The lowercase terms that are a substring of none of `fields`.
    pub fn list_unmatched<'a>(&self, fields: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = &str> {
        let text = if self.is_empty() { String::new() } else { Vec::from_iter(fields).join(" ").to_lowercase() };
        self.0.iter().map(String::as_str).filter(move |term| !text.contains(term))
    }
}

/// Returns the first `max_count` items that `select_item` yields from a table's rows.
///
/// `read_rows` reads a number of rows after a cursor, and returns them with the last one's cursor, if it found any.
pub async fn scan_table<Cursor: Send + 'static, Row: Send + 'static, Item>(
    store: &Store,
    read_rows: impl Fn(&Connection, Option<Cursor>, u32) -> anyhow::Result<(Vec<Row>, Option<Cursor>)>
    + Clone
    + Send
    + 'static,
    mut select_item: impl FnMut(Row) -> Option<Item>,
    max_count: usize,
) -> anyhow::Result<Vec<Item>> {
    let (mut items, mut cursor) = (Vec::new(), None);
    // One job is enough if no row is filtered out.
    let mut row_count = max_count.min(ROWS_PER_JOB as usize) as u32;
    while items.len() < max_count {
        let read_rows = read_rows.clone();
        let (rows, next_cursor) = store.run_job(move |db| read_rows(db, cursor, row_count)).await?;
        let remaining_count = max_count - items.len();
        items.extend(rows.into_iter().filter_map(&mut select_item).take(remaining_count));
        if next_cursor.is_none() {
            break;
        }
        (cursor, row_count) = (next_cursor, ROWS_PER_JOB);
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_term_must_match_in_any_case_and_order() {
        let fields = ["Scraping from Köln", "203.0.113.9"];
        for (search, expected) in [("", true), (" KÖLN  203.0 scrap", true), ("köln bonn", false), ("%", false)] {
            assert_eq!(SearchTerms::parse(search).matches(fields), expected, "{search}");
        }
    }
}
