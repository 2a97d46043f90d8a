"use strict";
// Names reach the page only through textContent, so they stay text.

const work = JSON.parse(document.getElementById("work").textContent);
const STORAGE_KEY = `finetune-app ${document.body.dataset.key}`;
const NUMBER_KEYS = "1234567890";
const MAX_CLASSES_SHOWN = 200;
const STRIP_LENGTH = 8;
const MAX_UNDOS = 200;
const element = (id) => document.getElementById(id);
const typed = element("typed");

// `cells` has the confirmed values of each image by its number, and never holds a guess.
const state = { image: 0, field: 0, cells: {}, added: work.fields.map(() => []), undos: [] };
let draft = []; // of several labels, before Enter confirms them
let highlighted = 0; // among the choices that fit the typed text

// What is known

const item = () => work.items[state.image];
const field = () => work.fields[state.field];
const cellOf = (image, number) => state.cells[image]?.[number] ?? null;
const classes = () => [...field().classes, ...state.added[state.field]];
const isLabelled = (image) => work.fields.some((_, number) => cellOf(image, number) !== null);
// A slash lets a name begin with a number key.
const typedText = () => typed.value.replace(/^\//, "").trim();
const shown = (cell) => (Array.isArray(cell) ? cell.join(", ") || "no label" : cell);

// What Enter confirms while nothing is typed.
function proposal() {
  if (field().kind === "labels") return draft;
  return cellOf(state.image, state.field) ?? item().guesses[state.field] ?? null;
}

// The classes that fit the typed text, the best first, and then the text as a new class.
function choices() {
  const text = typedText();
  if (!text || field().kind === "number") return classes();
  const lower = text.toLowerCase();
  const rank = (name) => {
    if (name === text) return 0;
    if (name.toLowerCase() === lower) return 1;
    return name.toLowerCase().startsWith(lower) ? 2 : 3;
  };
  const fitting = classes().filter((name) => name.toLowerCase().includes(lower));
  fitting.sort((first, second) => rank(first) - rank(second));
  return fitting.length && rank(fitting[0]) < 2 ? fitting : [...fitting, text];
}

function counts() {
  const byClass = new Map();
  for (const image of Object.keys(state.cells)) {
    for (const name of [cellOf(image, state.field) ?? []].flat()) {
      byClass.set(name, (byClass.get(name) ?? 0) + 1);
    }
  }
  return byClass;
}

// What can be done

function go(image, number = 0) {
  state.image = Math.max(0, Math.min(image, work.items.length - 1));
  state.field = number;
  draft = [cellOf(state.image, number) ?? item().guesses[number] ?? []].flat();
  typed.value = "";
  highlighted = 0;
  element("large").hidden = true;
  element("problem").textContent = "";
  store();
  draw();
}

function setCell(cell) {
  state.undos.push([state.image, state.field, cellOf(state.image, state.field)]);
  state.undos.splice(0, state.undos.length - MAX_UNDOS);
  (state.cells[state.image] ??= [])[state.field] = cell;
}

function confirmCell(cell) {
  setCell(cell);
  if (state.field + 1 < work.fields.length) go(state.image, state.field + 1);
  else go(state.image + 1);
}

function choose(name) {
  if (!classes().includes(name)) state.added[state.field].push(name);
  if (field().kind !== "labels") return confirmCell(name);
  draft = draft.includes(name) ? draft.filter((other) => other !== name) : [...draft, name];
  typed.value = "";
  highlighted = 0;
  draw();
}

function enter() {
  const text = typedText();
  if (!text) {
    if (proposal() !== null) confirmCell(proposal());
  } else if (field().kind !== "number") {
    choose(choices()[highlighted]);
  } else if (/^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text)) {
    confirmCell(String(Number(text)));
  } else {
    element("problem").textContent = `${text} is not a number. Write it as in 1234.5`;
  }
}

function undo() {
  if (!state.undos.length) return;
  const [image, number, cell] = state.undos.pop();
  state.cells[image][number] = cell;
  go(image, number);
}

function clearCell() {
  setCell(null);
  go(state.image, state.field);
}

function enlarge() {
  const large = element("large");
  const thumbnail = element("picture").src;
  large.onerror = () => {
    large.onerror = null;
    large.src = thumbnail; // the file has moved, or no browser shows its format
  };
  large.src = item().url;
  large.hidden = !large.hidden;
}

// Keeping the work

function store() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    element("problem").textContent = "This browser cannot keep your work. Save before you leave.";
  }
}

function restore() {
  try {
    Object.assign(state, JSON.parse(localStorage.getItem(STORAGE_KEY)));
  } catch {
    // `store` says so
  }
}

// As `as_text` in core/files.py, so that no spreadsheet runs a name. Training takes the mark off.
function asText(text) {
  const isFormula = /^'*(\s*[=+\-@]|[\t\r])/.test(text) && !/^[+-]\d+(\.\d+)?$/.test(text);
  return isFormula ? `'${text}` : text;
}

function csvLine(cells) {
  return cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n";
}

function save() {
  const header = ["path", ...work.fields.map(({ name }) => asText(name)), ...work.last_columns];
  const lines = work.items.map(({ path, reason, guess }, image) => {
    const cells = work.fields.map((_, number) => cellOf(image, number) ?? "");
    const texts = cells.map((cell) => (Array.isArray(cell) ? JSON.stringify(cell) : asText(cell)));
    return csvLine([path, ...texts, reason, asText(guess)]);
  });
  // Without the mark, Excel garbles UTF-8. Python holds a byte that is no UTF-8 as a lone surrogate.
  const pieces = ["\ufeff", csvLine(header), ...lines].join("").split(/([\udc80-\udcff])/u);
  const parts = pieces.map((piece, at) => (at % 2 ? Uint8Array.of(piece.charCodeAt(0)) : piece));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  link.download = work.table;
  link.click();
}

