// A sortable, searchable and paginated table. Its state is in the URL's query, so a refresh or a reload preserves it.

import { renderEmptyState, renderPaginatedList, renderSearchBox } from "./components.js";
import { h, updateQuery } from "./dom.js";
import { filterBySearch } from "./filters.js";

/** @import { Child } from "./dom.js" */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} id Identifies the column in the URL.
 * @property {string} title
 * @property {string} [description]
 * @property {boolean} [isText] Text columns are searchable, and sort in ascending order first.
 * @property {(row: Row) => string | number | null | undefined} getValue
 * @property {(row: Row) => Child} renderCell
 */

/**
 * @template Row
 * @typedef {object} TableDefinition
 * @property {string} name The prefix of the table's query parameters.
 * @property {string} searchLabel
 * @property {Column<Row>[]} columns
 * @property {string} defaultSort A column id, after `-` for descending order.
 */

const ROWS_PER_PAGE = 10;
const COLLATOR = new Intl.Collator("en", { numeric: true });

/** Unknown values are last in both directions. @template Row @param {Row[]} rows @param {Column<Row>} column @param {boolean} isDescending */
function sortRows(rows, { getValue }, isDescending) {
  return rows.toSorted((leftRow, rightRow) => {
    const [left, right] = [getValue(leftRow), getValue(rightRow)];
    if (left == null || right == null) return Number(left == null) - Number(right == null);
    const order = typeof left === "number" ? left - Number(right) : COLLATOR.compare(left, String(right));
    return isDescending ? -order : order;
  });
}

/** @template Row @param {URLSearchParams} query @param {TableDefinition<Row>} definition */
export function renderTableSearch(query, { name, searchLabel }) {
  const onSearch = (/** @type {string} */ text) => updateQuery({ [`${name}_search`]: text, [name]: "" });
  return renderSearchBox(searchLabel, query.get(`${name}_search`) ?? "", onSearch);
}

/** @template Row @param {URLSearchParams} query @param {TableDefinition<Row>} definition @param {Row[]} rows */
export function renderDataTable(query, { name, columns, defaultSort }, rows) {
  const findColumn = (/** @type {string} */ sort) => columns.find((column) => column.id === sort.replace(/^-/, ""));
  const requestedSort = query.get(`${name}_sort`) ?? "";
  const sort = findColumn(requestedSort) ? requestedSort : defaultSort;
  const [sortColumn, isDescending] = [findColumn(sort) ?? columns[0], sort.startsWith("-")];
  const textColumns = columns.filter((column) => column.isText);
  const listFields = (/** @type {Row} */ row) => textColumns.map((column) => column.getValue(row));
  const matchingRows = filterBySearch(rows, listFields, query.get(`${name}_search`) ?? "");
  if (matchingRows.length === 0) return renderEmptyState("No row matches the search.");

  const getCellClass = (/** @type {Column<Row>} */ column) => (column.isText ? "" : ".numeric");
  const headers = columns.map((column) => {
    const isSorted = column === sortColumn;
    const nextSort = (isSorted ? !isDescending : !column.isText) ? `-${column.id}` : column.id;
    const onclick = () => updateQuery({ [`${name}_sort`]: nextSort, [name]: "" });
    return h(
      `th${getCellClass(column)}`,
      { scope: "col", "aria-sort": isSorted && (isDescending ? "descending" : "ascending") },
      h("button", { type: "button", title: column.description, onclick }, column.title),
    );
  });
  const renderRow = (/** @type {Row} */ row) =>
    h(
      "tr",
      null,
      columns.map((column) => h(`td${getCellClass(column)}`, { "data-label": column.title }, column.renderCell(row))),
    );
  const renderPage = (/** @type {Row[]} */ page) =>
    h(
      `table.data-table.${name}`,
      null,
      h("thead", null, h("tr", null, headers)),
      h("tbody", null, page.map(renderRow)),
    );
  return renderPaginatedList(query, name, sortRows(matchingRows, sortColumn, isDescending), renderPage, ROWS_PER_PAGE);
}
