// Package kubeconfig loads a client configuration with kubectl's precedence rules.
package kubeconfig

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/upgrade"
)

const maxFileSize = 16 << 20

// ErrNotFound means that none of the default files has a configuration.
var ErrNotFound = errors.New("no kubeconfig")

// AddFlags declares --kubeconfig and --context, and returns a function that loads
// the configuration from them, from KUBECONFIG, or from ~/.kube/config.
func AddFlags() func() (*rest.Config, error) {
	path := pflag.String("kubeconfig", "", "kubeconfig `file` (default $KUBECONFIG, then ~/.kube/config)")
	contextName := pflag.String("context", "", "kubeconfig context to use")
	return func() (*rest.Config, error) { return loadConfig(*path, *contextName) }
}

func loadConfig(path, contextName string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = path
	files := rules.GetLoadingPrecedence()
	for _, file := range files {
		if info, err := os.Stat(file); err == nil && info.Size() > maxFileSize {
			return nil, fmt.Errorf("kubeconfig: %s is larger than %d MiB", file, maxFileSize>>20)
		}
	}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: contextName})
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		if raw, _ := loader.RawConfig(); len(raw.Contexts) > 0 {
			return nil, fmt.Errorf("kubeconfig: %v has no current context with a cluster: pass --context", files)
		}
		return nil, fmt.Errorf("%w in %v: set KUBECONFIG or pass --kubeconfig", ErrNotFound, files)
	}
	if err != nil {
		text := err.Error()
		if strings.Contains(text, "cannot unmarshal string into Go value") {
			text, _, _ = strings.Cut(text, ": couldn't")
			text += ": the file is a single string, not a YAML object; if it is from a Secret, decode it with base64 -d"
		}
		return nil, upgrade.BadInput("kubeconfig: %s", text) // BadInput redacts the tokens that client-go may quote.
	}
	if _, _, err := rest.DefaultServerUrlFor(config); err != nil {
		return nil, fmt.Errorf("kubeconfig: %w", err)
	}
	config.BearerToken = strings.TrimSpace(config.BearerToken)
	config.QPS, config.Burst = 50, 300
	return config, nil
}
