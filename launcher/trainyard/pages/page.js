// Unpacks the charting library, and draws each figure into the element before it.
(async () => {
  const packed = Uint8Array.from(atob(document.getElementById("library").textContent), (c) => c.charCodeAt(0));
  const script = document.createElement("script");
  script.textContent = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(script);
  const style = getComputedStyle(document.body);
  for (const source of document.querySelectorAll("script.figure")) {
    const { data, layout } = JSON.parse(source.textContent);
    layout.font = { color: style.color, family: style.fontFamily, size: 13 };
    await Plotly.newPlot(source.previousElementSibling, data, layout, { responsive: true, displayModeBar: false });
  }
})();
