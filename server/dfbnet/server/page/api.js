export const access = { key: "" };

// A header is bytes, and the server has its key in UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
const failure = (message, status) => Object.assign(new Error(message), { status });

// Timeouts, since a connection may be dead for good. An image may upload slowly.
const [READ_MS, CLASSIFY_MS] = [20_000, 120_000];

// An error's `status` is 0 if nothing answered.
export async function ask(path, body) {
  const headers = access.key ? { Authorization: `Bearer ${asBytes(access.key)}` } : {};
  let response, answer;
  try {
    const signal = AbortSignal.timeout(body ? CLASSIFY_MS : READ_MS);
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal });
    answer = await response.json();
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw failure("The server does not answer.", 0);
  }
  if (!response.ok || !answer) {
    const status = `${response.status} ${response.statusText}`.trim();
    const message = answer?.error?.message ?? `A proxy answered ${status} in the server's place.`;
    throw failure(message, response.status);
  }
  answer.ms = Number(/inference;dur=([\d.]+)/.exec(response.headers.get("Server-Timing"))?.[1]);
  return answer;
}

export function classify(model, image, thresholds) {
  const query = new URLSearchParams({ model: model.name, thresholds, top_k: 3, trial: true });
  return ask(`classify?${query}`, image);
}

export function curlLine(model, thresholds) {
  const options = [
    thresholds && `thresholds=${thresholds}`,
    model.models.length > 1 && new URLSearchParams({ model: model.name }),
  ];
  const query = options.filter(Boolean).join("&");
  const address = `${new URL("classify", document.baseURI)}${query && "?"}${query}`;
  const key = access.key ? ' -H "Authorization: Bearer $DFBNET_API_KEY"' : "";
  return `curl${key} --data-binary @image.jpg '${address}'`;
}
