// Numbers as people read them.

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export const number = (value) => threeDigits.format(Math.round(value * 100) / 100);

export const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (part) => `${+(part * 100).toFixed(1)}%`;

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  for (; value >= 999.5 && units.length > 1; value /= 1024) units.shift();
  return `${number(value)} ${units[0]}`;
}
