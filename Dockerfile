# The build image needs Go; the runtime image needs nft, or apt-get to install it.
ARG BUILD_IMAGE=docker.io/library/golang:1.26
ARG RUNTIME_IMAGE=docker.io/library/debian:trixie-slim

FROM --platform=$BUILDPLATFORM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=dev
RUN CGO_ENABLED=0 GOOS=linux GOARCH=${TARGETARCH} \
    go build -trimpath -ldflags "-s -w -X main.version=${VERSION}" -o /out/egress ./cmd/egress

FROM ${RUNTIME_IMAGE}
# The daemon runs no other program. OpenSandbox's scripts and ours run nft, ls and curl in here.
# The root certificates are for webhooks, and for the servers that get credentials.
RUN command -v nft || { \
      apt-get update && \
      apt-get install -y --no-install-recommends nftables ca-certificates curl && \
      rm -rf /var/lib/apt/lists/*; }
# nft loads every set element even to list one chain, and that counts against the container's
# memory limit. Beside a large feed, nft should fail at 32 MiB before the daemon is killed.
RUN nft=$(command -v nft) && mv "$nft" "$nft.unlimited" && \
    printf '#!/bin/sh\nulimit -d 32768 2>/dev/null\nexec %s "$@"\n' "$nft.unlimited" > "$nft" && chmod 755 "$nft"
COPY --from=build /out/egress /bin/egress
# The link is where OpenSandbox's own image has its binary.
RUN mkdir -p /opt/opensandbox-egress /var/egress/rules && \
    ln -s /bin/egress /opt/opensandbox-egress/egress
ENTRYPOINT ["/bin/egress"]
