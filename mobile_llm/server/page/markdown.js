// Markdown to DOM nodes, from markdown-it's tokens. Text only ever becomes text nodes, so a model cannot write markup,
// and no image is fetched.

import "./vendor/markdown-it.min.js";

const MAX_NESTING = 40;
// CommonMark would take these for markup and drop them: the stars of x**2 and 2*3*4, the underscores of __init__, and
// the indentation of code that has no fence.
const LITERAL = /(?<=[A-Za-z\d)\]α-ω])\*+(?=[A-Za-z\d(α-ω])|__[a-z][a-z\d_]{0,40}__|\n[ \t]+/y;

// The reference rule would hide a list of sources, such as "[1]: https://...".
const parser = markdownit({ html: false, linkify: true, maxNesting: MAX_NESTING }).disable("reference");
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // main.py is no address
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.inline.ruler.before("newline", "literal", (state, silent) => {
  LITERAL.lastIndex = state.pos;
  const [text] = LITERAL.exec(state.src) ?? [];
  if (!text || state.pos + text.length > state.posMax) return false;
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
});

export function element(tag, properties, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function markdown(text) {
  const tokens = parser.parse(text, {});
  // The parser skips whatever is nested too deeply.
  if (tokens.some((token) => token.level >= MAX_NESTING - 1)) return [element("p", {}, [text])];
  return [...build(tokens, element("div"), text.split(/\r\n?|\n/)).children];
}

function build(tokens, root, lines) {
  const open = [root]; // where the content of each open token goes
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.length > MAX_NESTING ? parent : opened(token, parent));
    else if (token.type === "inline") build(token.children, parent, lines);
    else parent.append(leaf(token));
    if (token.type === "tr_open") open.at(-1).source = lines[token.map[0]];
    if (token.type === "tr_close") addSurplusCells(parent);
  }
  return root;
}

function opened(token, parent) {
  const node = token.tag === "a" ? link(token, "href") : element(token.tag);
  if (token.tag === "ol") node.start = token.attrGet("start") ?? 1;
  parent.append(token.tag === "table" ? element("div", { className: "table" }, [node]) : node);
  if (token.tag !== "th" && token.tag !== "td") return node;
  node.style.cssText = token.attrGet("style") ?? "";
  return node.appendChild(element("div"));
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return element("pre", {}, [element("code", {}, [token.content.replace(/\n$/, "")])]);
    case "code_inline":
      return element("code", {}, [token.content]);
    case "image":
      return link(token, "src", [token.content || token.attrGet("src")]);
    case "hr":
      return element("hr");
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return token.content;
  }
}

function link(token, attribute, children) {
  const [href, title] = [token.attrGet(attribute), token.attrGet("title") ?? ""];
  return element("a", { href, title, target: "_blank", rel: "noreferrer" }, children);
}

// The parser drops the cells of a row that is wider than its table's head.
function addSurplusCells(row) {
  const cells = row.source.replace(/^[\s>]*\|?/, "").split(/(?<!\\)\|/);
  for (const text of cells.slice(row.cells.length)) {
    if (text.trim()) row.append(element("td", {}, [element("div", {}, [text.trim()])]));
  }
}
