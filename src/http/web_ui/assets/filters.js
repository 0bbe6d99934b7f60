// Search boxes and filters for lists. Their state is in the URL's query, and a change returns to the first page.

import { renderEmptyState, renderPaginatedList, renderSearchBox } from "./components.js";
import { h, updateQuery } from "./dom.js";

/** @import { Child } from "./dom.js" */

/** A list that the browser filters has a search box from this length. */
const MIN_SEARCHABLE_LENGTH = 8;

/**
 * The non-empty parameters of `query`, renamed for the API.
 * @param {URLSearchParams} query @param {Record<string, string>} names The URL's parameter for each one of the API.
 */
export function readFilters(query, names) {
  const entries = Object.entries(names).map(([apiName, name]) => [apiName, query.get(name) ?? ""]);
  return /** @type {Record<string, string>} */ (Object.fromEntries(entries.filter(([, value]) => value)));
}

/** @param {URLSearchParams} query @param {...string} offsetNames The pagination offsets that a change resets. */
export function createFilterControls(query, ...offsetNames) {
  const setFilter = (/** @type {string} */ name, /** @type {string} */ value) =>
    updateQuery({ ...Object.fromEntries(offsetNames.map((offsetName) => [offsetName, ""])), [name]: value });
  const createProps = (/** @type {string} */ name, /** @type {string} */ label) => ({
    key: name,
    "aria-label": label,
    onchange: (/** @type {{ target: HTMLInputElement }} */ event) => setFilter(name, event.target.value),
  });
  return {
    /** @param {string} name @param {string} label */
    renderSearch: (name, label) => renderSearchBox(label, query.get(name) ?? "", (text) => setFilter(name, text)),
    /** @param {string} name @param {string} label @param {string[][]} choices Pairs of a value and its label. */
    renderSelect(name, label, choices) {
      const options = [["", `Any ${label.toLowerCase()}`], ...choices].map(([value, text]) =>
        h("option", { value, selected: value === (query.get(name) ?? "") }, text),
      );
      return h("select", createProps(name, label), options);
    },
    /** @param {string} name @param {string} label */
    renderDate: (name, label) =>
      h("label.date", null, label, h("input", { ...createProps(name, label), type: "date", value: query.get(name) })),
  };
}

/**
 * Searches and paginates `items` in the browser.
 * @template Item
 * @param {URLSearchParams} query
 * @param {string} name The plural noun for `items`, which also names the query parameters.
 * @param {Item[]} items
 * @param {(item: Item) => unknown[]} listFields The values to search.
 * @param {(page: Item[]) => Child} renderPage
 */
export function renderSearchableList(query, name, items, listFields, renderPage) {
  const searchName = `${name}_search`;
  const search = query.get(searchName) ?? "";
  const matches = filterBySearch(items, listFields, search);
  const searchBox =
    (items.length >= MIN_SEARCHABLE_LENGTH || search !== "") &&
    createFilterControls(query, name).renderSearch(searchName, `Search ${name}`);
  return [
    searchBox && h("div.filters", null, searchBox),
    search !== "" && matches.length === 0
      ? renderEmptyState(`No ${name} match.`)
      : renderPaginatedList(query, name, matches, renderPage),
  ];
}

/**
 * Keeps the items whose fields contain every word of `search`, in any case.
 * @template Item @param {Item[]} items @param {(item: Item) => unknown[]} listFields @param {string} search
 */
export function filterBySearch(items, listFields, search) {
  const terms = search.toLowerCase().match(/\S+/g) ?? [];
  return items.filter((item) => {
    const text = listFields(item).flat().join(" ").toLowerCase();
    return terms.every((term) => text.includes(term));
  });
}
