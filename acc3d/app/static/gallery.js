// The tiles of all jobs, and of the selected job's seeds and versions.

import { getFileUrl, getJobPath } from "./api.js";
import { createElement, getElement, setText, updateList } from "./dom.js";
import { PAGE_SIZE, describeSeed, formatCount, refreshJobs, selectJob, state, subscribeToJobs } from "./jobs.js";

const getThumbnailUrl = (job) => `/api/${getJobPath(job.id)}/thumbnail`;

function describeVersion(job) {
  if (job.replaced_views.length) return "retouched";
  if (job.mesh) return formatCount(job.mesh.faces, "triangle");
  return job.files.length ? "views only" : (job.model ?? "");
}

function createTile(job, handleSelection) {
  const spans = ["tile-images", "tile-title", "tile-detail"].map((className) => createElement("span", { className }));
  const button = createElement("button", { type: "button", className: "tile" }, ...spans);
  button.addEventListener("click", () => handleSelection(job.id));
  return createElement("li", {}, button);
}

function updateTile(item, job, imageUrls, title, detail) {
  const button = item.firstChild;
  const [images, titleElement, detailElement] = button.children;
  button.ariaCurrent = String(job.id === state.selectedJob?.id);
  button.title = `${job.name}, ${new Date(job.created_at).toLocaleString()}`;
  setText(titleElement, title);
  setText(detailElement, detail);
  if (images.dataset.urls !== imageUrls.join()) {
    images.dataset.urls = imageUrls.join();
    const imageElements = imageUrls.map((src) => createElement("img", { loading: "lazy", alt: "", src }));
    images.replaceChildren(...imageElements, createElement("span"));
  }
  Object.assign(images.lastChild, { className: `badge ${job.status}`, hidden: job.status === "succeeded" });
  setText(images.lastChild, job.status);
}

async function openJob(jobId) {
  await selectJob(jobId);
  getElement("result").focus({ preventScroll: true });
  getElement("result-title").scrollIntoView({ block: "nearest" });
}

function renderGallery({ page }) {
  updateList(getElement("gallery"), page.jobs, (job) => createTile(job, openJob), (item, job) => {
    const detail = job.source ? describeVersion(job) : describeSeed(job);
    updateTile(item, job, [getThumbnailUrl(job)], job.name, detail);
  });
  const [endIndex, isPaged] = [page.offset + page.jobs.length, page.total > PAGE_SIZE];
  setText(getElement("gallery-range"), isPaged ? `${page.offset + 1}–${endIndex} of ${page.total}` : "");
  getElement("gallery-empty").hidden = page.total > 0;
  getElement("pager").hidden = !isPaged;
  getElement("newer").disabled = page.offset === 0;
  getElement("older").disabled = endIndex >= page.total;
}

function renderVersions({ versions }) {
  getElement("versions-section").hidden = versions.length < 2;
  updateList(getElement("versions"), versions, (job) => createTile(job, selectJob), (item, job) => {
    const imageUrls = job.files.length ? job.side_views.map((name) => getFileUrl(job, name)) : [getThumbnailUrl(job)];
    updateTile(item, job, imageUrls, describeSeed(job), describeVersion(job));
  });
}

export function setUpGallery() {
  for (const [id, direction] of [["newer", -1], ["older", 1]]) {
    getElement(id).addEventListener("click", () => {
      state.offset = Math.max(0, state.offset + direction * PAGE_SIZE);
      refreshJobs();
    });
  }
  subscribeToJobs(() => {
    if (!state.page) return;
    renderGallery(state);
    renderVersions(state);
  });
}
