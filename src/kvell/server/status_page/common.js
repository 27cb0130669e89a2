"use strict";
// Text reaches the document only as text nodes; the page's policy makes any assignment of HTML throw.
// Addresses are relative, so that the page works below a reverse proxy's prefix.

const NONE = "\u2013";
const TIERS = {device: "working memory", host: "reserve memory", disk: "files on disk", peer: "other servers"};

const $ = id => document.getElementById(id);
const sum = values => values.reduce((total, value) => total + value, 0);
const count = value => value.toLocaleString("en-US");
const percent = (part, whole) => whole ? `${Math.round(100 * part / whole)}%` : NONE;
const short = value => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(value >= 10 ? 3 : 2)));

function duration(seconds) {
  if (seconds < 0.995) return `${short(seconds * 1000)} ms`;
  if (seconds < 120) return `${short(seconds)} s`;
  return seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${short(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function bar(kind, part, whole) {
  const filled = element("div");
  filled.style.width = `${whole ? Math.min(100, 100 * part / whole) : 0}%`;
  return element("div", `bar ${kind}`, filled);
}

const faint = text => element("span", "faint", text);

// It leaves alone what has not changed, which keeps a selection and a screen reader's place.
function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// What the tab keeps through a reload. Where storage is blocked or full, the page works without it.

function recall(name) {
  try { return JSON.parse(sessionStorage.getItem(`kvell ${location.pathname} ${name}`)); } catch { return null; }
}

function remember(name, value) {
  const item = `kvell ${location.pathname} ${name}`;
  try {
    sessionStorage.removeItem(item);  // first, so that a value which does not fit leaves no older one behind
    if (value) sessionStorage.setItem(item, JSON.stringify(value));
  } catch { /* then it lasts until a reload */ }
}
