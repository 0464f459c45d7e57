# The two images must be of one Debian release, since the agent links to its libraries.
ARG BASE=debian:bookworm-slim
ARG GO_BASE=golang:1.27-bookworm

FROM ${GO_BASE} AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs-dev libibumad-dev librdmacm-dev
WORKDIR /src
COPY . .
ENV GOTOOLCHAIN=auto
ARG VERSION
RUN flags="-s -w -X github.com/ib-cni/ib-cni/pkg/api.release=$VERSION" \
 && CGO_ENABLED=0 go build -trimpath -ldflags="$flags" -o /out/ ./cmd/ib-cni \
 && CGO_ENABLED=1 go build -trimpath -ldflags="$flags" -o /out/ ./cmd/ib-agent ./cmd/ib-fabric

FROM ${BASE}
# libibverbs loads the driver of each card from ibverbs-providers.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 libibumad3 librdmacm1 \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=build /out/ /usr/local/bin/
ENTRYPOINT ["ib-agent"]
CMD ["run"]
