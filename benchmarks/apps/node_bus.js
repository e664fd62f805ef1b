// The twin of bus_app.py, in calls a second: node node_bus.js < ORDER
// Node's workers can talk only to the primary, so that passes on what is for the others.
const cluster = require("node:cluster");

if (cluster.isPrimary) {
  const order = JSON.parse(require("node:fs").readFileSync(0));
  const workers = Array.from({ length: order.workers }, () => cluster.fork());
  const [first, second] = workers;
  const audience = order.what === "broadcast" ? workers : order.to ? [second] : [];
  let starting = workers.length;
  for (const worker of workers) {
    worker.on("message", (message) => {
      if (message === "ready") return --starting || first.send({ order });
      if (message.figure) return console.log(message.figure), process.exit();
      if ("reply" in message) return first.send(message);
      for (const each of audience) each.send(message);
      if (!audience.length && "ask" in message) first.send({ reply: message.ask });
    });
  }
} else {
  let answered, awaited;
  process.on("message", async (message) => {
    if ("ask" in message) process.send({ reply: message.ask });
    else if ("reply" in message) --awaited || answered();
    else if (message.order) {
      await rate(message.order, message.order.count / 10); // To warm it up.
      process.send({ figure: await rate(message.order, message.order.count) });
    }
  });
  process.send("ready");

  function ask(data, replies = 1) {
    awaited = replies;
    return new Promise((resolve) => ((answered = resolve), process.send({ ask: data })));
  }

  async function rate({ what, data, workers }, count) {
    const began = performance.now();
    for (let n = 0; n < count; n++) {
      if (what === "request") await ask(data);
      else if (!process.send(data)) await new Promise(setImmediate); // Its back-pressure.
    }
    await ask(null, what === "broadcast" ? workers : 1);
    return (count * 1000) / (performance.now() - began);
  }
}
