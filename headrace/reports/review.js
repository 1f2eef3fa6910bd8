// The review page. A decision is a list of cells, one for each column; empty ones leave the image out.
"use strict";
const byId = id => document.getElementById(id);
const { key, cards, earlier, pictures, columns, classes, kind, file, formulaStarts } =
  JSON.parse(byId("values").dataset.json);
const DIGITS = "1234567890", MOST_BUTTONS = 40, NO_CLASS = "[]", LEFT_OUT = columns.map(() => "");
const isMultiLabel = kind === "flags", isNumeric = kind === "numbers";

let state = { at: 0, decisions: cards.map(card => (card.isDecided ? card.cells : null)), undone: [] };

function withStorage(action) {
  try {
    action(localStorage);
  } catch {
    byId("forgetful").hidden = false;
  }
}

function restore() {
  withStorage(storage => (state = JSON.parse(storage.getItem(key)) ?? state));
  draw();
}

function go(at) {
  state.at = Math.max(0, Math.min(at, cards.length - 1));
  withStorage(storage => storage.setItem(key, JSON.stringify(state)));
  draw();
}

// Decisions

function decide(cells, movesOn = true) {
  state.undone = [...state.undone.slice(-999), [state.at, state.decisions[state.at]]];
  state.decisions[state.at] = cells;
  const next = state.decisions.indexOf(null, state.at);
  go(movesOn && next >= 0 ? next : state.at);
}

function undo() {
  const [at, cells] = state.undone.pop();
  state.decisions[at] = cells;
  go(at);
}

function namesIn(cells) {
  if (isNumeric || !cells?.[0]) return [];
  return isMultiLabel ? cells[0].split("|").filter(name => name !== NO_CLASS) : cells;
}

function knownClasses() {
  return [...new Set([...classes, ...state.decisions.flatMap(namesIn)])];
}

function ticked() {
  return namesIn(state.decisions[state.at] ?? (isMultiLabel ? cards[state.at].cells : null));
}

// Once some classes are ticked, it is those that Enter accepts.
function offered() {
  const decision = state.decisions[state.at];
  return isMultiLabel && decision?.[0] ? decision : cards[state.at].proposal;
}

function choose(name) {
  if (!isMultiLabel) return decide([name]);
  const names = ticked().includes(name) ? ticked().filter(each => each !== name) : [...ticked(), name];
  decide([names.join("|") || NO_CLASS], false);
}

function submit(event) {
  event.preventDefault();
  const cells = inputs.map(input => input.value.trim()), known = knownClasses();
  if (!cells.every(Boolean)) return;
  const alike = known.find(name => name.toLowerCase() === cells[0].toLowerCase()) ?? cells[0];
  document.activeElement.blur();
  if (isNumeric) decide(cells);
  else choose(known.includes(cells[0]) ? cells[0] : alike);
}

// The file

