// Each drawing is one stop for Tab. The arrow keys move within it, and the selected part's details show below.
for (const figure of document.querySelectorAll("figure")) {
  const parts = [...figure.querySelectorAll(".part")];
  const panel = figure.querySelector(".details");
  const hint = panel.firstChild;
  const scroller = figure.querySelector(".scroll");
  scroller.scrollLeft = scroller.scrollWidth; // on a narrow screen, show the drawing rather than its labels
  const centre = (part) => {
    const box = part.querySelector("rect").getBBox();
    return [box.x + box.width / 2, box.y + box.height / 2];
  };
  const select = (chosen) => {
    for (const part of parts) part.setAttribute("aria-pressed", part === chosen);
    panel.classList.toggle("open", Boolean(chosen));
    if (!chosen) return panel.replaceChildren(hint);
    for (const part of parts) part.tabIndex = part === chosen ? 0 : -1;
    const lines = chosen.querySelector("title").textContent.split("\n");
    panel.replaceChildren(
      ...lines.map((line) => Object.assign(document.createElement("div"), { textContent: line })),
    );
  };
  const neighbour = (from, [dx, dy]) => {
    const [x, y] = centre(from);
    const cost = (part) => {
      const [px, py] = centre(part);
      const ahead = (px - x) * dx + (py - y) * dy;
      const aside = Math.abs((px - x) * dy + (py - y) * dx);
      return ahead > 1 ? (dx ? 1000 * ahead + aside : ahead + 1000 * aside) : Infinity;
    };
    return parts.reduce((best, part) => (cost(part) < cost(best) ? part : best), from);
  };
  const directions = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  parts.forEach((part, index) => {
    part.tabIndex = index ? -1 : 0;
    part.addEventListener("focus", () => select(part));
    part.addEventListener("click", () => select(part));
    part.addEventListener("keydown", (event) => {
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      if (event.key in directions) neighbour(part, directions[event.key]).focus();
      else if (event.key === "Home" || event.key === "End") parts.at(event.key === "Home" ? 0 : -1).focus();
      else if (event.key === "Enter" || event.key === " ") select(part);
      else if (event.key === "Escape") select(null);
      else return;
      event.preventDefault();
    });
  });
}
