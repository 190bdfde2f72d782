ARG BUILD_IMAGE=docker.io/library/golang:1.26-trixie
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim

# The programs are cross-compiled, so only the last stage runs on the target's architecture.
FROM --platform=$BUILDPLATFORM $BUILD_IMAGE AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
ARG TARGETARCH
# The stock plugins run on the node, outside this image, so they are built to need no C library.
RUN --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags "-s -w" -o /plugins/ tool
COPY cmd cmd
COPY flows flows
COPY ovs ovs
COPY pkg pkg
ARG VERSION=dev
RUN --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath \
    -ldflags "-s -w -X github.com/plait-net/plait/pkg/internal/version.release=$VERSION" -o /out/ ./cmd/...

FROM $BASE_IMAGE
# nftables is left out on purpose: the sets that this release's nft writes crash the nft of older hosts.
ARG PACKAGES="openvswitch-switch iptables iproute2"
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $PACKAGES \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /etc/openvswitch/conf.db /etc/openvswitch/system-id.conf /var/lib/openvswitch/*
COPY --from=build /out/ /usr/local/bin/
COPY --from=build /plugins/ /usr/local/lib/cni/
COPY deploy/plait-ovs /usr/local/bin/
ARG VERSION=dev
LABEL org.opencontainers.image.title=plait \
      org.opencontainers.image.version=$VERSION \
      org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["plaitd"]
