export const access = { key: "" };

// An error's `status` is 0 if the server did not answer.
export async function ask(path, body) {
  const headers = access.key ? { Authorization: `Bearer ${access.key}` } : {};
  let response, answer;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers });
    answer = await response.json();
  } catch {
    throw Object.assign(new Error("The server does not answer. Trying again…"), { status: 0 });
  }
  if (!response.ok) {
    const message = answer.error?.message ?? response.statusText;
    throw Object.assign(new Error(message), { status: response.status });
  }
  answer.ms = Number(/inference;dur=([\d.]+)/.exec(response.headers.get("Server-Timing"))?.[1]);
  return answer;
}

export function classify(model, file, thresholds) {
  const query = new URLSearchParams({ model: model.name, thresholds, top_k: 3, trial: true });
  // As plain bytes: the type that the browser guesses from a name may be JSON's.
  return ask(`classify?${query}`, file.slice());
}

export function curlLine(model, thresholds) {
  const options = [
    thresholds && `thresholds=${thresholds}`,
    model.models.length > 1 && new URLSearchParams({ model: model.name }),
  ];
  const query = options.filter(Boolean).join("&");
  const address = `${new URL("classify", location)}${query && "?"}${query}`;
  const key = access.key ? ' -H "Authorization: Bearer $DFBNET_API_KEY"' : "";
  return `curl${key} --data-binary @image.jpg '${address}'`;
}
