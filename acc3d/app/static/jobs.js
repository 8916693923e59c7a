// The page's copy of the job store. The server owns all state, and the URL's fragment names the selected job.

import { callApi, getJobPath } from "./api.js";

export const PAGE_SIZE = 18;
const BUSY_POLL_INTERVAL_MS = 400;
const IDLE_POLL_INTERVAL_MS = 2000;
const MAX_VERSION_COUNT = 60;

export const STAGE_LABELS = {
  load: "Loading the model",
  cutout: "Removing the background",
  sample: "Sampling",
  decode: "Decoding",
  mesh: "Meshing",
};

export const state = { page: null, offset: 0, selectedJob: null, versions: [], connectionError: null };
const listeners = [];
let latestRequestIndex = 0;
let pollTimer;

export const isFinished = (job) => !["queued", "running"].includes(job.status);
export const subscribeToJobs = (listener) => listeners.push(listener);

export function selectJob(jobId) {
  history.replaceState(null, "", jobId ? `#${jobId}` : location.pathname);
  return refreshJobs();
}

export async function refreshJobs() {
  clearTimeout(pollTimer);
  const requestIndex = ++latestRequestIndex;
  const changes = await fetchState().catch((error) => ({ connectionError: error }));
  if (requestIndex !== latestRequestIndex) return; // a later request has superseded this one
  Object.assign(state, changes);
  if (state.selectedJob && !state.connectionError) history.replaceState(null, "", `#${state.selectedJob.id}`);
  const isBusy = !state.connectionError && !document.hidden && (state.page.running || state.page.queued_count);
  pollTimer = setTimeout(refreshJobs, isBusy ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
  for (const listener of listeners) listener(state);
}

async function fetchState() {
  const selectedId = location.hash.slice(1);
  const page = await callApi("GET", `jobs?offset=${state.offset}&limit=${PAGE_SIZE}`);
  if (state.offset && !page.jobs.length) {
    state.offset = 0;
    return fetchState();
  }
  const findSelected = (jobs) => jobs.find((job) => job.id === selectedId);
  const selectedJob = findSelected(page.jobs) ?? (await fetchJob(selectedId)) ?? page.jobs[0] ?? null;
  const group = selectedJob && (await callApi("GET", `jobs?group=${selectedJob.group}&limit=${MAX_VERSION_COUNT}`));
  return { page, selectedJob, versions: group?.jobs.toReversed() ?? [], connectionError: null };
}

/** Return the job, or null if there is none with that id. */
export async function fetchJob(jobId) {
  try {
    return /^[\w-]+$/.test(jobId) ? await callApi("GET", getJobPath(jobId)) : null;
  } catch (error) {
    if (error.statusCode === 404) return null;
    throw error;
  }
}

export function describeProgress({ progress }) {
  const label = STAGE_LABELS[progress.stage] ?? "Running";
  return progress.stage === "sample" && progress.detail ? `${label}, ${progress.detail}` : label;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const describeSeed = (job) => (job.seed === null ? "your views" : `seed ${job.seed}`);
