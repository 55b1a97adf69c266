// Calls each kind of route with OpenAI's client for Node, and prints what came back as JSON.
import OpenAI, { toFile } from "openai";

const client = new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none" });
const chat = (...steps) => ({ model: "talk", messages: [{ role: "user", content: `node ${JSON.stringify(steps)}` }] });
const failure = (call) => call.then(() => null, (error) => [error.constructor.name, error.code]);
const part = (fields) => ({ tool_calls: [{ index: 0, function: fields }] });

const line = (id, input) => JSON.stringify({ custom_id: id, method: "POST", url: "/v1/embeddings", body: { model: "embed", input } });
const file = await client.files.create({ file: await toFile(Buffer.from(`${line("a", "x")}\n${line("b", "refuse")}`), "a.jsonl"), purpose: "batch" });
let batch = await client.batches.create({ input_file_id: file.id, endpoint: "/v1/embeddings", completion_window: "24h" });
while (batch.status !== "completed") batch = await client.batches.retrieve(batch.id);
const idIn = async (id) => JSON.parse(await (await client.files.content(id)).text()).custom_id;
const files = [];
for await (const own of client.files.list({ limit: 1 })) files.push(own.purpose);

const streamed = await client.chat.completions
  .stream({ ...chat("a", "b", ["end", { usage: { completion_tokens: 2 } }]), stream_options: { include_usage: true } })
  .finalChatCompletion();
const called = await client.chat.completions.stream(chat(part({ name: "f", arguments: "{" }), part({ arguments: "}" }))).finalMessage();

console.log(JSON.stringify({
  models: (await client.models.list()).data.map((model) => model.id).sort(),
  vector: Array.from((await client.embeddings.create({ model: "embed", input: "abc" })).data[0].embedding),
  whole: (await client.chat.completions.create(chat("a", "b"))).choices[0].message.content,
  streamed: [streamed.choices[0].message.content, streamed.usage.total_tokens],
  called: called.tool_calls[0].function,
  heard: (await client.audio.transcriptions.create({ model: "hear", file: await toFile(Buffer.from('"Hello"'), "a.wav") })).text,
  refused: await failure(client.embeddings.create({ model: "embed", input: "refuse" })),
  failed: await failure(client.embeddings.create({ model: "embed", input: "fail node" })),
  batch: [await idIn(batch.output_file_id), await idIn(batch.error_file_id)],
  files,
}));
