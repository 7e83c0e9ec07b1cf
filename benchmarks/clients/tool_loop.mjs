// A streamed tool loop of two steps by the Vercel AI SDK. Its arguments are a provider and a question.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { readFile } from "node:fs/promises";
import { z } from "zod";

const [provider, prompt] = process.argv.slice(2);
const model = { responses: openai, chat: openai.chat, anthropic }[provider]("kvkeep");
const read = tool({
  description: "Read a file.",
  inputSchema: z.object({ name: z.string() }),
  execute: ({ name }) => readFile(name, "utf8"),
});
const result = streamText({ model, prompt, tools: { read }, stopWhen: stepCountIs(2) });
for await (const part of result.fullStream) {
  if (part.type === "error") throw part.error;
  if (part.type === "text-delta") process.stdout.write(part.text);
}
const endings = (await result.steps).map((step) => step.finishReason).join();
if (endings !== "tool-calls,stop") throw new Error(`the steps ended with ${endings}`);
