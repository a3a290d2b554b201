// Values that are kept for this tab. A browser may block site data, or run out of room for it.

export function recall(name) {
  try {
    return sessionStorage.getItem(`expertd-${name}`);
  } catch {
    return null;
  }
}

/** Returns whether the value was kept. If not, an older one is forgotten too. */
export function keep(name, value) {
  try {
    sessionStorage.removeItem(`expertd-${name}`);
    sessionStorage.setItem(`expertd-${name}`, value);
    return true;
  } catch {
    return false;
  }
}
