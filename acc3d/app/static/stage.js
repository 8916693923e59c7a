// The area that shows the selected job's progress, and then its mesh.

import { getFileUrl } from "./api.js";
import { createElement, getCheckedValue, getElement, setText, updateList } from "./dom.js";
import { parseGlb } from "./glb.js";
import { STAGE_LABELS, describeProgress, formatCount } from "./jobs.js";
import { MeshViewer } from "./viewer.js";

const STAGE_NAMES = { load: "Load", cutout: "Cut out", sample: "Sample", decode: "Decode", mesh: "Mesh" };
const [canvas, turntable, levelSelect] = ["viewer", "turntable", "detail-level"].map(getElement);
let viewer; // null if the browser has no WebGL 2
let meshUrl = null;

function showLayer(layer) {
  for (const element of [canvas, turntable, getElement("placeholder")]) element.hidden = element !== layer;
  getElement("viewer-controls").hidden = layer !== canvas;
}

function describeEmptyStage(job, runningJob) {
  if (!job) return "Choose an image or an example, and press Generate. The mesh appears here.";
  if (job.status === "running") {
    const seconds = Math.max(0, Math.floor((Date.now() - Date.parse(job.started_at)) / 1000));
    return `${describeProgress(job)} · ${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  }
  if (job.status === "queued") return runningJob ? "Waiting for earlier jobs." : "Starting.";
  if (job.files.length) return "This job has views, but no mesh. Apply the mesh options to make one.";
  return job.status === "cancelled" ? "This job was cancelled." : "This job failed.";
}

function renderProgress(job) {
  const isRunning = job?.status === "running";
  Object.assign(getElement("job-progress"), { hidden: !isRunning, value: job?.progress.fraction ?? 0 });
  const stages = isRunning && job.kind === "image" ? Object.keys(STAGE_LABELS) : [];
  const items = stages.filter((id) => id !== "mesh" || job.mesh_options).map((id) => ({ id }));
  updateList(getElement("stages"), items, ({ id }) => createElement("li", {}, STAGE_NAMES[id]), (item, { id }) => {
    item.ariaCurrent = id === job.progress.stage ? "step" : null;
    item.classList.toggle("is-done", stages.indexOf(id) < stages.indexOf(job.progress.stage));
  });
}

async function loadMesh(job, url) {
  if (viewer === undefined) viewer = MeshViewer.create(canvas);
  if (!viewer) {
    turntable.src = getFileUrl(job, "turntable.gif");
    return showLayer(turntable);
  }
  const response = await fetch(url);
  if (!response.ok) throw new Error((await response.json()).detail);
  const model = await parseGlb(await response.arrayBuffer());
  if (url !== meshUrl) return; // another job was selected meanwhile
  const levelLabels = model.levels.map((level) => formatCount(level.indices.length / 3, "triangle"));
  levelSelect.replaceChildren(...levelLabels.map((label) => new Option(label)));
  levelSelect.hidden = model.levels.length < 2;
  showLayer(canvas);
  viewer.setShading(getCheckedValue(getElement("shading")));
  viewer.setModel(model);
  canvas.dataset.jobId = job.id;
}

export function renderStage(job, runningJob) {
  const url = job?.files.includes("mesh.glb") ? getFileUrl(job, "mesh.glb") : null;
  if (url && url === meshUrl) return;
  meshUrl = url;
  showLayer(getElement("placeholder"));
  setText(getElement("placeholder-text"), url ? "Loading the mesh." : describeEmptyStage(job, runningJob));
  renderProgress(job);
  if (!url) return;
  loadMesh(job, url).catch((error) => {
    if (url === meshUrl) setText(getElement("placeholder-text"), `The mesh cannot be shown: ${error.message}`);
  });
}

export function setUpStage() {
  getElement("shading").addEventListener("change", (event) => viewer.setShading(event.target.value));
  levelSelect.addEventListener("change", () => viewer.setLevel(levelSelect.selectedIndex));
  getElement("zoom-in").addEventListener("click", () => viewer.zoomBy(1.25));
  getElement("zoom-out").addEventListener("click", () => viewer.zoomBy(0.8));
}
