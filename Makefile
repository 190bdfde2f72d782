PREFIX ?= /usr/local
export PATH := $(PATH):/usr/sbin:/sbin:$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/plait/bin

.PHONY: help build install demo test test-kernel fuzz lint tools clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' Makefile

build: ## Build the programs into bin
	CGO_ENABLED=0 go build -trimpath -o bin/ ./cmd/...

install: build ## Copy the programs into PREFIX/bin (/usr/local/bin)
	install -d $(DESTDIR)$(PREFIX)/bin
	install -m 755 bin/plait* $(DESTDIR)$(PREFIX)/bin

demo: ## Run a three-node cluster in namespaces; STAY=1 keeps it up for a look around
	@test/tools.sh lab
	@test/tools.sh api || true
	@echo "Building Plait; the first time takes a minute or two."
	@$(MAKE) --no-print-directory build
	@PLAIT_LAB_BIN=$(CURDIR)/bin go run ./test/demo $(if $(STAY),--stay)

test: tools ## Run the unit and lab tests, with the race detector
	go test -race -count=1 -parallel 4 -timeout 20m ./...

test-kernel: tools ## Run the traffic tests on the kernel datapath, in QEMU if need be
	test/kernel/run.sh

fuzz: ## Run each fuzz target for FUZZTIME (20s)
	@set -e; grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z]*' . | while IFS=': ' read -r file _ name; do \
		go test -run '^$$' -fuzz "^$$name$$" -fuzztime $(or $(FUZZTIME),20s) "$$(dirname "$$file")"; done

lint: ## Run golangci-lint, with go vet and staticcheck, on all code
	@test/tools.sh lint
	$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/plait/bin/golangci-lint run ./...

tools: ## Install what the tests need
	@test/tools.sh lab api test

clean: ## Remove what the build made
	rm -rf bin
