// The form that starts jobs from an image, or from a user's own views.

import { ApiError, postForm } from "./api.js";
import { chooseImages, listImageInputs, setUpCutoutEditor } from "./cutout.js";
import {
  addMeshFields, clearErrors, connectFileInput, createElement, getCheckedValue, getElement, readFields,
  showError, showFieldError, showMessage,
} from "./dom.js";
import { formatCount, isFinished, selectJob, state, subscribeToJobs } from "./jobs.js";

const [form, formMessage] = ["new-job", "generate-message"].map(getElement);
let viewFiles = [];
let isSubmitting = false;
let submission = null; // the first job of the last submission, and the job that was selected before it

const isImageInput = () => getCheckedValue(getElement("input-kind")) === "image";

export function showInputPanel(kind) {
  form.elements["input-kind"].value = kind;
  getElement("image-panel").hidden = kind !== "image";
  getElement("views-panel").hidden = kind !== "views";
}

function chooseViews(files) {
  viewFiles = files;
  const names = files.length > 3 ? `${files[0].name} and ${files.length - 1} more` : files.map((file) => file.name);
  showMessage(getElement("views-message"), `${formatCount(files.length, "file")}: ${[names].flat().join(", ")}`);
}

function listSeeds(seedText = "0") {
  if (!/^-?\d+$/.test(seedText)) throw new ApiError(`The seed must be an integer, not '${seedText}'`, "seed");
  const length = Number(getElement("seed-count").value);
  return Array.from({ length }, (_, index) => String(BigInt(seedText) + BigInt(index)));
}

/** Return the fields of each job to start. */
async function listRequests() {
  const meshFields = readFields(getElement("new-mesh-fields"));
  if (!isImageInput()) {
    if (!viewFiles.length) throw new ApiError("Choose your views first.", "views");
    return [{ ...meshFields, ...readFields(getElement("views-panel")), views: viewFiles }];
  }
  const fields = { ...meshFields, ...readFields(getElement("sampling-fields")) };
  const seeds = listSeeds(fields.seed);
  return (await listImageInputs()).flatMap((input) => seeds.map((seed) => ({ ...fields, ...input, seed })));
}

async function submitJobs() {
  const [jobs, errors] = [[], []];
  const requests = await listRequests().catch((error) => (errors.push(error), []));
  for (const fields of requests) {
    // One unreadable image does not stop the others.
    await postForm("jobs", fields).then((job) => jobs.push(job), (error) => errors.push(error));
    if (errors.length && errors.at(-1).field !== "image") break;
  }
  showMessage(formMessage);
  if (jobs.length) {
    submission = { jobId: jobs[0].id, previousId: state.selectedJob?.id };
    state.offset = 0;
    await selectJob(jobs[0].id);
    getElement("result-title").scrollIntoView({ block: innerWidth < 800 ? "start" : "nearest" });
  }
  if (errors.length) {
    const text = [...new Set(errors.map((error) => error.message))].join("\n");
    showFieldError(form, new ApiError(text, errors.at(-1).field), formMessage);
  }
}

/** If the submitted job fails before it has any result, show why beside the control, and the earlier result again. */
function reportFailure({ selectedJob }) {
  if (selectedJob?.id !== submission?.jobId || !selectedJob || !isFinished(selectedJob)) return;
  const { previousId } = submission;
  submission = null;
  if (selectedJob.status !== "failed" || selectedJob.files.length) return;
  showFieldError(form, new ApiError(selectedJob.error, selectedJob.error_field), formMessage);
  if (previousId) selectJob(previousId);
}

function addExample(name) {
  const url = `/examples/${encodeURIComponent(name)}`;
  const image = createElement("img", { src: url, alt: `Example: ${name.replace(/\.png$/, "")}` });
  const button = createElement("button", { type: "button" }, image);
  button.addEventListener("click", async () => {
    try {
      chooseImages([new File([await (await fetch(url)).blob()], name)]);
    } catch (error) {
      showError(getElement("image-message"), error);
    }
  });
  getElement("examples").append(button);
}

function acceptDroppedFiles() {
  const handleFiles = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    (isImageInput() ? chooseImages : chooseViews)([...files]);
  };
  document.addEventListener("dragover", (event) => event.preventDefault());
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, () => form.classList.toggle("is-dragged-over", type === "dragover"));
  }
  document.addEventListener("drop", (event) => handleFiles(event, event.dataTransfer));
  document.addEventListener("paste", (event) => handleFiles(event, event.clipboardData));
}

export function setUpNewJobForm(info) {
  const { model, rig } = form.elements;
  model.append(...info.models.map((name) => new Option(name)));
  rig.append(...info.rigs.map((name) => new Option(name)));
  const showDefaults = () => {
    for (const [name, value] of Object.entries(info.default_model.defaults)) {
      form.elements[name].placeholder = model.selectedIndex === 0 ? value : "the model's";
    }
  };
  model.addEventListener("change", showDefaults);
  showDefaults();
  info.examples.forEach(addExample);
  addMeshFields(getElement("new-mesh-fields"));
  setUpCutoutEditor();
  acceptDroppedFiles();
  connectFileInput(getElement("choose-views"), getElement("views-file"), chooseViews);
  getElement("input-kind").addEventListener("change", (event) => showInputPanel(event.target.value));
  showInputPanel(getCheckedValue(getElement("input-kind")));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSubmitting) return;
    isSubmitting = true;
    clearErrors(form);
    showMessage(formMessage, "Submitting.", "busy");
    await submitJobs().finally(() => (isSubmitting = false));
  });
  subscribeToJobs(reportFailure);
}
