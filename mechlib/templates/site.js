"use strict";

async function draw(plot) {
  const { data, layout = {}, frames } = JSON.parse(plot.nextElementSibling.textContent);
  plot.style.height = `${layout.height ?? layout.template?.layout?.height ?? 450}px`;
  const config = { responsive: true, displaylogo: false, showSendToCloud: false };
  await Plotly.newPlot(plot, { data, layout, frames, config });
  plot.classList.add("drawn");
}
document.querySelectorAll(".plot").forEach(draw);

document.getElementById("code")?.addEventListener("click", ({ target }) => {
  const open = target.classList.toggle("on");
  target.textContent = open ? "Hide all code" : "Show all code";
  for (const fold of document.querySelectorAll("details.code")) fold.open = open;
});

const links = [...document.querySelectorAll(".contents a")];
function markSection() {
  const top = (link) => document.getElementById(decodeURIComponent(link.hash.slice(1))).getBoundingClientRect().top;
  const current = links.findLast((link) => top(link) < innerHeight / 3);
  for (const link of links) link.classList.toggle("current", link === current);
}
addEventListener("scroll", markSection, { passive: true });
