SHELL := /bin/bash

# Tools live outside the checkout, so that a fresh clone need not build them again.
export IB_CNI_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ib-cni
# scripts/setup puts a Go there if the machine's cannot fetch the one that go.mod names.
export PATH := $(IB_CNI_CACHE)/go/bin:$(PATH):/usr/sbin:/sbin
export GOTOOLCHAIN := auto

LINTER_VERSION := v2.16.0
LINTER := $(IB_CNI_CACHE)/golangci-lint-$(LINTER_VERSION)/golangci-lint
KUBERNETES_VERSION := 1.34.3
KUBERNETES := $(IB_CNI_CACHE)/kubernetes-$(KUBERNETES_VERSION)
CRITEST := $(IB_CNI_CACHE)/critest-$(lastword $(shell grep cri-tools test/k8s/critest/go.mod))
NFPM_VERSION := v2.49.1
NFPM := $(IB_CNI_CACHE)/nfpm-$(NFPM_VERSION)/nfpm
VERSION ?= $(shell scripts/version)
STAMP = -X github.com/ib-cni/ib-cni/pkg/api.release=$(VERSION)
IMAGE ?= ib-cni:latest
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SYSTEM_PACKAGES = $(sort $(dir $(shell grep -rlE '^//go:build system' --include='*_test.go' ./cmd ./pkg ./test)))

# The suites would starve each other, and apt takes one caller at a time.
.NOTPARALLEL:
.PHONY: build packages plugins lint test test-unit test-system test-verbs test-opensm test-k8s image manifests race soak fuzz bench demo clean help

build: setup-build ## Build bin/ib-cni, bin/ib-agent and bin/ib-fabric
	CGO_ENABLED=0 go build -trimpath -ldflags='-s -w $(STAMP)' -o bin/ ./cmd/ib-cni
	CGO_ENABLED=1 go build -ldflags='$(STAMP)' -o bin/ ./cmd/ib-agent ./cmd/ib-fabric

packages: build $(NFPM) ## Build a .deb, an .rpm and the plugin for arm64 into dist
	scripts/packages $(NFPM)
	CGO_ENABLED=0 GOARCH=arm64 go build -trimpath -ldflags='-s -w $(STAMP)' -o dist/ib-cni-linux-arm64 ./cmd/ib-cni

plugins: setup-build ## Build the reference plugins and cnitool into .cache/plugins
	CGO_ENABLED=0 go build -ldflags='-s -w' -o .cache/plugins/ tool

race: setup-build ## Build .cache/race/ib-agent with the race detector, for the soak
	CGO_ENABLED=1 go build -race -o .cache/race/ ./cmd/ib-agent

lint: setup-build $(LINTER) ## Run golangci-lint and go vet on all code
	$(LINTER) run --allow-parallel-runners ./...
	go vet -tags system,soak,verbs,opensm,k8s ./...

test: test-unit test-system test-verbs test-opensm test-k8s ## Run every test

test-unit: setup-unit ## Test the packages, without root
	go test -race ./...

test-system: setup-system build plugins race packages ## Test the binaries in namespaces, on the software fabric
	scripts/build-clone
	go test -exec '$(SUDO)' -tags system -count=1 -p=1 -timeout=20m $(SYSTEM_PACKAGES)

test-verbs: setup-verbs build plugins ## Test libibverbs on Soft-RoCE, in QEMU
	scripts/guest-kernel
	go build -o .cache/bench ./test/bench
	go test -tags verbs -count=1 -timeout=30m ./test/verbs

test-opensm: setup-opensm build ## Test against OpenSM on a simulated subnet
	go test -tags opensm -count=1 ./test/opensm

test-k8s: override IMAGE := ib-cni:latest
test-k8s: setup-k8s image plugins $(KUBERNETES)/complete $(CRITEST) ## Test the manifests and the image on a two-node cluster
	go test -exec '$(SUDO)' -tags k8s -count=1 -timeout=20m ./test/k8s -programs=$(KUBERNETES)/bin -critest=$(CRITEST) $(K8S)

image: setup-image ## Build the Dockerfile into .cache/image.tar, named IMAGE
	scripts/image '$(IMAGE)'

manifests: $(KUBERNETES)/complete ## Generate deploy/k8s's resources from the Helm chart
	PATH='$(KUBERNETES)/bin':"$$PATH" scripts/manifests

soak: setup-system build plugins race ## Inject faults for minutes, then measure memory at scale; SOAK='-for=1h -seed=7'
	go test -exec '$(SUDO)' -tags system -count=1 -timeout=0 -v ./test/soak -for=4m $(SOAK)
	go test -exec '$(SUDO)' -tags system -count=1 -v ./test/system/reliability -run FullNodes -slack=1
	go test -exec '$(SUDO)' -tags soak -count=1 -timeout=20m -v ./test/soak/scale

fuzz: setup-unit ## Run every fuzzer; FUZZ=10s sets the time for each
	scripts/fuzz $(or $(FUZZ),2m)

bench: setup-bench build plugins ## Compare with the alternatives; BENCH=-help lists the options
	go run -exec '$(SUDO)' ./test/bench $(BENCH)

demo: setup-demo build plugins ## Show two nodes with pods on the software fabric
	@go run -exec '$(SUDO)' ./test/demo

clean: ## Remove what was built in the checkout
	rm -rf bin dist .cache

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' Makefile

setup-%:
	@scripts/setup $*

# The linter cannot read code that is newer than the Go it was built with.
$(LINTER):
	GOBIN=$(@D) GOTOOLCHAIN=$$(go env GOVERSION)+auto \
		go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINTER_VERSION)

$(NFPM):
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(KUBERNETES)/complete:
	@command -v micromamba >/dev/null || { echo 'The Kubernetes programs come from conda-forge: install micromamba and put it on PATH' >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge \
		kubernetes-server=$(KUBERNETES_VERSION) kubernetes-client=$(KUBERNETES_VERSION) etcd=3.4.16 kubernetes-helm=4.2.0
	touch $@

$(CRITEST):
	cd test/k8s/critest && CGO_ENABLED=0 go test -c -vet=off -o $@ sigs.k8s.io/cri-tools/cmd/critest
