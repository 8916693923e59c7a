// Usage: node validate.mjs FILE.glb. Prints the Khronos validator's report as JSON.
import { readFile } from "node:fs/promises";
import validator from "gltf-validator";

const content = new Uint8Array(await readFile(process.argv[2]));
console.log(JSON.stringify(await validator.validateBytes(content)));
