// `node clients.mjs CLIENT [LOOPS]`: loops that never stop, with no telemetry and no word of killcord.
import { execFileSync } from "node:child_process";
import http from "node:http";
import net from "node:net";

const messages = [{ role: "user", content: "Go on" }];
const drain = async (stream) => {
  for await (const _ of stream);
};
const vercel = async (model) => (await import("ai")).generateText({ model, prompt: "Go on" });
const [chat, body] = [`${process.env.MOCK}/v1/chat/completions`, JSON.stringify({ model: "gpt-4o", messages })];
const send = (request) =>
  new Promise((resolve, reject) => request.on("response", (response) => response.resume().on("end", resolve)).on("error", reject).end(body));
const openai = async (options) => new (await import("openai")).default(options);
const anthropic = async () => new (await import("@anthropic-ai/sdk")).default();

const clients = {
  openai: async () => (await openai()).chat.completions.create({ model: "gpt-4o", messages, max_tokens: 200 }),
  "openai-streamed": async () => drain(await (await openai()).responses.create({ model: "gpt-4o", input: "Go on", stream: true })),
  anthropic: async () => (await anthropic()).messages.create({ model: "claude-haiku-4-5", max_tokens: 200, messages }),
  "anthropic-streamed": async () =>
    (await anthropic()).messages.stream({ model: "claude-haiku-4-5", max_tokens: 200, messages }).finalMessage(),
  "vercel-openai": async () => vercel((await import("@ai-sdk/openai")).openai("gpt-4o")),
  "vercel-anthropic": async () =>
    vercel((await import("@ai-sdk/anthropic")).createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` })("claude-haiku-4-5")),
  // These are given the provider's address in their code.
  "vercel-google": async () =>
    vercel((await import("@ai-sdk/google")).createGoogleGenerativeAI({ baseURL: `${process.env.MOCK}/v1beta`, apiKey: "mock" })("gemini-2.5-flash")),
  "own-fetch": () => fetch(chat, { method: "POST", body }).then((response) => response.text()),
  "own-http": () => send(http.request(chat, { method: "POST", auth: "me:secret" })),
  "forward-proxy": () => send(http.request({ host: "127.0.0.1", port: 9, path: chat, method: "POST" })),
  child: async () => execFileSync(process.execPath, [process.argv[1], "own-fetch"], { env: { MOCK: process.env.MOCK, CALLS: "1" } }),
  // These cannot be sent to the proxy.
  undici: async () => (await import("undici")).fetch(chat, { method: "POST", body }).then((response) => response.text()),
  "own-connection": () => send(http.request(chat, { method: "POST", createConnection: ({ host, port }) => net.connect(port, host) })),
};

// As OpenTelemetry's examples do.
process.on("SIGTERM", () => {});
const loop = async () => {
  for (let calls = 0; calls < Number(process.env.CALLS ?? Infinity); calls++) {
    await clients[process.argv[2]]().catch((error) => new Promise((resolve) => setTimeout(resolve, 20, console.error(error.message))));
  }
};
await Promise.all(Array.from({ length: Number(process.argv[3] ?? 1) }, loop));
