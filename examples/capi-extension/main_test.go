package main

import (
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
)

// The tests in internal/testing/e2e/inplace call the hooks over HTTPS, with real clusters.
func TestCAPIExtension_ExitCodes(t *testing.T) {
	const scripts = "--install-kubeadm true --install-kubelet true "
	calltest.Run(t, "capi-extension", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: capi-extension"},
		{Args: "--image x", ExpectedCode: 2, ExpectedOutput: "--install-kubelet are required"},
		{Args: scripts, ExpectedCode: 2, ExpectedOutput: "expected --image"},
		{Args: scripts + "--image x --patches-dir patches", ExpectedCode: 2, ExpectedOutput: "must be absolute paths"},
		{Args: scripts + "--image x --state-dir /etc/kubernetes/manifests", ExpectedCode: 2, ExpectedOutput: "Options.StateDir"},
		{Args: scripts + "--image x --listen 9443", ExpectedCode: 2, ExpectedOutput: `host:port, got "9443"`},
		{Args: scripts + "--image x --releases v1.36", ExpectedCode: 2, ExpectedOutput: `got "v1.36"`},
		{Args: scripts + "--image x --listen 127.0.0.1:9443 --cert-dir missing", ExpectedCode: 1, ExpectedOutput: "missing/tls.crt"},
	})
}
