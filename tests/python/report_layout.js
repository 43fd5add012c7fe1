// Returns a description of each layout problem of the current page. See report_page.py.
() => {
  const tolerancePx = 1;
  const minLabelHeightPx = 9;
  const problems = [];
  const containsHorizontally = (outer, inner) =>
    inner.left >= outer.left - tolerancePx && inner.right <= outer.right + tolerancePx;
  const contains = (outer, inner) =>
    containsHorizontally(outer, inner) &&
    inner.top >= outer.top - tolerancePx && inner.bottom <= outer.bottom + tolerancePx;
  const overlaps = (first, second) =>
    first.left < second.right && second.left < first.right &&
    first.top < second.bottom && second.top < first.bottom;

  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) problems.push("page overflow");

  const range = document.createRange();
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const parent = node.parentElement;
    if (!node.data.trim() || parent.closest("svg") || !parent.checkVisibility()) continue;
    range.selectNodeContents(node);
    const container = parent.closest("td, th, dt, dd, figure, pre, body");
    if (!containsHorizontally(container.getBoundingClientRect(), range.getBoundingClientRect()))
      problems.push(`text overflow: ${node.data}`);
    if (range.getClientRects().length < 2 || !parent.closest("td, th")) continue;
    // Only a long name may be broken across lines.
    for (const match of node.data.matchAll(/(?<![^\s(])([+-]?\d+\.\d+|[A-Za-z]{2,10})(?![^\s),])/g)) {
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      if (range.getClientRects().length > 1) problems.push(`broken word: ${match[0]}`);
    }
  }

  for (const svg of document.querySelectorAll("svg")) {
    const labels = [...svg.querySelectorAll("text")];
    const boxes = labels.map(label => label.getBoundingClientRect());
    boxes.forEach((box, index) => {
      const text = labels[index].textContent;
      if (!contains(svg.getBoundingClientRect(), box)) problems.push(`clipped label: ${text}`);
      if (box.height < minLabelHeightPx) problems.push(`small label: ${text}`);
      if (boxes.slice(0, index).some(other => overlaps(box, other)))
        problems.push(`overlapping label: ${text}`);
    });
  }
  return problems;
}
