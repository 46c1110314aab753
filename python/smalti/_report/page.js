// Marks the lines of both panes that belong together, and scrolls the other pane to them.
document.addEventListener("click", (event) => {
  const clicked = event.target.closest("[data-line]");
  if (!clicked) return;
  for (const line of document.querySelectorAll("[data-line]")) {
    line.classList.toggle("chosen", line.dataset.line === clicked.dataset.line);
  }
  for (const pane of document.querySelectorAll(".code")) {
    const first = pane.querySelector(".chosen");
    if (first && !pane.contains(clicked)) pane.scrollTop = first.offsetTop - pane.clientHeight / 4;
  }
});
