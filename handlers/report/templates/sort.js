// A click on a column's heading sorts its table, and a second click reverses the order. Numbers start with the largest.
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const isNumeric = heading.classList.contains("figure");
    const descending = heading.ariaSort ? heading.ariaSort === "ascending" : isNumeric;
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = descending ? "descending" : "ascending";

    const body = heading.closest("table").tBodies[0];
    const cellOf = (row) => row.cells[heading.cellIndex];
    const numberOf = (row) => Number(cellOf(row).dataset.key || -Number.MAX_VALUE);
    const compare = isNumeric
      ? (a, b) => Math.sign(numberOf(a) - numberOf(b))
      : (a, b) => cellOf(a).textContent.localeCompare(cellOf(b).textContent, "en", { numeric: true });
    body.append(...[...body.rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
  });
}
