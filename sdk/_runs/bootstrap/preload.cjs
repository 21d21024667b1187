// Node loads this before the program, in a child of a run. Under `killcord run` it sends model calls to the proxy even
// if the program reads no base URL variable. It reports to the sidecar any that still go around the proxy.
"use strict";

function guard() {
  const childProcess = require("child_process");
  const channels = require("diagnostics_channel");
  const http = require("http");
  const http2 = require("http2");
  const https = require("https");
  const { urlToHttpOptions } = require("url");

  const run = JSON.parse(process.env.KILLCORD_RUN);
  const proxy = JSON.parse(process.env.KILLCORD_PROXY || "null");
  const token = process.env.KILLCORD_TOKEN || run.token;
  const providers = new RegExp(`^(?:${Object.keys(require("../../_gate/providers/hosts.json")).join("|")})$`);
  const modelPaths = /(\/chat\/completions|\/v1\/(responses|completions|embeddings)|[gG]enerateContent|\/converse(-stream)?)$/;
  const freePaths = /(count_?[tT]okens|\/files|\/cancel|\/traces\/ingest|\/token)$/;
  const plainRequest = { "http:": http.request, "https:": https.request };

  /** The proxy's address for a POST to one of its upstreams. */
  function rerouted(method, url) {
    if (!proxy || method !== "POST" || url.href.startsWith(proxy.address)) return null;
    // An origin may serve the application's own routes too, so below a bare one only /v1 and the like is the API.
    const isUnder = (base) =>
      url.href.startsWith(`${base}/`) && (base !== url.origin || /^\/v\d/.test(url.pathname));
    const name = Object.keys(proxy.upstreams).find((each) => proxy.upstreams[each] === url.origin);
    return name && proxy.bases.some(isUnder) ? new URL(`${proxy.base}/${name}${url.pathname}${url.search}`) : null;
  }

  function goesAround(method, url, headers) {
    if (proxy && url.href.startsWith(proxy.address)) return false;
    const names = String(headers).toLowerCase();
    if (names.includes("killcord-run")) return false;
    if (providers.test(url.hostname)) return names.includes("websocket") || (method === "POST" && !freePaths.test(url.pathname));
    const isAnthropic = url.pathname.endsWith("/messages") && names.includes("anthropic-version");
    return method === "POST" && (isAnthropic || modelPaths.test(url.pathname));
  }

  /** Resolves to the kill's message, if the run is killed. */
  function report(where) {
    const url = new URL(`${run.url}/v1/bypasses`);
    const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
    return new Promise((resolve) => {
      const request = plainRequest[url.protocol](url, { method: "POST", headers, timeout: 5000 }, async (response) => {
        const decision = await require("stream/consumers").json(response).catch(() => ({}));
        if (decision.warning) process.stderr.write(`${decision.warning}\n`);
        resolve(decision.kill?.message);
      });
      request.on("timeout", () => request.destroy()).on("error", () => resolve());
      request.end(JSON.stringify({ run_id: run.run_id, agents: run.agents, where, call: true }));
    });
  }

  function wrap(owner, name, wrapper) {
    const original = owner[name];
    if (!original) return;
    // A Proxy keeps what libraries look for on these functions, such as their promisified forms.
    owner[name] = new Proxy(original, { apply: (_, self, args) => wrapper(original.bind(self), ...args) });
  }

  wrap(globalThis, "fetch", (fetch, input, init) => {
    const isRequest = typeof input?.url === "string";
    if (!URL.canParse(isRequest ? input.url : input)) return fetch(input, init);
    const url = new URL(isRequest ? input.url : input);
    const method = (init?.method ?? input.method ?? "GET").toUpperCase();
    // A dispatcher has the program's own proxy or certificates, which the proxy would lack.
    const target = !init?.dispatcher && rerouted(method, url);
    if (target) return fetch(isRequest ? new Request(target, input) : target, init);
    if (method !== "POST" || !goesAround(method, url, [...new Headers(init?.headers ?? input.headers)])) {
      return fetch(input, init);
    }
    const send = (kill) => (kill ? Promise.reject(new Error(`killcord: ${kill}`)) : fetch(input, init));
    return report(url.hostname).then(send);
  });

  /** Through a forward proxy, the path is the whole address. */
  const addressOf = (origin, path) => (/^https?:/.test(path) ? path : `${origin}${path}`);

  function hasOwnConnection({ agent, createConnection, socketPath, headers, ...options }) {
    const tls = { ...agent?.options, ...options };
    const isTunnel = agent && (agent.proxy || agent.connect);
    const isCustom = tls.ca || tls.cert || tls.pfx || tls.lookup || tls.rejectUnauthorized === false;
    return isTunnel || isCustom || createConnection || socketPath || Array.isArray(headers);
  }

  for (const [protocol, client] of Object.entries({ "http:": http, "https:": https })) {
    wrap(client, "request", (request, ...args) => {
      const callback = args.find((each) => typeof each === "function");
      const isUrl = (each) => typeof each === "string" || each instanceof URL;
      const parts = args.filter((each) => each && each !== callback);
      const options = Object.assign({}, ...parts.map((each) => (isUrl(each) ? urlToHttpOptions(new URL(each)) : each)));
      const port = options.port ? `:${options.port}` : "";
      const address = addressOf(`${protocol}//${options.hostname || options.host}${port}`, options.path);
      if (!URL.canParse(address) || hasOwnConnection(options)) return request(...args);
      const [method, url] = [(options.method || "GET").toUpperCase(), new URL(address)];
      const headers = Object.entries(options.headers || {});
      const isHost = ([name]) => name.toLowerCase() === "host";
      const isBoundToHost = String(headers).includes("AWS4-") || (headers.find(isHost)?.[1] ?? url.host) !== url.host;
      const target = !isBoundToHost && rerouted(method, url);
      if (!target) return request(...args);
      const { auth, signal, timeout } = options;
      const kept = Object.fromEntries(headers.filter((each) => !isHost(each)));
      return plainRequest["http:"](target, { method, headers: kept, auth, signal, timeout }, callback);
    });
  }

  // Every request passes one of these, whichever copy of undici or which library makes it.
  const noticed = new Set();
  function notice(method, address, headers) {
    const url = URL.canParse(address) && new URL(address);
    if (url && !noticed.has(url.hostname) && goesAround(method, url, headers)) {
      noticed.add(url.hostname);
      report(url.hostname);
    }
  }
  channels.subscribe("undici:request:create", ({ request }) => {
    notice(request.method, addressOf(request.origin, request.path), [request.headers, request.upgrade]);
  });
  channels.subscribe("http.client.request.start", ({ request }) => {
    const origin = `${request.protocol}//${request.getHeader("host")}`;
    notice(request.method, addressOf(origin, request.path), Object.entries(request.getHeaders()));
  });

  wrap(http2, "connect", (connect, authority, ...rest) => {
    const host = URL.canParse(authority) && new URL(authority).hostname;
    if (providers.test(host)) report(host);
    return connect(authority, ...rest);
  });

  // A variable that the user never set would shadow the program's own default or .env, and changes how some clients log
  // in. So only this program's children see it.
  const hidden = {};
  for (const name of Object.keys(proxy?.added ?? {})) {
    if (process.env[name]?.startsWith(proxy.address)) {
      hidden[name] = process.env[name];
      delete process.env[name];
    }
  }
  const preload = `--require ${JSON.stringify(__filename)}`;
  const { KILLCORD_RUN, KILLCORD_PROXY } = process.env;

  /** One that was made from nothing gets the run, but no base URL that its maker did not put in. */
  function forChild(env) {
    const given = {};
    for (const name in env) if (env[name] !== undefined) given[name] = env[name]; // Node reads inherited ones too.
    const options = String(given.NODE_OPTIONS ?? "");
    const NODE_OPTIONS = options.includes("preload.cjs") ? options : `${preload} ${options}`.trim();
    return { KILLCORD_RUN, ...(proxy && { KILLCORD_PROXY }), ...(given.KILLCORD_PROXY && hidden), ...given, NODE_OPTIONS };
  }
  wrap(childProcess.ChildProcess.prototype, "spawn", (spawn, options) => {
    const pairs = (options.envPairs ?? []).map((pair) => pair.split(/=(.*)/s, 2));
    const envPairs = Object.entries(forChild(Object.fromEntries(pairs))).map((pair) => pair.join("="));
    return spawn(options.envPairs ? { ...options, envPairs } : options);
  });
  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    wrap(childProcess, name, (start, command, ...rest) => {
      const options = rest.find((each) => each && !Array.isArray(each));
      const words = name === "execSync" ? [] : [rest.find(Array.isArray) ?? []];
      return start(command, ...words, { ...options, env: forChild(options?.env ?? process.env) });
    });
  }
  require("module").syncBuiltinESMExports();
}

// Before Node 18.17 a program has only the variables.
if (process.env.KILLCORD_RUN && typeof URL !== "undefined" && URL.canParse) guard();