// Drawing. Only the images in view are in the document, so thousands cost nothing.

function make(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

const source = (image) => `data:image/jpeg;base64,${work.items[image].thumbnail}`;

function draw() {
  const labelled = Object.keys(state.cells).filter(isLabelled).length;
  const total = work.items.length;
  element("progress").textContent = `Image ${state.image + 1} of ${total} · ${labelled} labelled`;
  element("picture").src = source(state.image);
  element("about").textContent = `${item().path} · ${item().reason}`;
  element("present").textContent = `Its label now: ${item().label}. Skip to keep that.`;
  element("present").hidden = !item().label;
  drawProposal();
  drawFields();
  drawClasses();
  drawStrip();
  typed.focus({ preventScroll: true });
}

function drawProposal() {
  const confirmed = cellOf(state.image, state.field);
  const cell = proposal();
  let verb = "Accept the guess";
  if (JSON.stringify(cell) === JSON.stringify(confirmed)) verb = "Labelled";
  else if (field().kind === "labels") verb = "Confirm";
  element("accept").hidden = cell === null;
  element("accept").replaceChildren(make("kbd", "Enter"), ` ${verb}: `, make("b", shown(cell)));
  const hint = "Type to find or add a class. Start with / for a digit";
  typed.placeholder = field().kind === "number" ? `Type ${field().name}` : hint;
}

function drawFields() {
  const buttons = work.fields.map(({ name }, number) =>
    make("button", `${name}: ${shown(cellOf(state.image, number)) ?? "?"}`, {
      className: number === state.field ? "current" : "",
      onclick: () => go(state.image, number),
    }),
  );
  element("fields").replaceChildren(...buttons);
  element("fields").hidden = buttons.length < 2;
}

function drawClasses() {
  const byClass = counts();
  const known = new Set(classes());
  const chosen = field().kind === "labels" ? draft : [cellOf(state.image, state.field)];
  const buttons = choices().slice(0, MAX_CLASSES_SHOWN).map((name, position) => {
    const button = make("button", "", { onclick: () => choose(name) });
    button.classList.toggle("chosen", chosen.includes(name));
    button.classList.toggle("first", Boolean(typedText()) && position === highlighted);
    button.append(
      make("kbd", typed.value ? "" : (NUMBER_KEYS[position] ?? "")),
      make("span", name),
      make("small", known.has(name) ? (byClass.get(name) ?? 0) : "new class"),
    );
    return button;
  });
  element("classes").replaceChildren(...buttons);
  element("accept").disabled = Boolean(typedText()); // Enter then takes what is typed
  element("classes").querySelector(".first")?.scrollIntoView({ block: "nearest" });
}

function drawStrip() {
  const last = Math.min(work.items.length, Math.max(state.image - 2, 0) + STRIP_LENGTH);
  const buttons = [];
  for (let image = Math.max(0, last - STRIP_LENGTH); image < last; image++) {
    const button = make("button", shown(cellOf(image, 0)) ?? "\u00a0", { onclick: () => go(image) });
    button.prepend(make("img", "", { src: source(image), alt: `Image ${image + 1}` }));
    button.classList.toggle("done", isLabelled(image));
    button.classList.toggle("current", image === state.image);
    buttons.push(button);
  }
  element("strip").replaceChildren(...buttons);
}

// Keys

const back = () => go(state.image - 1);
const skip = () => go(state.image + 1);

function highlight(step) {
  const count = Math.min(choices().length, MAX_CLASSES_SHOWN);
  highlighted = Math.max(0, Math.min(highlighted + step, count - 1));
  drawClasses();
}

function actionFor({ key, ctrlKey, metaKey, altKey }) {
  if (ctrlKey || metaKey) return altKey ? null : { s: save, z: undo }[key.toLowerCase()];
  if (key === "Enter") return enter;
  if (key === "Escape") return () => go(state.image, state.field);
  if (typed.value) return { ArrowDown: () => highlight(1), ArrowUp: () => highlight(-1) }[key];
  const numbered = NUMBER_KEYS.includes(key) ? classes()[NUMBER_KEYS.indexOf(key)] : undefined;
  if (numbered !== undefined) return () => choose(numbered);
  const turn = (step) => () => go(state.image, (state.field + step) % work.fields.length);
  return {
    ArrowLeft: back,
    ArrowRight: skip,
    ArrowDown: turn(1),
    ArrowUp: turn(work.fields.length - 1),
    Delete: clearCell,
    " ": enlarge,
  }[key];
}

document.addEventListener("keydown", (event) => {
  // Someone who has tabbed to a button, or is composing a character, means those keys for that.
  const isOnButton = event.target.tagName === "BUTTON" && ["Enter", " "].includes(event.key);
  const action = isOnButton || event.isComposing ? null : actionFor(event);
  if (!action) return;
  event.preventDefault();
  // A held key must not accept guesses that nobody has seen.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});
typed.addEventListener("input", () => {
  highlighted = 0;
  drawClasses();
});
// Another tab with this page has changed the labels, which this one would else overwrite.
window.addEventListener("storage", ({ key }) => {
  if (key !== STORAGE_KEY) return;
  const { image, field: number } = state;
  restore();
  Object.assign(state, { image, field: number });
  draw();
});
const accept = () => confirmCell(proposal());
const clicks = { save, accept, back, skip, undo, clear: clearCell, enlarge };
for (const [id, action] of Object.entries({ ...clicks, picture: enlarge, large: enlarge })) {
  element(id).addEventListener("click", () => {
    action();
    typed.focus({ preventScroll: true });
  });
}

restore();
go(state.image, state.field);
