// Handles each op and then acknowledges it: node consume.mjs HOST:PORT
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

/** @typedef {{ producer: string, seq: number, payload?: string, payload_base64?: string }} Op */

const args = ["recv", "--consumer", "kitchen", "--ack", "--connect", process.argv[2]];
const recv = spawn("oncewire", args, { stdio: ["pipe", "pipe", "inherit"] });
recv.on("exit", (status) => (process.exitCode = status ?? 1));

for await (const line of createInterface({ input: recv.stdout })) {
  /** @type {Op} */
  const { producer, seq, payload } = JSON.parse(line);
  console.log(`${producer} ${seq}: ${payload}`);
  recv.stdin.write(JSON.stringify({ producer, seq }) + "\n");
}
