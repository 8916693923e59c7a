// DOM helpers. All text is set as text, and never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Set the text only if it differs, so that a screen reader does not repeat it and a selection survives. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** `kind` is "", "busy", "warning" or "error". An empty `text` hides the message. */
export function showMessage(element, text = "", kind = "") {
  element.className = `message ${kind}`;
  setText(element, text);
}

export function showError(element, error) {
  showMessage(element, error.message, "error");
  element.scrollIntoView({ block: "nearest" });
}

/** Show `error` beside the control of `form` that caused it, or else in `fallbackElement`. */
export function showFieldError(form, error, fallbackElement) {
  const field = CSS.escape(error.field ?? "none");
  const control = form.querySelector(`.field [name="${field}"]`);
  if (!control) return showError(form.querySelector(`[data-field~="${field}"]`) ?? fallbackElement, error);
  const message = createElement("p", { id: `${form.id}-error`, role: "alert" });
  control.closest(".field").after(message);
  control.closest("details")?.setAttribute("open", "");
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-describedby", message.id);
  showError(message, error);
}

export function clearErrors(form) {
  getElement(`${form.id}-error`)?.remove();
  for (const control of form.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
  for (const message of form.querySelectorAll(".message.error")) showMessage(message);
}

/** Return the values of the named controls in `container`, without those that are empty or unchecked. */
export function readFields(container) {
  const entries = [...container.querySelectorAll("[name]")].map((control) => [
    control.name,
    control.type === "checkbox" ? control.checked : control.value.trim(),
  ]);
  return Object.fromEntries(entries.filter(([, value]) => value));
}

export function writeFields(container, values) {
  for (const control of container.querySelectorAll("[name]")) {
    if (control.type === "checkbox") control.checked = Boolean(values[control.name]);
    else control.value = [values[control.name] ?? ""].flat().join(" ");
  }
}

export const getCheckedValue = (container) => container.querySelector(":checked")?.value;

export function addMeshFields(container) {
  container.append(getElement("mesh-fields").content.cloneNode(true));
}

/** Make `button` open the file dialog of `input`, and call `handleFiles` with the chosen files. */
export function connectFileInput(button, input, handleFiles) {
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = ""; // so that the same file, once edited, can be chosen again
    if (files.length) handleFiles(files);
  });
}

/** Make the children of `list` match `items`. Elements are reused by id, so that focus survives a refresh. */
export function updateList(list, items, createItem, updateItem) {
  const elements = new Map([...list.children].map((element) => [element.dataset.id, element]));
  const ids = new Set(items.map((item) => item.id));
  for (const [id, element] of elements) if (!ids.has(id)) element.remove();
  items.forEach((item, index) => {
    const element = elements.get(item.id) ?? createItem(item);
    element.dataset.id = item.id;
    if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
    updateItem(element, item);
  });
}

export function startDownload(url) {
  createElement("a", { href: url, download: "" }).click();
}
