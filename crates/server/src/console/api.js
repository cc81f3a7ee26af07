// Calls to this node's HTTP API.

const TOKEN_KEY = "lockstep-token";

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

// An int64 above 2^53 would lose digits as a Number, so it is kept as it was written.
function keepDigits(_key, value, context) {
  const inexact = Number.isInteger(value) && !Number.isSafeInteger(value);
  return inexact && context && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}

// A GET, or a POST if there is a body. A failure throws an Error that has the API's `code`.
export async function request(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers };
  const response = await fetch(path, options).catch(() => {
    throw new Error("This node does not answer.");
  });
  const reply = JSON.parse(await response.text(), keepDigits);
  if (!response.ok) throw Object.assign(new Error(reply.error.message), { code: reply.error.code });
  return reply;
}

export const tablePath = (name) => `/v1/tables/${encodeURIComponent(name)}`;