// As headrace/spreadsheets.py does it, an apostrophe keeps a cell from running as a formula.
function quoted(cell) {
  const text = cell.replace(/^'+/, ""), isNumber = /^-[\d.]+(e[-+]?\d+)?$/.test(cell);
  const isRisky = formulaStarts.includes(text.trimStart()[0]) || /^[\t\r\n]/.test(text);
  const safe = (isRisky && !isNumber ? "'" : "") + cell;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

function decidedRows() {
  const own = cards.map((card, at) => ({ ...card, cells: state.decisions[at] }));
  return [...earlier, ...own.filter(row => row.cells)];
}

function save() {
  const rows = decidedRows(), hasSplits = rows.some(row => row.split);
  const lines = [{ image: "image", cells: columns, split: "split" }, ...rows].map(
    row => [row.image, ...row.cells, ...(hasSplits ? [row.split] : [])].map(quoted).join(",") + "\n");
  const mark = lines.some(line => /[^\0-\x7f]/.test(line)) ? "\ufeff" : ""; // or Excel misreads it
  const href = URL.createObjectURL(new Blob([mark, ...lines], { type: "text/csv" }));
  make("a", { href, download: file }).click();
}

// Drawing

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function inWords(cells) {
  if (!cells.some(Boolean)) return "left out";
  return isNumeric ? cells.join(", ") : namesIn(cells).join(" + ") || "no class";
}

function classButton(name, place) {
  const digit = place < DIGITS.length ? [make("kbd", {}, DIGITS[place])] : [];
  return make("button", { onclick: () => choose(name), ariaPressed: ticked().includes(name) }, ...digit, name);
}

function advice() {
  const isDone = cards.every((card, at) => state.decisions[at] || !card.isDoubtful);
  if (state.decisions.every(Boolean)) return "Every image is decided. Save the file.";
  if (cards[state.at].isDoubtful) return "";
  return `From here on, most labels are right, and the images only hard.${isDone ? " You can save the file and stop." : ""}`;
}

function draw() {
  const card = cards[state.at], decision = state.decisions[state.at], known = knownClasses();
  const label = card.cells.length ? `Labelled ${inWords(card.cells)}` : "No label yet";
  const say = (id, text) => Object.assign(byId(id), { textContent: text, hidden: !text });
  say("progress", `Image ${state.at + 1} of ${cards.length} · ${state.decisions.filter(Boolean).length} decided`);
  say("name", card.image);
  say("decision", decision ? `Decided: ${inWords(decision)}` : label);
  say("note", card.note);
  say("advice", advice());
  byId("picture").src = pictures[state.at];
  for (const [id, verb, cells] of [["accept", "Accept", offered()], ["keep", "Keep", card.cells]]) {
    byId(id).hidden = !cells.length;
    byId(id).lastChild.textContent = `${verb} ${inWords(cells)}`;
  }
  byId("classes").replaceChildren(...(known.length > MOST_BUTTONS ? [] : known.map(classButton)));
  byId("known").replaceChildren(...known.map(value => make("option", { value })));
  inputs.forEach(input => (input.value = ""));
  byId("undo").disabled = !state.undone.length;
  byId("save").disabled = !decidedRows().length;
  tiles.forEach((tile, at) => {
    tile.className = state.decisions[at] ? "decided" : "";
    tile.ariaCurrent = at === state.at;
    tile.lastChild.textContent = state.decisions[at] ? inWords(state.decisions[at]) : `#${at + 1}`;
  });
}

const inputs = columns.map(column => {
  const placeholder = isNumeric ? `Another ${column}` : "Another class, or a new one";
  const kinds = isNumeric ? { type: "number", step: "any" } : { autocapitalize: "none" };
  const input = make("input", { placeholder, ariaLabel: placeholder, required: true, ...kinds });
  input.setAttribute("list", "known");
  return input;
});
const tiles = pictures.map((src, at) => {
  const onclick = () => (go(at), scrollTo(0, 0));
  return make("button", { onclick }, make("img", { src, alt: `Image ${at + 1}` }), make("span", {}));
});
const shortcuts = {
  enter: byId("accept"), a: byId("accept"), k: byId("keep"), x: byId("drop"), s: byId("save"),
  arrowleft: byId("back"), arrowright: byId("next"), u: byId("undo"),
};

function press(event) {
  const name = event.key.toLowerCase(), isTyping = inputs.includes(event.target);
  if (isTyping && name === "escape") event.target.blur();
  const isFocused = name === "enter" && event.target.matches("button");
  if (isTyping || isFocused || event.ctrlKey || event.metaKey || event.altKey) return;
  const button = shortcuts[name] ?? byId("classes").children[DIGITS.indexOf(name)];
  if (name === "n") inputs[0].focus();
  else if (!button || button.hidden) return;
  else if (!event.repeat || name.startsWith("arrow")) button.click();
  event.preventDefault();
}

byId("typed").lastChild.before(...inputs);
byId("all").append(...tiles);
tiles[cards.findIndex(card => !card.isDoubtful)]?.before(make("h3", {}, "Probably right, and only hard"));
byId("save").lastChild.textContent = `Save ${file}`;
byId("accept").onclick = () => decide(offered());
byId("keep").onclick = () => decide(cards[state.at].cells);
byId("drop").onclick = () => decide(LEFT_OUT);
byId("back").onclick = () => go(state.at - 1);
byId("next").onclick = () => go(state.at + 1);
byId("undo").onclick = undo;
byId("save").onclick = save;
byId("typed").onsubmit = submit;
addEventListener("keydown", press);
// Otherwise Enter would press again the button that was last clicked.
addEventListener("click", event => event.detail && event.target.closest("button")?.blur());
addEventListener("storage", restore); // the same page, in another tab
restore();
