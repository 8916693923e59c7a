// The selected job: its actions, its downloads, its mesh options and its views.

import { ApiError, callApi, getFileUrl, getJobPath, postForm } from "./api.js";
import { reuseImage } from "./cutout.js";
import {
  addMeshFields, clearErrors, connectFileInput, createElement, getCheckedValue, getElement, readFields, setText,
  showError, showFieldError, showMessage, startDownload, writeFields,
} from "./dom.js";
import { describeSeed, isFinished, refreshJobs, selectJob, state, subscribeToJobs } from "./jobs.js";
import { showInputPanel } from "./new_job.js";
import { renderStage, setUpStage } from "./stage.js";

const FORMAT_LABELS = { obj: "OBJ, zipped", zip: "All files, zipped", gif: "Turntable GIF" };
const [remeshForm, viewList] = ["remesh", "views"].map(getElement);
const messages = Object.fromEntries(
  ["action", "download", "remesh", "view"].map((name) => [name, getElement(`${name}-message`)]),
);
let renderedKey = null; // of the job whose options and views are shown

const findImageJob = ({ selectedJob, versions }) =>
  [selectedJob, ...versions.toReversed()].find((job) => job.kind === "image" && job.seed === selectedJob.seed);
const describeView = (name) =>
  name.replace(/^color_|_masked\.png$/g, "").replace(/^normals_(.*)/, "$1 normals").replaceAll("_", " ");

function listFacts({ mesh }) {
  if (!mesh) return [];
  const formatNumber = (value, unit, maximumSignificantDigits = 3) =>
    typeof value === "number" && `${value.toLocaleString("en", { maximumSignificantDigits })}${unit}`;
  const lengths = mesh.size_mm && ["width", "height", "depth"].map((name) => formatNumber(mesh.size_mm[name], "", 4));
  return [
    ["Triangles", (mesh.lod_faces ?? [mesh.faces]).map((count) => count.toLocaleString("en")).join(" / ")],
    ["W × H × D", lengths && `${lengths.join(" × ")} mm`],
    ["Volume", lengths && formatNumber(mesh.volume_mm3 / 1000, " mL")],
    ["Thinnest wall", formatNumber(mesh.thinnest_wall_mm, " mm")],
    ["Overhang", lengths && formatNumber(100 * mesh.overhang_fraction, "% of the surface", 2)],
    ["Watertight", mesh.watertight ? "yes" : "no"],
    ["Fit to the views", formatNumber(mesh.disagreement?.silhouette_iou, " IoU")],
  ].filter(([, value]) => value);
}

function renderViews(job) {
  const tiles = (job?.files.length ? job.views : []).map((name, index) => {
    const input = createElement("input", { type: "radio", name: "view", value: name, checked: index === 0 });
    const image = createElement("img", { loading: "lazy", alt: "", src: getFileUrl(job, name) });
    return createElement("label", {}, image, describeView(name), input);
  });
  viewList.replaceChildren(...tiles);
  viewList.style.setProperty("--column-count", job?.views.filter((name) => name.startsWith("color_")).length || 6);
  getElement("views-section").hidden = remeshForm.hidden = !tiles.length;
}

function renderResult({ selectedJob: job, page }) {
  const hasFiles = Boolean(job?.files.length);
  const seconds = hasFiles && job.started_at && (Date.parse(job.finished_at) - Date.parse(job.started_at)) / 1000;
  const retouched = job?.replaced_views.length && `retouched: ${job.replaced_views.map(describeView).join(", ")}`;
  const statusText = seconds ? `${seconds.toFixed(1)} s` : job?.status;
  const summary = job ? [describeSeed(job), job.model, retouched, statusText] : [];
  setText(getElement("result-title"), job?.name ?? "Result");
  setText(getElement("result-summary"), summary.filter(Boolean).join(" · "));
  Object.assign(getElement("result").dataset, { jobId: job?.id ?? "", status: job?.status ?? "" });
  getElement("cancel").hidden = !job || isFinished(job);
  getElement("delete").hidden = !job || !isFinished(job);
  getElement("retry").hidden = !job || !isFinished(job) || hasFiles;
  getElement("reuse").hidden = !job || !isFinished(job) || !findImageJob(state);
  showMessage(getElement("job-error"), (job?.status === "failed" && job.error) || "", "error");
  showMessage(getElement("job-warnings"), job?.warnings.join("\n") ?? "", "warning");
  renderStage(job, page?.running);

  const key = `${job?.id} ${hasFiles}`;
  if (key === renderedKey) return;
  renderedKey = key;
  clearErrors(remeshForm);
  for (const message of Object.values(messages)) showMessage(message);
  writeFields(remeshForm, job?.mesh_options ?? {});
  renderViews(job);
  const facts = hasFiles ? listFacts(job) : [];
  getElement("facts").replaceChildren(
    ...facts.flatMap(([term, value]) => [createElement("dt", {}, term), createElement("dd", {}, value)]),
  );
}

