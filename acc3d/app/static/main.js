import { callApi, getJobPath } from "./api.js";
import { createElement, getElement, setText } from "./dom.js";
import { setUpGallery } from "./gallery.js";
import { describeProgress, refreshJobs, state, subscribeToJobs } from "./jobs.js";
import { setUpNewJobForm } from "./new_job.js";
import { setUpResult } from "./result.js";

const RETRY_INTERVAL_MS = 2000;

function renderActivity({ page, connectionError }) {
  const job = connectionError ? null : page.running;
  const waitingText = page?.queued_count ? ` · ${page.queued_count} waiting` : "";
  const jobText = job ? `${describeProgress(job)}${waitingText} · ${job.name}` : `Ready${waitingText}`;
  const isUnauthorized = connectionError?.statusCode === 401;
  const errorText = isUnauthorized ? "The token has changed. Reload the page." : "No connection. Retrying…";
  setText(getElement("activity"), connectionError ? errorText : jobText);
  getElement("activity").classList.toggle("error", Boolean(connectionError));
  getElement("stop").hidden = !job;
  Object.assign(getElement("activity-progress"), { hidden: !job, value: job?.progress.fraction ?? 0 });
}

function renderModel({ version, models: [name], default_model: model }) {
  setText(getElement("footer-text"), `acc3d ${version} · ${model.description}`);
  const note = `${name} is a preview model: its views are ${model.image_size} px, and its meshes are rough.`;
  const parts = `${note} ${model.full_size_note ?? ""}`.split("`"); // a command is between backticks
  const nodes = parts.map((text, index) => (index % 2 ? createElement("code", {}, text) : text));
  getElement("preview-note").append(...nodes);
  getElement("preview-note").hidden = !model.is_preview;
}

async function fetchInfo() {
  while (true) {
    try {
      return await callApi("GET", "info");
    } catch (connectionError) {
      renderActivity({ connectionError });
      await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
    }
  }
}

const info = await fetchInfo();
renderModel(info);
setUpResult(info);
setUpGallery();
setUpNewJobForm(info);
subscribeToJobs(renderActivity);
getElement("stop").addEventListener("click", () => {
  callApi("POST", `${getJobPath(state.page.running.id)}/cancel`).then(refreshJobs, refreshJobs);
});
addEventListener("hashchange", refreshJobs);
document.addEventListener("visibilitychange", refreshJobs);
await refreshJobs();
