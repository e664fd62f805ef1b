// Node's cluster has no respawn or reload of its own. These are written as its users write them.
const cluster = require("node:cluster");
const { once } = require("node:events");
const http = require("node:http");

const [port, workers] = process.argv.slice(2).map(Number);

if (cluster.isPrimary) {
  for (let i = 0; i < workers; i++) cluster.fork();
  cluster.on("exit", (worker) => {
    if (worker.served && !worker.exitedAfterDisconnect) cluster.fork();
  });
  cluster.on("listening", (worker) => (worker.served = true));
  process.on("SIGHUP", async () => {
    for (const old of Object.values(cluster.workers).filter((w) => !w.exitedAfterDisconnect)) {
      const fresh = cluster.fork();
      await Promise.race([once(fresh, "listening"), once(fresh, "exit")]);
      if (!fresh.served) return;
      old.disconnect();
    }
  });
} else {
  http
    .createServer({ keepAliveTimeout: 75_000 }, (request, response) => {
      const parts = [Buffer.from("1 ")];
      request.on("data", (part) => parts.push(part));
      request.on("end", () => response.end(Buffer.concat(parts)));
    })
    .listen({ port, host: "127.0.0.1", backlog: 4096 });
}
