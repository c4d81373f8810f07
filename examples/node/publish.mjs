// Publishes each argument, and waits until it is safe: node publish.mjs SOCKET PAYLOAD...
import { connect } from "node:net";
import { createInterface } from "node:readline";

/** @typedef {{ producer: string, seq: number } | { error: string }} Answer */

const [path, ...payloads] = process.argv.slice(2);
const socket = connect(path);
socket.end(payloads.map((payload) => JSON.stringify({ payload }) + "\n").join(""));

let unanswered = payloads.length;
for await (const line of createInterface({ input: socket })) {
  /** @type {Answer} */
  const answer = JSON.parse(line);
  if ("error" in answer) throw new Error(answer.error);
  console.log(`op ${answer.seq} is safe`);
  unanswered -= 1;
}
if (unanswered > 0) throw new Error(`${unanswered} ops may or may not have been appended`);
