# CONTRIBUTING.md says what each target needs.
PACKAGES = ./... ./datastore/archive/s3/... ./examples/... ./internal/testing/e2e/...
# The tests that keep two cores busy for minutes. With them, a CI run on a new machine would exceed an hour.
LONG_TESTS = ^Test(.*_Long|Rollout|KubeadmCluster|ThreeMachines|Node_PatchesAllEtcdMembers.*|Node_RecoversWithoutRunner.*|Cluster_RetriesConnectionLoss.*)$$

.PHONY: test e2e e2e-long e2e-matrix datastores install soak fuzz bench lint compat

test:
	go test $(GOTESTFLAGS) -timeout 20m ./... ./datastore/archive/s3/... ./examples/...

# Tests build these on first use; this target keeps that out of their timeouts.
datastores:
	go run ./internal/testing/testbin/cmd datastores

install:
	go run ./internal/testing/e2e/lab/cmd install
	go run ./internal/testing/e2e/sqlservers/install
	go run ./internal/testing/e2e/s3server/install
	go run ./internal/testing/e2e/fencers/install

# The lab's tests mostly wait, so two packages run at a time.
e2e: install
	go test $(GOTESTFLAGS) -count 1 -p 2 -timeout 40m -skip '$(LONG_TESTS)' ./internal/testing/e2e/...

e2e-long: install
	go test $(GOTESTFLAGS) -count 1 -p 1 -timeout 60m -run '$(LONG_TESTS)' ./internal/testing/e2e/...

e2e-matrix:
	go run ./internal/testing/e2e/lab/cmd install all
	go test $(GOTESTFLAGS) -tags matrix -count 1 -timeout 90m ./internal/testing/e2e/matrix/...
	go test $(GOTESTFLAGS) -tags matrix -count 1 -timeout 90m -run Matrix ./internal/testing/e2e/rollout

soak: install
	go run ./internal/testing/soak/cmd campaigns
	go run ./internal/testing/soak/cmd guards

fuzz:
	sh internal/testing/fuzz.sh '$(or $(FUZZ),.)' $(or $(FUZZTIME),20s)

bench: install
	go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -p 1 -timeout 2h $(PACKAGES)

# A cache shared between checkouts reports findings under the wrong paths.
lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/bin/lint-cache
lint:
	go vet -tags matrix $(PACKAGES)
	linter=$$(go run ./internal/testing/testbin/cmd linter) && "$$linter" run $(PACKAGES)

compat:
	sh internal/testing/compat/install.sh
	sh internal/testing/compat/build.sh
