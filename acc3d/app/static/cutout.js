// The chosen image, and the correction of its cutout by clicks.

import { ApiError, callApi, postForm } from "./api.js";
import { connectFileInput, getCheckedValue, getElement, showError, showMessage } from "./dom.js";

const STORAGE_KEY = "cutoutId";
const SAM_NOTE = "A photo takes a few seconds, and the first one downloads 375 MB.";
const METHOD_DESCRIPTIONS = {
  alpha: "used its alpha channel",
  plain: "removed a plain background",
  sam: "segmented by Segment Anything",
  mask: "used the mask",
};
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const [surface, statusMessage, imageMessage] = ["cutout", "cutout-message", "image-message"].map(getElement);
const crosshair = { x: 0.5, y: 0.5 };
let cutout = null;
let batchFiles = []; // several images, which are queued with their automatic cutouts
let unsegmentedFile = null; // the last image, if its cutout failed. A mask may still make it usable
let pendingChange = Promise.resolve(true);

const clamp = (value) => Math.min(1, Math.max(0, value));

function renderCutout() {
  getElement("editor").hidden = !cutout;
  getElement("undo-click").hidden = !cutout?.click_count;
  getElement("choose-mask").hidden = !cutout && !unsegmentedFile;
  if (!cutout) {
    sessionStorage.removeItem(STORAGE_KEY);
    const batchText = `${batchFiles.length} images, each with its automatic cutout`;
    return showMessage(statusMessage, batchFiles.length ? batchText : "");
  }
  sessionStorage.setItem(STORAGE_KEY, cutout.id);
  getElement("cutout-preview").src = `/api/cutouts/${cutout.id}/preview?revision=${cutout.revision}`;
  const warningText = cutout.warnings.length ? ` Check it: ${cutout.warnings.join("; ")}.` : "";
  const text = `${cutout.name}: ${METHOD_DESCRIPTIONS[cutout.method]}.${warningText}`;
  showMessage(statusMessage, text, warningText && "warning");
}

/** Replace the cutout by the result of `sendRequest`, after earlier changes. If that fails, the cutout stays. */
function changeCutout(busyText, sendRequest) {
  pendingChange = pendingChange.then(async () => {
    showMessage(imageMessage);
    showMessage(statusMessage, busyText, "busy");
    surface.ariaBusy = "true";
    try {
      cutout = await sendRequest();
      unsegmentedFile = null;
      if (cutout) batchFiles = [];
      return true;
    } catch (error) {
      showError(imageMessage, error);
      return false;
    } finally {
      surface.ariaBusy = "false";
      renderCutout();
    }
  });
}

export function chooseImages(files) {
  changeCutout(`Removing the background. ${SAM_NOTE}`, () => {
    if (files.length > 1) {
      batchFiles = files;
      return null;
    }
    [unsegmentedFile] = files;
    return postForm("cutouts", { image: unsegmentedFile });
  });
}

export function reuseImage(jobId) {
  changeCutout(`Removing the background. ${SAM_NOTE}`, () => postForm("cutouts", { job: jobId }));
}

/** Return the input fields of one job per image, or none if a change that was in progress has just failed. */
export async function listImageInputs() {
  const wasBusy = surface.ariaBusy === "true";
  if (!(await pendingChange) && wasBusy) return [];
  if (cutout) return [{ cutout: cutout.id }];
  if (!batchFiles.length) throw new ApiError("Choose an image or an example first.", "image");
  return batchFiles.map((image) => ({ image }));
}

function applyClick(point) {
  if (surface.ariaBusy === "true") return;
  const click = { ...point, action: getCheckedValue(getElement("click-action")) };
  changeCutout(`Correcting the cutout. ${SAM_NOTE}`, () => callApi("POST", `cutouts/${cutout.id}/clicks`, click));
}

function handleKey(event) {
  if (event.key in ARROW_DIRECTIONS) {
    const [[deltaX, deltaY], stepSize] = [ARROW_DIRECTIONS[event.key], event.shiftKey ? 0.1 : 0.02];
    Object.assign(crosshair, { x: clamp(crosshair.x + deltaX * stepSize), y: clamp(crosshair.y + deltaY * stepSize) });
    Object.assign(getElement("crosshair").style, { left: `${100 * crosshair.x}%`, top: `${100 * crosshair.y}%` });
  } else if (event.key === "Enter" || event.key === " ") applyClick(crosshair);
  else return;
  event.preventDefault();
}

export function setUpCutoutEditor() {
  connectFileInput(getElement("choose-image"), getElement("image-file"), chooseImages);
  connectFileInput(getElement("choose-mask"), getElement("mask-file"), ([mask]) => {
    const image = unsegmentedFile ? { image: unsegmentedFile } : { cutout: cutout.id };
    changeCutout("Applying the mask.", () => postForm("cutouts", { ...image, mask }));
  });
  surface.addEventListener("keydown", handleKey);
  surface.addEventListener("click", (event) => {
    const box = getElement("cutout-preview").getBoundingClientRect();
    applyClick({ x: clamp((event.clientX - box.x) / box.width), y: clamp((event.clientY - box.y) / box.height) });
  });
  getElement("undo-click").addEventListener("click", () => {
    if (cutout.click_count === 1) surface.focus(); // the button is about to be hidden
    changeCutout("Undoing the click.", () => callApi("DELETE", `cutouts/${cutout.id}/clicks/last`));
  });
  const storedId = sessionStorage.getItem(STORAGE_KEY);
  if (storedId) changeCutout("", () => callApi("GET", `cutouts/${storedId}`).catch(() => null));
}
