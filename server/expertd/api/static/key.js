// The API key: kept for this tab, and asked for when the server refuses it.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";

const ITEM = "api-key";
const dialog = byId("key-dialog");
let key = recall(ITEM) ?? "";
let asking = null;

export const keyHeaders = () => (key ? { Authorization: `Bearer ${key}` } : {});

/** Resolves when there is a key to try. Callers that wait at the same time share one dialog. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    byId("key-wrong").hidden = !key;
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      key = byId("key").value.trim().replace(/[^ -\xff]/g, "?"); // fetch throws on what no header can hold
      keep(ITEM, key);
      byId("key").value = "";
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

dialog.addEventListener("close", () => asking && dialog.showModal());
