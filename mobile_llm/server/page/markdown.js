// Markdown to DOM nodes. Text only ever becomes text nodes, so a model cannot write markup, and no image is fetched.

const MAX_NESTING = 8;
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const UNDERLINE = /^ {0,3}={3,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans have a longest length, so that a flood of opening marks costs linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|<>])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]{0,99}\)){1,999})\)/,
    /(?<bare>https?:\/\/[^\s<>()]{0,999}[\w/])/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /(?<!\w)\*(?<em>[^\s*][^*\n]{0,999}?)(?<!\s)\*/,
    /(?<!\w)_(?<underscored>[^\s_][^_\n]{0,999}?)_(?!\w)/,
    /~~(?<del>\S.{0,999}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function element(tag, properties, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_NESTING) return [lines.join("\n")];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const first = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(first, at);
  };
  const atTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  const inParagraph = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const [, indent, fence] = match;
      const code = takeWhile((next) => !(next.trim().startsWith(fence) && /^[`~]+$/.test(next.trim())));
      at++;
      nodes.push(element("pre", {}, [element("code", {}, [outdent(code, indent.length).join("\n")])]));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${match[1].length}`, {}, inline(match[2].replace(/ #{1,6} ?$/, ""))));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      at++;
      const [marker, indent, number] = match;
      const rest = takeWhile((next) => !next.trim() || next.startsWith(`${indent}  `) || next.startsWith("\t"));
      const content = blocks([line.slice(marker.length), ...outdent(rest, marker.length)], depth + 1);
      const tag = number ? "ol" : "ul";
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag));
      nodes.at(-1).append(element("li", number ? { value: Number(number) } : {}, content));
    } else if (atTable()) {
      const sides = cells(lines[at + 1]).map((rule) => (!rule.endsWith(":") ? "" : rule[0] === ":" ? "center" : "right"));
      at += 2;
      const rows = takeWhile((next) => next.includes("|")).map((next) => row("td", next, sides));
      nodes.push(element("div", { className: "table" }, [element("table", {}, [row("th", line, sides), ...rows])]));
    } else if (UNDERLINE.test(lines[at + 1] ?? "")) {
      at += 2;
      nodes.push(element("h1", {}, inline(line)));
    } else {
      nodes.push(element("p", {}, inline(takeWhile((next) => inParagraph(next) && !atTable()).join("\n"))));
    }
  }
  return nodes;
}

function outdent(lines, width) {
  return lines.map((line) => line.slice(line[0] === "\t" && width ? 1 : Math.min(width, line.search(/[^ ]|$/))));
}

function cells(line) {
  return line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function row(tag, line, sides) {
  const views = cells(line).map((cell) => element(tag, {}, [element("div", {}, inline(cell))]));
  views.forEach((view, column) => (view.style.textAlign = sides[column] ?? ""));
  return element("tr", {}, views);
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, url, bare, strong, em, underscored, del }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (url || bare) return element("a", { href: url ?? bare, target: "_blank", rel: "noreferrer" }, [label ?? bare]);
  return element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em ?? underscored));
}
