const read = script => JSON.parse(script.textContent);

for (const place of document.querySelectorAll(".chart")) {
  const {data, layout} = read(place.nextElementSibling);
  Plotly.newPlot(place, data, layout, {displayModeBar: false, responsive: true});
}

const steps = document.querySelector("#steps");
if (steps) {
  const series = read(steps.querySelector("#series")), trials = document.querySelector("#trials");
  const show = button => {
    const y = series[button.value], layout = button.closest("tr").querySelector(".layout");
    const isShort = y.every(times => times.length < 12);  // Plotly would number half steps
    steps.querySelector("output").value = `trial ${button.value}: ${layout.textContent}`;
    trials.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", true);
    const traces = {y, visible: y.map(times => times.length > 0)};
    Plotly.update(steps.querySelector(".chart"), traces, {"xaxis.dtick": isShort ? 1 : null});
  };
  show(trials.querySelector(".best .steps") ?? trials.querySelector(".steps"));
  trials.addEventListener("click", event => {
    const button = event.target.closest(".steps");
    if (!button) return;
    show(button);
    steps.scrollIntoView({block: "nearest"});
  });
}

const words = new Intl.Collator("en", {numeric: true});
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const text = row => row.cells[heading.cellIndex].textContent.replace(/,(?=\d)/g, "");
    const rows = [...body.rows].map(row => ({row, text: text(row)}));
    const isEmpty = each => ["", "-"].includes(each.text);
    const order = (a, b) => a.text - b.text || words.compare(a.text, b.text);
    rows.sort((a, b) => isEmpty(a) - isEmpty(b) || sign * order(a, b));
    body.replaceChildren();  // at once, as moving each row out of a long table is slow
    body.append(...rows.map(each => each.row));
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
  });
}
