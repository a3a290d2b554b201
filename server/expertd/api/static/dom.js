// Making elements. A string always becomes a text node, and is never parsed.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function styled(target, style) {
  Object.assign(target.style, style);
  return target;
}

export const swatch = (background) => styled(element("i", "swatch"), { background });

/** Leaves equal text alone, so that a selection survives and a screen reader stays quiet. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}