/** Run `action` on the selected job, unless it is already running, and show its error in `message`. */
async function runAction(message, busyText, action, reportError = (error) => showError(message, error)) {
  if (message.classList.contains("busy")) return;
  showMessage(message, busyText, "busy");
  try {
    const resultText = await action(state.selectedJob);
    showMessage(message, resultText ?? "");
  } catch (error) {
    showMessage(message);
    reportError(error);
  }
}

async function downloadFormat(job) {
  const format = getElement("format").value;
  if (!job) throw new ApiError("There is nothing to download yet. Press Generate first.");
  if (!job.files.length) {
    throw new ApiError(isFinished(job) ? "This job has no files." : "This job has not finished yet.");
  }
  const archiveUrl = `/api/${getJobPath(job.id)}/archive`;
  if (format === "zip") return startDownload(archiveUrl);
  if (!job.mesh) throw new ApiError(`This job has no mesh. Choose “${FORMAT_LABELS.zip}” for its views.`);
  if (format === "gif") return startDownload(getFileUrl(job, "turntable.gif"));
  const names = (await callApi("PUT", `${getJobPath(job.id)}/formats/${format}`)).mesh_files[format];
  startDownload(names.length === 1 ? getFileUrl(job, names[0]) : `${archiveUrl}?format=${format}`);
}

async function meshAgain(job, fields) {
  const newJob = await postForm("jobs", { source: job.id, ...fields });
  state.offset = 0;
  await selectJob(newJob.id);
  getElement("result").focus({ preventScroll: true });
  getElement("result-title").scrollIntoView({ block: "nearest" });
}

async function deleteJob(jobId) {
  const job = await callApi("GET", getJobPath(jobId));
  if (!isFinished(job)) throw new ApiError("This job was started again elsewhere, so it was not deleted.");
  const { kept_files: keptFiles } = await callApi("DELETE", getJobPath(jobId));
  await selectJob(state.versions.findLast((version) => version.id !== jobId)?.id);
  return keptFiles.length ? `Files that were edited or added stay in ${jobId}: ${keptFiles.join(", ")}` : "";
}

function connectJobActions() {
  for (const name of ["cancel", "retry"]) {
    getElement(name).addEventListener("click", () =>
      runAction(messages.action, "", async (job) => {
        await callApi("POST", `${getJobPath(job.id)}/${name}`);
        await refreshJobs();
        getElement("result").focus({ preventScroll: true });
      }),
    );
  }
  getElement("reuse").addEventListener("click", () => {
    showInputPanel("image");
    reuseImage(findImageJob(state).id);
    getElement("new-job-title").scrollIntoView({ block: "nearest" });
  });
  const dialog = getElement("delete-dialog");
  getElement("delete").addEventListener("click", () => {
    const job = state.selectedJob;
    setText(getElement("delete-question"), `Delete ${job.name}, ${describeSeed(job)}?`);
    dialog.returnValue = "";
    dialog.onclose = () => dialog.returnValue === "delete" && runAction(messages.action, "", () => deleteJob(job.id));
    dialog.showModal();
  });
}

export function setUpResult(info) {
  const formats = [...info.formats, "gif", "zip"];
  getElement("format").append(...formats.map((name) => new Option(FORMAT_LABELS[name] ?? name.toUpperCase(), name)));
  addMeshFields(getElement("remesh-fields"));
  setUpStage();
  connectJobActions();
  getElement("download-form").addEventListener("submit", (event) => {
    event.preventDefault();
    runAction(messages.download, "Writing the file.", downloadFormat);
  });
  remeshForm.addEventListener("submit", (event) => {
    event.preventDefault();
    clearErrors(remeshForm);
    const reportError = (error) => showFieldError(remeshForm, error, messages.remesh);
    runAction(messages.remesh, "Submitting.", (job) => meshAgain(job, readFields(remeshForm)), reportError);
  });
  getElement("download-view").addEventListener("click", () => {
    startDownload(getFileUrl(state.selectedJob, getCheckedValue(viewList)));
  });
  connectFileInput(getElement("replace-view"), getElement("replacement-file"), ([file]) => {
    const fields = { ...readFields(remeshForm), replace: getCheckedValue(viewList), views: file };
    clearErrors(remeshForm);
    const reportError = (error) => showFieldError(remeshForm, error, messages.view);
    runAction(messages.view, "Checking the view.", (job) => meshAgain(job, fields), reportError);
  });
  subscribeToJobs(renderResult);
}
