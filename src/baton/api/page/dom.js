// Elements are only ever built here, where strings become text and never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Each part is its class, its share of the width and its tooltip.
export function bar(parts) {
  const pieces = parts.map(([className, share, title]) => {
    const piece = element("span", { className, title });
    piece.style.width = `${100 * share}%`;
    return piece;
  });
  return element("div", { className: "bar" }, ...pieces);
}

export const count = (value) => Math.round(value).toLocaleString("en");
export const duration = (seconds) => (seconds < 0.999 ? `${(1000 * seconds).toPrecision(3)} ms` : `${seconds.toFixed(2)} s`);
