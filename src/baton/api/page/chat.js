// The chat box.

import { byId, element } from "./dom.js";
import { call } from "./server.js";

let messages = [], running = null;

function show(className, text = "") {
  return byId("turns").appendChild(element("p", { className }, text));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(5)));
  }
}

async function ask(content) {
  const history = messages, asked = { role: "user", content };
  show("user", content);
  const reasoning = show("reasoning"), answer = show("assistant");
  try {
    const body = { messages: [...history, asked], stream: true };
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      if (event.error) throw new Error(event.error.message);
      reasoning.append(event.choices[0].delta.reasoning_content ?? "");
      answer.append(event.choices[0].delta.content ?? "");
      byId("turns").scrollTop = byId("turns").scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") show("error", error.message);
  }
  if (answer.textContent) history.push(asked, { role: "assistant", content: answer.textContent });
}

export function startChat() {
  byId("chat").onsubmit = async (event) => {
    event.preventDefault();
    const content = byId("message").value.trim();
    if (running || !content) return;
    [running, byId("message").value, byId("send").textContent] = [new AbortController(), "", "Stop"];
    await ask(content);
    [running, byId("send").textContent] = [null, "Send"];
  };
  // Enter also clicks this button, but should not stop a reply while the next message is typed.
  byId("send").onclick = () => document.activeElement === byId("message") || running?.abort();
  byId("forget").onclick = () => {
    running?.abort();
    messages = [];
    byId("turns").replaceChildren();
  };
}
