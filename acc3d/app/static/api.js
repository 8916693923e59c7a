// Calls to the HTTP API.

export class ApiError extends Error {
  constructor(message, field = null, statusCode = null) {
    super(message.replace(/^(the|a|an|this|there|choose|cannot) /, (word) => word[0].toUpperCase() + word.slice(1)));
    Object.assign(this, { field, statusCode });
  }
}

/** Parse a seed as its digits, because a JavaScript number would round it beyond 2^53. */
function reviveSeed(key, value, context) {
  return key === "seed" && value !== null ? (context?.source ?? String(value)) : value;
}

/** Return the parsed response, or throw `ApiError`. `body` is a `FormData`, or an object to send as JSON. */
export async function callApi(method, path, body) {
  const isJson = body && !(body instanceof FormData);
  const options = isJson ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  let response, text;
  try {
    response = await fetch(`/api/${path}`, { method, ...options });
    text = await response.text();
  } catch {
    throw new ApiError("The server does not answer. Check that acc3d app is running.");
  }
  const hasJson = response.headers.get("Content-Type")?.includes("json");
  const result = hasJson ? JSON.parse(text, reviveSeed) : { detail: text || response.statusText };
  if (!response.ok) throw new ApiError(result.detail, result.field, response.status);
  return result;
}

/** Send `fields` as a multipart form. An array becomes a repeated field. */
export function postForm(path, fields) {
  const form = new FormData();
  for (const [name, values] of Object.entries(fields)) for (const value of [values].flat()) form.append(name, value);
  return callApi("POST", path, form);
}

export const getJobPath = (jobId) => `jobs/${encodeURIComponent(jobId)}`;
export const getFileUrl = (job, name) => `/api/${getJobPath(job.id)}/files/${encodeURIComponent(name)}`;
