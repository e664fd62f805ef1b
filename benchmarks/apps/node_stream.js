// The twin of stream_app.py: node node_stream.js PORT WORKERS
const cluster = require("node:cluster");
const net = require("node:net");

const [port, workers] = process.argv.slice(2).map(Number);
const REPLY = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

if (cluster.isPrimary) {
  for (let i = 0; i < workers; i++) cluster.fork();
} else {
  net
    .createServer({ noDelay: true }, (socket) => {
      socket.on("error", () => {});
      socket.once("data", (data) => {
        if (data.toString("latin1", 0, 4) === "GET ") return socket.end(REPLY);
        socket.write(data);
        socket.pipe(socket);
      });
    })
    .listen({ port, host: "127.0.0.1", backlog: 4096 });
}
