// Messages a second from a worker to the primary: node node_bus.js send|request COUNT JSON
const cluster = require("node:cluster");

const [what, count] = [process.argv[2], Number(process.argv[3])];
const small = JSON.parse(process.argv[4]);

if (cluster.isPrimary) {
  const worker = cluster.fork();
  worker.on("message", (message) => {
    if (what === "request" || message === "arrived?") worker.send(message);
  });
} else {
  let answered;
  process.on("message", () => answered());
  const ask = (message) => new Promise((resolve) => ((answered = resolve), process.send(message)));

  async function rate(count) {
    const began = performance.now();
    for (let n = 0; n < count; n++) {
      if (what === "request") await ask(small);
      else if (!process.send(small)) await new Promise(setImmediate); // Its back-pressure.
    }
    await ask("arrived?");
    return (count * 1000) / (performance.now() - began);
  }

  rate(count / 10) // To warm it up.
    .then(() => rate(count))
    .then((figure) => (console.log(figure), process.disconnect()));
}
