#!/bin/sh
# Builds the library for each PLATFORM:DEPENDENCY_SET in the arguments. Another platform
# and other versions each cost a whole build, so by default every build has both.
. "$(dirname "$0")/common.sh"
[ $# -gt 0 ] || set -- linux/arm:minimum darwin/arm64:capi windows/amd64:newest

# list_client_modules lists the selected versions of the Kubernetes and etcd modules.
list_client_modules() { go list -mod=mod -m k8s.io/... go.etcd.io/... | sort; }

# require_with_library makes a module that requires the arguments, and then the library.
require_with_library() {
	enter_new_module
	for required; do go mod edit -require="$required"; done
	list_client_modules >before
	grep -q '^k8s.io/client-go ' before
	grep -q '^go.etcd.io/etcd/client/v3 ' before
	go mod edit -require="$module@v0.0.0" -replace="$module=$repo"
	list_client_modules >after
	if comm -23 before after | grep .; then
		echo "the library raises these modules above what $1 requires" >&2
		exit 1
	fi
}

# require_cluster_api is require_with_library for Cluster API. It also fails if the library's own clients are older than Cluster API's.
require_cluster_api() {
	require_with_library "$@"
	(cd "$repo" && go list -m k8s.io/client-go go.etcd.io/etcd/client/v3) >minimum
	if grep -vxFf before minimum; then
		echo "go.mod must require the same versions of these modules as $1" >&2
		exit 1
	fi
	cp "$repo/internal/testing/compat/testdata/provider.go" .
}

(cd "$repo" && go mod tidy -diff && cd datastore/archive/s3 && go mod tidy -diff)
for pairing; do
	echo "building for $pairing"
	platform=${pairing%:*}
	case ${pairing#*:} in
	minimum) cd "$repo" ;;
	capi) require_cluster_api sigs.k8s.io/cluster-api@v1.14.4 sigs.k8s.io/cluster-api/api@v1.14.4 ;;
	newest) require_with_library k8s.io/client-go@v0.38.0 k8s.io/cri-api@v0.38.0 go.etcd.io/etcd/client/v3@v3.7.5 ;;
	*) echo "$pairing: the dependency set must be one of minimum, capi and newest" >&2 && exit 2 ;;
	esac
	[ "$PWD" = "$repo" ] && mode=readonly || mode=mod
	run_quietly env GOOS="${platform%/*}" GOARCH="${platform#*/}" go build -mod=$mode "$module/..." ./...
done
