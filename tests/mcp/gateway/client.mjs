// Uses the gateway with the official TypeScript client, once in each era, and prints what it got.
import { createRequire } from "node:module";

const [home, key, ...urls] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport } = createRequire(`${home}/`)("@modelcontextprotocol/client");
let turn = 0;

for (const mode of ["auto", "legacy"]) {
  const seen = { asked: 0, progress: [] };
  const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode } };
  const client = new Client({ name: "test", version: "1" }, options);
  client.setRequestHandler("elicitation/create", async () => (seen.asked++, { action: "accept", content: {} }));
  await client.connect(
    new StreamableHTTPClientTransport(new URL(urls[0]), {
      requestInit: { headers: { Authorization: `Bearer ${key}` } },
      fetch: (_, init) => fetch(urls[turn++ % urls.length], init),
    }),
  );
  const say = async (name, more) => (await client.callTool({ name, arguments: { n: 3 } }, more)).content[0].text;
  seen.version = client.getNegotiatedProtocolVersion();
  seen.tools = (await client.listTools()).tools.length;
  await client.callTool({ name: "mail" });
  await client.getPrompt({ name: "start_afresh", arguments: { chat_is_new: "yes" } });
  seen.results = [await say("post"), await say("slow", { onprogress: (report) => seen.progress.push(report.progress) })];
  seen.results.push(await say("pay"));
  console.log(JSON.stringify(seen));
  await client.close();
}
