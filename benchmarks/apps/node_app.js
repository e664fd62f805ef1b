// Hello world on Node's cluster: node node_app.js PORT WORKERS
const cluster = require("node:cluster");
const http = require("node:http");

const [port, workers] = process.argv.slice(2).map(Number);

if (cluster.isPrimary) {
  for (let i = 0; i < workers; i++) cluster.fork();
} else {
  http
    .createServer({ keepAliveTimeout: 75_000 }, (request, response) => {
      response.setHeader("Content-Type", "text/plain; charset=utf-8");
      response.end("Hello, world!");
    })
    .listen({ port, host: "127.0.0.1", backlog: 4096 });
}
