"use strict";
(() => {
  const figures = JSON.parse(document.getElementById("figures").textContent);
  const options = { displayModeBar: false, showSendToCloud: false, responsive: true };

  // The figures name CSS variables, which plotly cannot read.
  function themed(figure) {
    const theme = getComputedStyle(document.documentElement);
    return JSON.parse(JSON.stringify(figure), (key, value) => {
      const variable = typeof value === "string" && /^var\((--[\w-]+)\)$/.exec(value);
      return variable ? theme.getPropertyValue(variable[1]).trim() : value;
    });
  }

  function drawPlot(plot) {
    const { data, layout } = themed(figures[plot.dataset.figure]);
    return Plotly.newPlot(plot, data, layout, options);
  }

  async function draw(root) {
    document.body.dataset.drawn = "false";
    for (const plot of root.querySelectorAll(".plot")) {
      if (plot.closest("details:not([open])")) continue;
      await new Promise((resume) => setTimeout(resume)); // let the page paint and scroll meanwhile
      await drawPlot(plot);
    }
    document.body.dataset.drawn = "true";
  }

  // The browser prints as soon as this returns, and has not laid the page out for paper yet. So a class
  // gives the plots their printed size and colours, and they are drawn without a pause.
  function preparePrint() {
    document.documentElement.classList.add("paper");
    const folded = [...document.querySelectorAll("details:not([open])")];
    for (const details of folded) details.open = true;
    document.querySelectorAll(".plot").forEach(drawPlot);
    const restore = () => {
      document.documentElement.classList.remove("paper");
      for (const details of folded) details.open = false;
      draw(document);
    };
    addEventListener("afterprint", restore, { once: true });
  }

  async function copy(button) {
    const source = document.getElementById(button.dataset.copy);
    const label = (button.dataset.label ??= button.textContent);
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard API.
      source.closest("details").open = true;
      getSelection().selectAllChildren(source);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected below";
    }
    setTimeout(() => (button.textContent = label), 2000);
  }

  // Missing figures sort last in both directions.
  function sort(header) {
    const table = header.closest("table");
    const rising = header.getAttribute("aria-sort") !== "ascending";
    for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", rising ? "ascending" : "descending");
    const rows = [...table.tBodies[0].rows].sort((first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[header.cellIndex].dataset.value);
      if (a === "" || b === "") return (a === "") - (b === "");
      return (Number.isNaN(a - b) ? a.localeCompare(b) : a - b) * (rising ? 1 : -1);
    });
    table.tBodies[0].append(...rows);
  }

  function on(selector, event, handle) {
    for (const element of document.querySelectorAll(selector)) {
      element.addEventListener(event, () => handle(element));
    }
  }

  on("[data-copy]", "click", copy);
  on(".sortable th button", "click", (button) => sort(button.parentElement));
  on("details.more", "toggle", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw(document));
  addEventListener("beforeprint", preparePrint);
  draw(document);
})();
