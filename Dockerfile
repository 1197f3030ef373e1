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
# The daemon runs no other program. OpenSandbox's scripts run nft and ls in here,
# and a webhook over HTTPS needs the root certificates.
RUN command -v nft || { \
      apt-get update && \
      apt-get install -y --no-install-recommends nftables ca-certificates && \
      rm -rf /var/lib/apt/lists/*; }
COPY --from=build /out/egress /bin/egress
# The link is where OpenSandbox's own image has its binary.
RUN mkdir -p /opt/opensandbox-egress /var/egress/rules && \
    ln -s /bin/egress /opt/opensandbox-egress/egress
ENTRYPOINT ["/bin/egress"]
