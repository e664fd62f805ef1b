// The twin of policy_app.py, on Node's round-robin: node node_policy.js PORT WORKERS
const cluster = require("node:cluster");
const http = require("node:http");

const [port, workers] = process.argv.slice(2).map(Number);

if (cluster.isPrimary) {
  for (let i = 0; i < workers; i++) cluster.fork();
} else {
  http
    .createServer({ keepAliveTimeout: 75_000 }, (request, response) => {
      if (request.url === "/block") for (const end = Date.now() + 200; Date.now() < end; );
      response.end(String(process.pid));
    })
    .listen({ port, host: "127.0.0.1", backlog: 4096 });
}
