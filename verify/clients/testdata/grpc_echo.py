"""Makes a streaming gRPC call to HOST:PORT, over TLS on port 443, and checks that each message comes back."""
import sys

import grpc

target = sys.argv[1]
if target.endswith(":443"):
    channel = grpc.secure_channel(target, grpc.ssl_channel_credentials())
else:
    channel = grpc.insecure_channel(target)
messages = [bytes([i]) * 50_000 for i in range(20)]
replies = channel.stream_stream("/lab.Echo/Stream")(iter(messages), timeout=60)
assert list(replies) == messages
