"""Makes a streaming gRPC call to HOST:PORT, over TLS on port 443, and checks that each message comes back."""
import queue
import sys

import grpc

target = sys.argv[1]
if target.endswith(":443"):
    channel = grpc.secure_channel(target, grpc.ssl_channel_credentials())
else:
    channel = grpc.insecure_channel(target)
outbox = queue.Queue()
replies = channel.stream_stream("/lab.Echo/Stream")(iter(outbox.get, None), timeout=60)
try:
    # Each message waits for the last one's echo, so a buffer in either direction stalls the call.
    for i in range(20):
        message = bytes([i]) * 50_000
        outbox.put(message)
        assert next(replies) == message
finally:
    outbox.put(None)
assert list(replies) == []  # raises unless the trailers say that the call succeeded
