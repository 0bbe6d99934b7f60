// A minimal virtual DOM. A string is only ever rendered as a text node or an attribute value, never as markup.

/**
 * @typedef {{ tag: string, props: Record<string, unknown>, children: (VirtualElement | string)[] }} VirtualElement
 * @typedef {VirtualElement | string | false | null | undefined} Leaf
 * @typedef {Leaf | Children} Child
 * @typedef {{ [index: number]: Child, length: number }} Children
 */

const SVG_TAGS = new Set(["svg", "path"]);

/** @type {WeakMap<Node, VirtualElement>} */
const virtualElementByNode = new WeakMap();

/**
 * Creates a virtual element (hyperscript). In `props`, `key` identifies a list item and `on…` are event handlers.
 * @param {string} tag With classes, as in `span.pill.critical`.
 * @param {Record<string, unknown> | null} [props]
 * @param {...Child} children
 * @returns {VirtualElement}
 */
export function h(tag, props, ...children) {
  const [name, ...classes] = tag.split(".");
  return { tag: name, props: { class: classes.join(" ") || null, ...props }, children: flattenChildren(children) };
}

/** @param {Child} child @param {(VirtualElement | string)[]} flattened */
function flattenChildren(child, flattened = []) {
  if (Array.isArray(child)) for (const nestedChild of child) flattenChildren(nestedChild, flattened);
  else if (child) flattened.push(/** @type {VirtualElement | string} */ (child));
  return flattened;
}

/** Updates existing elements in place, which preserves focus, selection and input values. @param {Element} parent @param {Child} content */
export function render(parent, content) {
  const virtualNodes = flattenChildren(content);
  // Fast path: most children keep their position and need no lookup.
  let [nextNode, index] = [parent.firstChild, 0];
  for (
    ;
    nextNode && index < virtualNodes.length && getDomNodeKey(nextNode) === getVirtualNodeKey(virtualNodes[index]);
    nextNode = nextNode.nextSibling
  ) {
    updateNode(nextNode, virtualNodes[index++]);
  }
  if (nextNode || index < virtualNodes.length) reconcileChildren(parent, index, virtualNodes.slice(index));
}

/** @param {Element} parent @param {number} startIndex The index of the first child to change. @param {(VirtualElement | string)[]} virtualNodes */
function reconcileChildren(parent, startIndex, virtualNodes) {
  const reusableNodes = Map.groupBy([...parent.childNodes].slice(startIndex), getDomNodeKey);
  const nodes = virtualNodes.map((virtualNode) =>
    updateNode(reusableNodes.get(getVirtualNodeKey(virtualNode))?.shift() ?? createNode(virtualNode), virtualNode),
  );
  for (const node of [...reusableNodes.values()].flat()) node.remove();
  /** @type {ChildNode | null} */
  let nextNode = parent.childNodes[startIndex] ?? null;
  for (const node of nodes) {
    if (node === nextNode) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

/** @param {Node} node */
const getDomNodeKey = (node) => getVirtualNodeKey(virtualElementByNode.get(node) ?? "");

/** @param {VirtualElement | string} virtualNode */
function getVirtualNodeKey(virtualNode) {
  return typeof virtualNode === "string"
    ? ""
    : `${virtualNode.tag} ${virtualNode.props.key ?? virtualNode.props.class}`;
}

/** @param {VirtualElement | string} virtualNode */
function createNode(virtualNode) {
  if (typeof virtualNode === "string") return document.createTextNode(virtualNode);
  if (SVG_TAGS.has(virtualNode.tag)) return document.createElementNS("http://www.w3.org/2000/svg", virtualNode.tag);
  return document.createElement(virtualNode.tag);
}

/** @param {ChildNode} node @param {VirtualElement | string} virtualNode */
function updateNode(node, virtualNode) {
  if (typeof virtualNode === "string") {
    if (node.nodeValue !== virtualNode) node.nodeValue = virtualNode;
    return node;
  }
  const [element, previousProps] = [/** @type {HTMLElement} */ (node), virtualElementByNode.get(node)?.props ?? {}];
  for (const name of Object.keys({ ...previousProps, ...virtualNode.props })) {
    const value = virtualNode.props[name];
    if (name === "key" || value === previousProps[name]) continue;
    if (name.startsWith("on")) Reflect.set(element, name, value ?? null);
    // The content security policy forbids the attribute, but not the property.
    else if (name === "style") element.style.cssText = String(value ?? "");
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, String(value));
    // After user input, these attributes no longer control the element's state.
    if (name === "selected") Reflect.set(element, name, Boolean(value));
    if (name === "value" && element instanceof HTMLInputElement && element !== document.activeElement)
      element.value = String(value ?? "");
  }
  virtualElementByNode.set(node, virtualNode);
  render(element, virtualNode.children);
  return node;
}

/**
 * "redraw" renders the current data again; "refresh" fetches it first. Deferred, because `render` is not reentrant and
 * runs event handlers: removing the focused element fires `blur`.
 * @param {"redraw" | "refresh"} eventType
 */
export function requestUpdate(eventType) {
  queueMicrotask(() => dispatchEvent(new Event(eventType)));
}

/** Updates the URL's query parameters without adding a history entry. @param {Record<string, string>} changes */
export function updateQuery(changes) {
  const [path, query] = (location.hash || "#/").split(/\?(.*)/);
  const entries = Object.entries({ ...Object.fromEntries(new URLSearchParams(query)), ...changes });
  const queryString = new URLSearchParams(entries.filter(([, value]) => value)).toString();
  history.replaceState(null, "", queryString ? `${path}?${queryString}` : path);
  requestUpdate("refresh");
}
