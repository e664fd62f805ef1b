import asyncio
import subprocess
import tempfile

from .processes import until


class RedisServer:
    """A real one, on a Unix socket, that keeps nothing on disk."""

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.path = f"{self._folder.name}/redis.sock"
        self.url = f"unix://{self.path}"
        await self.start()
        return self

    async def __aexit__(self, *_):
        self.kill()
        self._folder.cleanup()

    async def start(self):
        command = ["redis-server", "--port", "0", "--unixsocket", self.path, "--save", ""]
        self.process = subprocess.Popen(command, cwd=self._folder.name, stdout=subprocess.DEVNULL)

        async def answers():
            try:
                return await self.command("PING") == b"+PONG\r\n"
            except OSError:
                return False

        await until(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def command(self, line):
        reader, writer = await asyncio.open_unix_connection(self.path)
        try:
            writer.write(f"{line}\r\n".encode())
            return await reader.read(65536)
        finally:
            writer.close()
            await writer.wait_closed()
