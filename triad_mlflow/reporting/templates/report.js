// MLflow's frame does not follow links to an anchor, and some browsers print no folded section.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  const section = document.getElementById(link.getAttribute("href").slice(1));
  section.open = true;
  section.scrollIntoView();
});
addEventListener("beforeprint", () => {
  for (const section of document.querySelectorAll("details")) section.open = true;
});
