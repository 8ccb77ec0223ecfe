"""A stand-in for cloudflared and Cloudflare's edge. A browser reaches it as its proxy, on loopback.

It takes a certificate, then cloudflared's own arguments. It writes its port to the file `edge-port`.
"""

import asyncio
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

NAME = "some-words.trycloudflare.com"


async def copy(reader, writer):
    with suppress(OSError):
        while block := await reader.read(2**16):
            writer.write(block)
            await writer.drain()
    writer.close()


async def join(reader, writer, port):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def main(certificate, url):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    edge = await asyncio.start_server(lambda *ends: join(*ends, urlsplit(url).port), "127.0.0.1", ssl=tls)

    async def connect(reader, writer):
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(f"CONNECT {NAME}:443 ".encode()):
            return writer.close()
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await join(reader, writer, edge.sockets[0].getsockname()[1])

    proxy = await asyncio.start_server(connect, "127.0.0.1")
    Path("edge-port").write_text(str(proxy.sockets[0].getsockname()[1]))
    print(f"INF |  https://{NAME}  |", file=sys.stderr, flush=True)
    await proxy.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[sys.argv.index("--url") + 1]))
