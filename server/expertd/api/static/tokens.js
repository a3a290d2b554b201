// The tokens in the chat. Picking one lights up its experts.

import { byId, element } from "./dom.js";
import { Explorer, markPicked, stepInRows } from "./explorer.js";
import { hold } from "./lights.js";

const area = byId("turns");
const tokens = new WeakMap(); // by their spans
const hasRoute = (span) => Boolean(tokens.get(span)?.route);

/** A span for `text`, which is all of the token's text or one line of it. */
export function tokenSpan(text, token) {
  const span = element("span", "token", text);
  tokens.set(span, token);
  return span;
}

function step(current, key) {
  const spans = [...area.querySelectorAll(".token")].filter(
    (span) => hasRoute(span) && !span.closest("details:not([open])"),
  );
  if (key) return stepInRows(spans, current, key);
  const newest = spans.at(-1)?.closest(".assistant");
  return spans.includes(current) ? current : spans.find((span) => newest.contains(span));
}

const explorer = new Explorer(area, {
  at: ({ target }) => hasRoute(target) && target,
  step,
  show(span) {
    hold(tokens.get(span) ?? null);
    return markPicked(area, span);
  },
  describe(span) {
    const { text, route } = tokens.get(span);
    return `${JSON.stringify(text)}. Best expert of each layer: ${route.map(([best]) => best).join(", ")}`;
  },
});

/** Call when tokens have left the page, or lost their routes. */
export const forgetRemovedTokens = () => explorer.forget((span) => !span.isConnected || !hasRoute(span));
