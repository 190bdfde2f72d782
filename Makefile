PREFIX ?= /usr/local
IMAGE ?= plait:dev
VERSION ?= $(shell deploy/release/version.sh)
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/plait
export PATH := $(PATH):/usr/sbin:/sbin:$(CACHE)/bin
# The programs are static. With tools and tests built alike, each package is compiled once.
export CGO_ENABLED := 0

comma := ,
PARTS := $(subst $(comma), ,$(ONLY))
# The parts of the benchmark that need the kernel datapath.
KERNEL_PARTS := packets wireguard

# The commits that count as released. Programs and stored state of each must keep working; see docs/stability.md.
RELEASES := d78b36c

.PHONY: help build install image release manifests demo test test-unit test-upgrade test-kernel test-kind test-chart \
	test-conformance test-release test-vm bench soak fuzz lint tools clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

build: ## Build the programs into bin
	go build -trimpath -ldflags "-X github.com/plait-net/plait/pkg/internal/version.release=$(VERSION)" -o bin/ ./cmd/...

# After "make build" this has nothing to do, so "sudo make install" needs no Go on root's PATH.
bin/plaitd: go.mod go.sum $(shell find cmd flows ovs pkg -name '*.go')
	@$(MAKE) --no-print-directory build

install: bin/plaitd ## Copy the programs and a systemd unit under PREFIX (/usr/local)
	install -d $(DESTDIR)$(PREFIX)/bin $(DESTDIR)$(PREFIX)/lib/systemd/system
	install -m 755 bin/plait* $(DESTDIR)$(PREFIX)/bin
	ln -sf plaitctl $(DESTDIR)$(PREFIX)/bin/kubectl-plait
	ln -sf plaitctl $(DESTDIR)$(PREFIX)/bin/kubectl_complete-plait
	sed 's|/usr/local/bin/|$(PREFIX)/bin/|' deploy/host/plait.service >$(DESTDIR)$(PREFIX)/lib/systemd/system/plait.service

image: ## Build the container image IMAGE (plait:dev); PLATFORM=linux/arm64 cross-builds
	DOCKER_BUILDKIT=1 docker build --tag $(IMAGE) --build-arg VERSION=$(VERSION) $(if $(PLATFORM),--platform $(PLATFORM)) \
		$(foreach name,BUILD_IMAGE BASE_IMAGE,$(if $($(name)),--build-arg $(name)=$($(name)))) .

release: ## Build a release into dist; ONLY=chart,image,archives,debs,plaitctl picks parts; see docs/releases.md
	VERSION='$(VERSION)' deploy/release/build.sh $(PARTS)

manifests: ## Render deploy/plait.yaml and deploy/uninstall.yaml from the chart
	@test/tools.sh helm
	for name in plait.yaml uninstall.yaml; do deploy/render.sh $$name >deploy/$$name || exit; done

demo: ## Run a three-node cluster in namespaces; STAY=1 keeps it up for a look around
	@test/tools.sh lab
	@test/tools.sh api || true
	@echo "Building Plait; the first time takes a minute or two."
	@$(MAKE) --no-print-directory build
	@PLAIT_LAB_BIN=$(CURDIR)/bin go run ./test/demo $(if $(STAY),--stay)

test: tools ## Run the unit and lab tests, with the race detector
	CGO_ENABLED=1 go test -race -count=1 -parallel 4 -timeout 20m ./...

# Packages nft and hostproxy are tested against the kernel, which needs root.
test-unit: ## Run the unit tests alone, which need no root, OVS or API server
	go test -count=1 $$(go list ./flows/... ./ovs/... ./pkg/... | grep -Ev "/pkg/internal/(nft|hostproxy)$$")

test-upgrade: tools ## Upgrade from each release under traffic, and go back; DATAPATH=kernel does that in QEMU if need be
	@for release in $(RELEASES); do test/release.sh $$release >/dev/null || exit; done
ifeq ($(DATAPATH),kernel)
	GOFLAGS=-tags=upgrade test/kernel/run.sh '^TestUpgrade'
else
	CGO_ENABLED=1 go test -race -tags upgrade -count=1 -timeout 10m -v -run '^TestUpgrade' ./test/e2e
endif

test-kernel: tools ## Run the traffic tests on the kernel datapath, in QEMU if need be
	test/kernel/run.sh

test-kind: ## Install the image and deploy/plait.yaml on a kind cluster, and test them
	@test/tools.sh helm
	test/kind/run.sh

test-chart: ## Install, test, upgrade and uninstall the packaged chart on kind; it replaces dist
	test/kind/chart.sh $(firstword $(RELEASES))

test-conformance: ## Run ClusterNetworkPolicy's conformance suite on a kind cluster; TESTS=REGEXP picks some
	test/conformance/run.sh

test-release: ## Check the files in dist, and run a network on the archive, on the Debian package and on an install from git
	@test/tools.sh lab helm artifacts
	VERSION='$(VERSION)' test/artifacts/run.sh $(ARGS)

test-vm: ## Run the shipped DaemonSets under a real kubelet, on the kernel datapath, in Debian 13 guests
	@test/tools.sh helm
	test/vm/run.sh

bench: ## Measure the agent beside baselines; ONLY=joins,api,packets picks parts, and ARGS are for test/bench
ifneq ($(filter-out $(KERNEL_PARTS),$(or $(PARTS),all)),)
	@test/tools.sh lab api test new-etcd
	PATH=$(CACHE)/new-etcd:$$PATH go run ./test/bench --only '$(filter-out $(KERNEL_PARTS),$(PARTS))' --chart '$(CHART)' $(ARGS)
endif
ifneq ($(filter packets,$(or $(PARTS),packets)),)
	@printf '\n== packets\n'
	@# FLANNELD would load br_netfilter, which slows the baseline.
	FLANNELD= GOFLAGS=-tags=bench SUITE=test/bench ICOUNT=1 test/kernel/run.sh '^TestPackets$$'
endif
ifneq ($(filter wireguard,$(or $(PARTS),wireguard)),)
	@printf '\n== wireguard\n'
	GOFLAGS=-tags=bench SUITE=test/bench test/kernel/run.sh '^TestWireGuardPeers$$'
endif

soak: tools ## Run the chaos test for SOAK (20m) with a random seed, or with SEED
	PLAIT_LAB_SEED=$(or $(SEED),random) go test ./test/e2e -count=1 -v -timeout 0 -run TestChaos -soak $(or $(SOAK),20m)

fuzz: ## Run each fuzz target for FUZZTIME (20s)
	@set -e; grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z]*' . | while IFS=': ' read -r file _ name; do \
		go test -run '^$$' -fuzz "^$$name$$" -fuzztime $(or $(FUZZTIME),20s) "$$(dirname "$$file")"; done

# golangci-lint caches its findings with their files' paths. With one cache for all checkouts, it reports a finding
# under the path of another checkout, and once that is deleted no longer sees the nolint comment that excuses it.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.work/lint
lint: ## Run golangci-lint, with go vet and staticcheck, on all code, and apidiff against each release; cross-build plaitctl
	@test/tools.sh lint
	$(CACHE)/bin/golangci-lint run ./...
	cd test/conformance && $(CACHE)/bin/golangci-lint run ./...
	actionlint
	test/apidiff.sh $(RELEASES)
	GOOS=windows go build -o /dev/null ./cmd/plaitctl

tools: ## Install what the tests need
	@test/tools.sh lab api test helm promtool

clean: ## Remove what the build made
	rm -rf bin dist
