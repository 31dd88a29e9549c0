// Every element is built here, and a string among its children becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

function fill(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  // The page's policy forbids the style attribute, but not the style object.
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Leaves what has not changed alone, so that a selection, a tooltip or an animation outlives a refresh. */
export function show(parent, children) {
  const nodes = children.map((child) => (typeof child === "string" ? new Text(child) : child));
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
  const present = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!present[index]) parent.append(node);
    else if (!present[index].isEqualNode(node)) present[index].replaceWith(node);
  });
}
