// Reads a chart's values out under the pointer, or by the arrow keys.
"use strict";

const charts = document.getElementById("charts");
const readout = Object.assign(document.createElement("div"), { className: "readout", hidden: true, role: "status" });
const readoutText = readout.appendChild(document.createElement("span"));
document.querySelector("main").append(readout);
let shown = null;

function show(plot, wanted) {
  const lines = [...plot.querySelectorAll("[data-values]")].map(({ dataset }) => [dataset.label, dataset.values.split("|")]);
  const last = lines[0][1].length - 1;
  shown = Math.max(0, Math.min(last, Math.round(wanted(last))));
  const step = Number(charts.dataset.step);
  const at = localTime(new Date((Number(charts.dataset.start) + shown * step) * 1000), step < 60);
  readoutText.textContent = [at, ...lines.map(([label, values]) => `${values[shown]} ${label}`.trim())].join("\n");
  const box = plot.getBoundingClientRect();
  readout.style.left = `${scrollX + box.left + (box.width * shown) / last}px`;
  readout.style.top = `${scrollY + box.top}px`;
  readout.style.height = `${box.height}px`;
  readout.classList.toggle("left", shown > last / 2);
  readout.hidden = false;
}

function point(event) {
  const plot = event.target.closest(".plot");
  if (!plot) return void (readout.hidden = true);
  const box = plot.getBoundingClientRect();
  show(plot, (last) => ((event.clientX - box.left) / box.width) * last);
}

charts.addEventListener("pointermove", point);
charts.addEventListener("pointerdown", point);
charts.addEventListener("mouseleave", () => (readout.hidden = true));
charts.addEventListener("focusout", () => (readout.hidden = true));
charts.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  show(event.target, (last) => (readout.hidden ? last : shown + step));
});
