"use strict";

// Text only ever enters the page as text nodes, so nothing from the server can become markup.

const byId = (id) => document.getElementById(id);

function fill(element, { tint, style, onclick, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (tint) element.style.setProperty("--tint", tint);
  Object.assign(element.style, style);
  if (onclick) element.onclick = onclick;
  element.append(...children);
  return element;
}

const html = (tag, options, ...children) => fill(document.createElement(tag), options, children);
const svg = (tag, options, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), options, children);

// An element that stays in place keeps its focus, its animation and a click that has begun.
function arrange(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

// Elements by key. Those that a frame didn't ask for are forgotten.
class Kept {
  #last = new Map();
  #next = new Map();

  get(key, make) {
    const element = this.#next.get(key) ?? this.#last.get(key) ?? make();
    this.#next.set(key, element);
    return element;
  }

  peek = (key) => this.#last.get(key);

  endFrame() {
    [this.#last, this.#next] = [this.#next, new Map()];
  }
}

function tintOf(id) {
  const hash = [...id].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 100003, 7);
  return `oklch(0.53 0.14 ${(hash * 137.5) % 360})`;
}

const shortId = (id) => id.replace(/^\w+-(\w{4})\w*/, "$1");
const percent = (share) => `${Math.round(share * 100)}%`;
const count = (number) => Math.round(number).toLocaleString("en");
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
