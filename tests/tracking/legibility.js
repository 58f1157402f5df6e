// Every fault that a reader would see on the page, as a list of sentences.
() => {
  const faults = [], page = document.documentElement;
  for (const section of document.querySelectorAll("details")) section.open = true;
  if (page.scrollWidth > page.clientWidth) faults.push("scrolls sideways");
  const overlap = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1 &&
    Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  const within = (a, b) => a.left > b.left - 1 && a.right < b.right + 1 && a.top > b.top - 1 && a.bottom < b.bottom + 1;

  for (const chart of document.querySelectorAll("svg[role=img]")) {
    const labels = [...chart.querySelectorAll("text")].map((x) => ({
      text: x.textContent, box: x.getBoundingClientRect(), axis: [x.getAttribute("text-anchor"), x.hasAttribute("transform")].join(),
    }));
    labels.forEach((one, place) => {
      if (!within(one.box, chart.getBoundingClientRect())) faults.push(`clipped: ${one.text}`);
      if (one.box.width && Math.max(one.box.width, one.box.height) < 8) faults.push(`tiny: ${one.text}`);
      for (const other of labels.slice(0, place)) {
        if (overlap(one.box, other.box)) faults.push(`overlap: ${one.text}, ${other.text}`);
        if (one.text === other.text && one.axis === other.axis) faults.push(`identical: ${one.text}`);
      }
    });
  }
  for (const table of document.querySelectorAll("table")) {
    const names = [...table.querySelectorAll("td:first-child")].map((x) => x.textContent);
    if (new Set(names).size < names.length && !table.closest("#checks")) faults.push(`identical rows: ${names}`);
  }
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode()) {
    const node = texts.currentNode, holder = node.parentElement;
    if (holder.closest("svg, script, code")) continue;
    const room = (holder.closest("td, th, figure") ?? page).getBoundingClientRect();
    for (const word of node.data.matchAll(/[\p{L}\d.,%]+/gu)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const pieces = [...range.getClientRects()].filter((x) => x.width);
      if (new Set(pieces.map((x) => Math.round(x.top))).size > 1) faults.push(`broken: ${word[0]}`);
      if (pieces.some((x) => x.left < room.left - 1 || x.right > room.right + 1)) faults.push(`outside: ${word[0]}`);
    }
  }
  return [...new Set(faults)];
}
